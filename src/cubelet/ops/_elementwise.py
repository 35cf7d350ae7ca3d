"""The public element-wise operations."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.source import func
from cubelet.lang.trace import Dynamic
from cubelet.lang.values import arithmetic
from cubelet.lang.values.casts import cast
from cubelet.lang.values.runtime import describe
from cubelet.ops._axes import broadcast_shape
from cubelet.ops._copies import copy_into
from cubelet.ops._inference import result_types
from cubelet.ops._map import map_into
from cubelet.ops._numbers import (
    common_type,
    is_number,
    numeric,
    position_type,
    require_dtype,
    scalar,
)
from cubelet.ops._operands import Operand, operand
from cubelet.ops._output import Output, outputs
from cubelet.ops._replaying import operation
from cubelet.runtime.placement import place


@func
def _cast_results(
    function: Callable[..., Dynamic], types: tuple[DType, ...], *values: Dynamic
) -> tuple[Dynamic, ...]:
    found = function(*values)
    results = found if isinstance(found, tuple) else (found,)
    return tuple(cast(value, dtype) for value, dtype in zip(results, types, strict=True))


def _one_each(given: Dynamic, count: int, several: bool, name: str) -> Sequence[Dynamic]:
    if not isinstance(given, tuple | list):
        return [given] * count
    if len(given) != count or not several:
        returned = f"a tuple of {count}" if several else "one number"
        raise LaunchError(f"'{name}' has {len(given)} items, but the function returns {returned}")
    return given


def _fixed_width(number: int, tensors: Sequence[Operand]) -> Dynamic:
    """A kernel would take a Python int as a `cb.index`, whose width depends on the sizes."""
    own = [dtypes.widened(x.dtype) for x in tensors if x.dtype.is_integer]
    for dtype in (*sorted(own, key=lambda x: -x.itemsize)[:1], dtypes.i32, dtypes.i64, dtypes.u64):
        if dtypes.holds(dtype, number):
            return dtype(number)
    raise LaunchError(f"{number} is an operand that no integer type holds")


@operation
def map(
    function: Callable[..., Dynamic],
    /,
    *operands: Dynamic,
    dtype: Dynamic = None,
    out: Dynamic = None,
) -> Dynamic:
    """`function(*elements)` at each position of tensors that broadcast. Numbers may be among them.

    The result has the type of `dtype`, or else of `out`, or else the one that the function returns.
    If that returns a tuple, so does this, and `dtype` and `out` may be tuples.
    """
    if not callable(function):
        raise LaunchError(f"'function' must be a @cb.func, but it is {describe(function)}")
    sources = [v if is_number(v) else numeric(v, f"operands[{k}]") for k, v in enumerate(operands)]
    tensors = [x for x in sources if isinstance(x, Operand)]
    if not tensors:
        raise LaunchError("'map' needs at least one tensor")
    sources = [_fixed_width(x, tensors) if type(x) is int else x for x in sources]
    examples = [x.dtype.dtype.type(0) if isinstance(x, Operand) else x for x in sources]
    widest = next((x for x in tensors if x.dtype is dtypes.f64), tensors[0])
    returned, several = result_types(function, widest, *examples)
    positions = position_type(place([widest.whole]))
    returned = tuple(positions if own is dtypes.index else own for own in returned)
    specs = _one_each(dtype, len(returned), several, "dtype")
    types = []
    for own, spec, given in zip(
        returned, specs, _one_each(out, len(specs), several, "out"), strict=True
    ):
        types.append(require_dtype(spec, own if given is None else operand(given, "out").dtype))
        if spec is None and own.is_float and not types[-1].is_float:
            raise LaunchError(
                f"the function returns {own}, but 'out' holds {types[-1]}",
                "pass 'dtype' to cast it",
            )
    shape = broadcast_shape(*(x.shape for x in tensors))
    wanted = out if several or out is None else (out,)
    results = outputs(wanted, [(shape, each) for each in types], tensors, in_place=True)
    map_into(_cast_results, [each.target for each in results], function, tuple(types), *sources)
    return tuple(each.finish() for each in results) if several else results[0].finish()


@operation
def astype(
    x: Dynamic, dtype: Dynamic, /, *, copy: bool = True, device: Dynamic = None, out: Dynamic = None
) -> Dynamic:
    """`cb.cast` of each element. Without `copy`, a tensor that has the type is returned itself."""
    source, kind = numeric(x, "x"), require_dtype(dtype)
    if device is not None and device != getattr(x, "device", None):
        raise LaunchError(
            f"'device' is {device!r}, which is not `x.device`", "move 'x' there first"
        )
    if not copy and out is None and kind is source.dtype:
        return x
    result = Output(out, source.shape, kind, [source], in_place=True)
    copy_into(result.target, source)
    return result.finish()


@func
def _where(condition: Dynamic, a: Dynamic, b: Dynamic, dtype: DType) -> Dynamic:
    return arithmetic.where(cast(condition, dtypes.bool_), cast(a, dtype), cast(b, dtype))


@operation
def where(condition: Dynamic, x1: Dynamic, x2: Dynamic, /, *, out: Dynamic = None) -> Dynamic:
    """`x1` where the condition is true, and `x2` elsewhere. Either may be a number."""
    mask, given = numeric(condition, "condition"), {"x1": x1, "x2": x2}
    sides = {name: v if is_number(v) else numeric(v, name) for name, v in given.items()}
    strong = [dtypes.as_dtype(v.dtype) for v in sides.values() if hasattr(v, "dtype")]
    dtype = common_type(*strong) if strong else dtypes.bool_
    # A Python number takes the other side's type, unless it is of a higher kind.
    weak = [type(v) for v in sides.values() if not hasattr(v, "dtype")]
    if float in weak and not dtype.is_float:
        dtype = dtypes.f32
    elif int in weak and dtype is dtypes.bool_:
        dtype = dtypes.i32
    values = [v if isinstance(v, Operand) else scalar(v, dtype, name) for name, v in sides.items()]
    tensors = [v for v in (*values, mask) if isinstance(v, Operand)]
    shape = broadcast_shape(*(x.shape for x in tensors))
    result = Output(out, shape, dtype, tensors, in_place=True)
    map_into(_where, result.target, mask, *values, dtype)
    return result.finish()
