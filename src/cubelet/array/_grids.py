"""Arrays whose elements follow from their positions."""

from __future__ import annotations

import functools
import math

from cubelet.array._array import Array
from cubelet.array._creation import Place, type_for
from cubelet.array._elementwise import equal, floor, greater_equal, less_equal, subtract, where
from cubelet.array._errors import KindError, RangeError, ShapeError, public
from cubelet.array._forms import fresh
from cubelet.array._library import later
from cubelet.array._operations import Operation, any_array, converted
from cubelet.array._pairs import ComplexType, paired
from cubelet.array._promotion import default_integer
from cubelet.array._types import cast, class_of, copy_of, part_of
from cubelet.array._views import broadcast_to, integers, reshape, shape_of
from cubelet.devices.device import Device
from cubelet.lang import dtypes
from cubelet.lang.annotations import Tensor
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.positions import ABSOLUTE_POS
from cubelet.ops._numbers import count_type
from cubelet.runtime import placement
from cubelet.runtime.kernel import kernel


@kernel
def _count(out: Tensor) -> None:
    out[ABSOLUTE_POS] = ABSOLUTE_POS


def _count_into(*, out: Dynamic) -> None:
    _count.over(out.shape)(out)


def positions(count: int, device: Device, dtype: DType | None = None) -> Array:
    """0, 1, 2 and so on, by default in the narrowest type that counts so far."""
    return later(_count_into, [fresh(device, dtype or count_type(count), (count,))])[0]


@func
def _term(position: Dynamic, start: Dynamic, step: Dynamic) -> Dynamic:
    return start + step * position


@functools.cache
def _terms(dtype: DType) -> Operation:
    return Operation(_term, lambda *_: ((dtype,) * 3, dtype))


def progression(count: int, start: float, step: float, device: Device, dtype: DType) -> Array:
    """Each term is found in the device's widest type of its kind, and rounded once."""
    if start == 0 and step == 1 and dtype.is_integer:
        return positions(count, device, dtype)
    wide = dtypes.f64 if device.supports(dtypes.f64) else dtypes.f32
    if dtype.is_integer and type(start) is type(step) is int:
        wide = default_integer(device)
        start, step = ((v - wide.min) % (1 << 8 * wide.itemsize) + wide.min for v in (start, step))
    return converted(_terms(wide)(positions(count, device), start, step), dtype)


@public
def arange(
    start: float,
    /,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: Dynamic = None,
    device: Place = None,
) -> Array:
    """`start + k * step` for each k that leaves it short of `stop`."""
    given = (0, start, step) if stop is None else (start, stop, step)
    classes, home = (
        [int if c is bool else c for c in map(class_of, given)],
        placement.device(device),
    )
    if complex in classes:
        raise KindError("complex numbers have no order, and so no range")
    first, last, step = (kind(v) for kind, v in zip(classes, given, strict=True))
    if step == 0 or not math.isfinite((last - first) / step):
        raise ShapeError(f"there is no range from {first} to {last} in steps of {step}")
    count = max(
        0, math.ceil((last - first) / step) if float in classes else -((first - last) // step)
    )
    wanted = type_for(classes, dtype, home)
    kind, ends = part_of(wanted), (first, first + (count - 1) * step)
    if count and not kind.is_float and not all(kind.min - 1 < v < kind.max + 1 for v in ends):
        raise RangeError(f"the range from {first} to {last} does not fit {wanted}")
    return cast(progression(count, first, step, home, kind), wanted)


@public
def linspace(
    start: complex,
    stop: complex,
    /,
    num: int,
    *,
    dtype: Dynamic = None,
    device: Place = None,
    endpoint: bool = True,
) -> Array:
    """`num` evenly spaced numbers. Integers are rounded down."""
    home, classes = placement.device(device), [class_of(start), class_of(stop), float]
    wanted, (count,) = type_for(classes, dtype, home), shape_of([num])
    wide = dtypes.f64 if home.supports(dtypes.f64) else dtypes.f32
    steps = max(1, count - bool(endpoint))

    def spaced(first: float, last: float, dtype: DType) -> Array:
        step = (
            (last - first) / steps if math.isfinite(last - first) else last / steps - first / steps
        )
        found = progression(count, first, step, home, wide)
        found = where(equal(positions(count, home), steps), last, found)
        return converted(found if dtype.is_float else floor(found), dtype)

    a, b = complex(start), complex(stop)
    if isinstance(wanted, ComplexType):
        return paired(spaced(a.real, b.real, wanted.part), spaced(a.imag, b.imag, wanted.part))
    if complex in classes:
        raise KindError(f"complex numbers cannot become {wanted}")
    return spaced(a.real, b.real, wanted)


def _diagonals(rows: int, columns: int, device: Device) -> Array:
    """For each element of a matrix, how far it is above the main diagonal."""
    return subtract(positions(columns, device), reshape(positions(rows, device), (rows, 1)))


@public
def eye(
    n_rows: int,
    n_cols: int | None = None,
    /,
    *,
    k: int = 0,
    dtype: Dynamic = None,
    device: Place = None,
) -> Array:
    """Ones on the diagonal that is `k` above the main one."""
    home, shape = placement.device(device), shape_of([n_rows, n_rows if n_cols is None else n_cols])
    chosen = equal(_diagonals(shape[0], shape[1], home), integers([k], "k")[0])
    return cast(chosen, type_for([], dtype, home))


def _matrix_diagonals(x: Array) -> Array:
    if any_array(x).ndim < 2:
        raise ShapeError(f"an array of shape {x.shape} is not made of matrices")
    return _diagonals(x.shape[-2], x.shape[-1], x.device)


@public
def tril(x: Array, /, *, k: int = 0) -> Array:
    """Each matrix with zeros above diagonal `k`."""
    return where(less_equal(_matrix_diagonals(x), integers([k], "k")[0]), x, False)


@public
def triu(x: Array, /, *, k: int = 0) -> Array:
    """Each matrix with zeros below diagonal `k`."""
    return where(greater_equal(_matrix_diagonals(x), integers([k], "k")[0]), x, False)


@public
def meshgrid(*arrays: Array, indexing: str = "xy") -> tuple[Array, ...]:
    """Each vector repeated along the axes of the others. "xy" exchanges the first two axes."""
    if indexing not in ("xy", "ij"):
        raise ShapeError(f"'indexing' must be 'xy' or 'ij', not {indexing!r}")
    axes = list(range(len(arrays)))
    axes[:2] = axes[1::-1] if indexing == "xy" else axes[:2]
    shape = [any_array(arrays[k]).size for k in axes]
    lines = (reshape(x, [-1 if j == k else 1 for j in axes]) for k, x in enumerate(arrays))
    return tuple(copy_of(broadcast_to(line, shape)) for line in lines)
