"""A quantised tensor as users hold it, and the rule for the shapes of its parts."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

from cubelet import pickles
from cubelet.errors import LaunchError
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import describe
from cubelet.ops._axes import Shape, require_axis, require_integer, require_integers
from cubelet.ops._operands import Operand, operand
from cubelet.ops._quantisation.formats import FORMATS, SCALE_TYPES, Format

FLOATS = dtypes.f32, dtypes.f16, dtypes.bf16, dtypes.f64


@dataclass(frozen=True, eq=False)
class Quantized:
    """A tensor of `shape`, each of whose numbers is an element of `values` times one of `scales`.

    `block_size` neighbours along `axis` share a scale, or with None the whole tensor does. Elements
    of 4 bits are packed in pairs along that axis.
    """

    __module__ = "cubelet.ops"

    values: Dynamic
    scales: Dynamic
    shape: tuple[int, ...]
    format: str
    block_size: int | None = None
    axis: int = -1

    def __post_init__(self) -> None:
        layout = Layout.of(self.shape, self.format, self.block_size, self.axis)
        layout.operands(self.values, self.scales)
        object.__setattr__(self, "shape", layout.shape)
        object.__setattr__(self, "block_size", layout.block_size)
        object.__setattr__(self, "axis", layout.axis)

    def __reduce__(self) -> pickles.Reduced:
        plain = self.shape, self.format, self.block_size, self.axis
        return pickles.reduced("quantized", self.values, self.scales, *plain)


pickles.reader("quantized")(Quantized)


@dataclass(frozen=True)
class Layout:
    """All of a `Quantized` but its tensors, once checked."""

    shape: Shape
    format: Format
    block_size: int | None
    axis: int

    @staticmethod
    def of(shape: Dynamic, name: Dynamic, block_size: Dynamic, axis: Dynamic) -> Layout:
        if not isinstance(name, str) or name not in FORMATS:
            raise LaunchError(f"the format is one of {', '.join(map(repr, FORMATS))}, not {name!r}")
        sizes = require_integers(shape, "shape", 0)
        block = None if block_size is None else require_integer(block_size, "block_size", 1)
        position = require_axis(axis, sizes or ((1,) if block is None else ()))
        if block is not None and block % FORMATS[name].per_byte and block < sizes[position]:
            raise LaunchError(f"{name} has two elements in a byte, so a block cannot have {block}")
        return Layout(sizes, FORMATS[name], block, position)

    def _in_groups(self, size: int) -> Shape:
        return tuple(-(-n // size) if k == self.axis else n for k, n in enumerate(self.shape))

    @property
    def values_shape(self) -> Shape:
        return self._in_groups(self.format.per_byte)

    @property
    def scales_shape(self) -> Shape:
        return () if self.block_size is None else self._in_groups(self.block_size)

    def operands(self, values: Dynamic, scales: Dynamic) -> tuple[Operand, Operand]:
        """Each use checks again, since a library may reshape its tensors in place."""
        return _part(values, "values", self.values_shape, self.format.stored), self.scales(scales)

    def scales(self, scales: Dynamic) -> Operand:
        return _part(scales, "scales", self.scales_shape, SCALE_TYPES)


def _part(value: Dynamic, name: str, shape: Shape, types: Collection[DType]) -> Operand:
    x = operand(value, name)
    require_type(x.dtype, f"'{name}'", types)
    if x.shape != shape:
        raise LaunchError(f"'{name}' must have the shape {shape}, not {x.shape}")
    return x


def require_type(dtype: Dynamic, name: str, types: Collection[DType]) -> DType:
    if (found := dtypes.find_dtype(dtype)) is None or found not in types:
        raise LaunchError(f"{name} must be {' or '.join(map(str, types))}, not {found or dtype}")
    return found


def require_quantized(value: Dynamic, name: str) -> None:
    if not isinstance(value, Quantized):
        raise LaunchError(
            f"'{name}' must be a cb.ops.Quantized, but it is {describe(value)}",
            "make one with cb.ops.quantize",
        )
