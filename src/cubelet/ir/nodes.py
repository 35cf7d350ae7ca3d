"""Values, operations, blocks and functions: the data structure that every pass walks."""

from __future__ import annotations

import enum
import itertools
import math
import struct
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias, TypeVar

import numpy as np
import numpy.typing as npt

from cubelet.errors import Span
from cubelet.ir import types
from cubelet.ir.types import Memory, Space, Type

T = TypeVar("T")
Number: TypeAlias = bool | int | float
# The element type of an evaluated operand is known only at run time, from its IR type.
Lanes: TypeAlias = npt.NDArray[Any]

_serials = itertools.count()


def next_serial() -> int:
    """A number above that of every value made so far."""
    return next(_serials)


class Value:
    """A result of `op`, or an argument of `block`. Values that have neither are global."""

    __slots__ = ("block", "name", "op", "serial", "type")

    def __init__(self, type: Type, name: str | None = None) -> None:
        self.type = type
        self.name = name
        self.op: Op | None = None
        self.block: Block | None = None
        self.serial = next(_serials)

    def __repr__(self) -> str:
        return f"<{self.type} %{self.name or ''}{self.serial}>"

    @property
    def memory(self) -> Memory:
        assert isinstance(self.type, Memory)
        return self.type

    def made_by(self, kind: Operation) -> Sequence[Value]:
        """The operands of the defining operation if it is a `kind`, else nothing."""
        return self.op.operands if self.op is not None and self.op.kind is kind else ()


class Global(Value):
    """A value that is visible everywhere."""

    __slots__ = ()


class Const(Global):
    """A constant. Make one with `const`, which interns it."""

    __slots__ = ("bits", "number")

    def __init__(self, type: Type, number: Number, bits: int) -> None:
        super().__init__(type)
        self.number = number
        self.bits = bits

    def lanes(self) -> Lanes:
        return np.array([self.bits], f"u{self.type.size}").view(self.type.numpy)


class Undefined(Global):
    """What a region yields for a value that the units taking it will never use.

    Analyses may treat the result as the other region's value. Targets must still give it a
    fixed one, since a unit that has faulted can go on to use it.
    """

    __slots__ = ()


class Param(Global):
    """A launch argument, with the coarse facts that the kernel is specialised on.

    An integer lies in `low..high` and is a multiple of `multiple`. For memory, `multiple` is
    the alignment of element 0, in elements, and where the target binds tensors, `group` is the
    same for those that overlap.
    """

    __slots__ = ("group", "high", "low", "multiple")

    def __init__(
        self, type: Type, name: str, bounds: tuple[int, int] | None = None, multiple: int = 1
    ) -> None:
        super().__init__(type, name)
        self.low, self.high = bounds or ((type.lowest, type.highest) if type.is_integer else (0, 0))
        self.multiple = multiple
        self.group: int | None = None


class Storage(Global):
    """Shared, local or constant memory of a fixed size. `data` is a constant table's content."""

    __slots__ = ("alignment", "count", "data")

    def __init__(self, element: Type, space: Space, count: int, data: bytes = b"") -> None:
        super().__init__(types.memory(element, space))
        self.count = count
        self.data = data
        self.alignment = 16

    @property
    def nbytes(self) -> int:
        return self.count * self.memory.element.size


_constants: dict[tuple[Type, int], Const] = {}
_undefined: dict[Type, Undefined] = {}
_FLOAT_CODES = {types.F16: "<e", types.F32: "<f", types.F64: "<d"}


def const(type: Type, number: Number) -> Const:
    """The constant of `type` nearest to `number`; integers wrap."""
    if not type.is_float:
        return const_from_bits(type, int(number) & (1 << type.bits) - 1)
    if type not in _FLOAT_CODES:
        with np.errstate(all="ignore"):
            wide = np.array([const(types.F64, _as_float(number, type)).number])
            raw = round_to_odd(wide).astype(type.numpy).tobytes()
        return const_from_bits(type, int.from_bytes(raw, "little"))
    try:
        raw = struct.pack(_FLOAT_CODES[type], _as_float(number, type))
    except OverflowError:
        raw = struct.pack(_FLOAT_CODES[type], math.inf if number > 0 else -math.inf)
    return const_from_bits(type, int.from_bytes(raw, "little"))


def _as_float(number: Number, type: Type) -> float:
    if isinstance(number, float) or type is types.F64 or number.bit_length() <= 53:
        return float(number)
    # Round to odd, so that the second rounding to a narrower float is the only one that shows.
    excess = number.bit_length() - 53
    kept = abs(number) >> excess | (abs(number) & (1 << excess) - 1 != 0)
    return math.ldexp(kept if number > 0 else -kept, min(excess, 900))


def round_to_odd(x: Lanes) -> Lanes:
    """As f32, with an inexact result made odd, so that a later rounding is the only one to show."""
    if x.dtype.kind != "f":
        x = np.array([_as_float(int(n), types.F32) for n in x.flat]).reshape(x.shape)
    nearest = x.astype(np.float32)
    towards_zero = nearest.view(np.uint32) - (np.abs(nearest) > np.abs(x))
    return np.asarray(towards_zero | ((nearest != x) & ~np.isnan(x))).view(np.float32)


def const_from_bits(type: Type, bits: int) -> Const:
    found = _constants.get((type, bits))
    if found is None:
        number: Number
        if type in _FLOAT_CODES:
            (number,) = struct.unpack(_FLOAT_CODES[type], bits.to_bytes(type.size, "little"))
        elif type.is_float:
            number = float(np.frombuffer(bits.to_bytes(type.size, "little"), type.numpy).item())
        else:
            number = bool(bits) if type is types.BOOL else type.wrap(bits)
        found = _constants.setdefault((type, bits), Const(type, number, bits))
    return found


def undefined(type: Type) -> Undefined:
    return _undefined.get(type) or _undefined.setdefault(type, Undefined(type))


def integer(value: Value) -> int | None:
    """The value of an integer constant, else None."""
    return int(value.number) if isinstance(value, Const) and value.type.is_integer else None


TRUE = const(types.BOOL, True)
FALSE = const(types.BOOL, False)


class Effect(enum.Flag):
    NONE = 0
    READ = enum.auto()
    WRITE = enum.auto()
    CONVERGENT = enum.auto()  # The result depends on which units of the plane are active.
    BARRIER = enum.auto()
    FAULT = enum.auto()
    ASYNCHRONOUS = enum.auto()  # The read or write ends at a later wait, not here.
    CONTROL = enum.auto()  # It has regions, whose operations have effects of their own.
    HINT = enum.auto()  # It changes only the speed, but must stay where it is for that.


@dataclass(frozen=True)
class Evaluation:
    """What a reference evaluation knows beside its operands.

    Operands are arrays with one entry per unit, whose last axis runs along a plane; memory is
    a flat array. `active` marks the units that execute the operation.
    """

    type: Type
    attribute: Hashable
    active: Lanes


class Reference(Protocol):
    def __call__(self, at: Evaluation, /, *operands: Lanes) -> Lanes | Sequence[Lanes]: ...


@dataclass(frozen=True)
class Instance:
    """One use of an operation, as far as its expansion depends on it."""

    operands: tuple[Type, ...]
    result: Type
    attribute: Hashable
    fast_math: bool


@dataclass(eq=False, repr=False)
class Operation:
    """The one definition of an operation, read by the verifier, the folder and the passes.

    `accepts` is the type rule. `reference` is the meaning, in NumPy; operations that only a
    whole launch gives meaning to (positions, barriers, faults, control flow) have none.
    `expansion` rewrites it in simpler operations, for targets that lack it.
    """

    name: str
    accepts: Callable[[Op], bool]
    reference: Reference | None
    effects: Effect = Effect.NONE
    commutative: bool = False
    cheap: bool = True
    expansion: Callable[[Instance], Function] | None = None
    pure: bool = field(init=False)
    removable: bool = field(init=False)

    def __post_init__(self) -> None:
        self.pure = not self.effects
        self.removable = not self.effects & ~(Effect.READ | Effect.CONVERGENT | Effect.CONTROL)

    def __repr__(self) -> str:
        return self.name


class Op:
    """One use of an `Operation`."""

    __slots__ = ("attribute", "kind", "operands", "regions", "results", "span")

    def __init__(
        self,
        kind: Operation,
        operands: Sequence[Value],
        result_types: Sequence[Type],
        attribute: Hashable = None,
        regions: Sequence[Block] = (),
        span: Span | None = None,
    ) -> None:
        self.kind = kind
        self.operands = list(operands)
        self.attribute = attribute
        self.regions = regions
        self.span = span
        self.results = [Value(type) for type in result_types]
        for result in self.results:
            result.op = self

    @property
    def result(self) -> Value:
        return self.results[0]

    def detail(self, cls: type[T]) -> T:
        """The attribute, which the caller knows to be a `cls`."""
        assert isinstance(self.attribute, cls)
        return self.attribute

    def walk(self) -> Iterator[Op]:
        """This operation and all inside it, in program order."""
        return _walk([self])


class Block:
    """Operations in order, the values it receives and the values it hands back."""

    __slots__ = ("arguments", "ops", "yields")

    def __init__(self, arguments: Sequence[Value] = ()) -> None:
        self.arguments = list(arguments)
        self.ops: list[Op] = []
        self.yields: list[Value] = []
        for argument in self.arguments:
            argument.block = self

    def append(self, op: Op) -> None:
        self.ops.append(op)
        for result in op.results:
            result.block = self

    def walk(self) -> Iterator[Op]:
        return _walk(self.ops)


def _walk(ops: list[Op]) -> Iterator[Op]:
    pending = ops[::-1]
    while pending:
        op = pending.pop()
        yield op
        for region in reversed(op.regions):
            pending.extend(reversed(region.ops))


@dataclass(frozen=True)
class Grid:
    """The shape of a launch.

    With a `cube_dim`, `extents` are the cube counts along x, y and z, as many as were given.
    Without one this is an `over` launch, and they are its shape.
    """

    index: Type
    plane_dim: int
    cube_dim: tuple[int, int, int] | None
    extents: tuple[Param, ...]

    @property
    def units(self) -> int:
        """Units in a cube."""
        assert self.cube_dim is not None
        return math.prod(self.cube_dim)

    @property
    def planes(self) -> int:
        return -(-self.units // self.plane_dim)

    @property
    def limit(self) -> int:
        """Sizes, spans and unit counts are below this."""
        return types.index_limit(self.index)


@dataclass(frozen=True)
class Function:
    """A kernel, or an expansion, whose body then has arguments and yields its results.

    `residents` is how many cubes should fit on one of a GPU's processors, if that matters.
    """

    name: str
    params: tuple[Param, ...]
    body: Block
    grid: Grid
    fast_math: bool = False
    residents: int = 0

    def storage(self) -> list[Storage]:
        """The shared, local and constant memory in use, in order of first use."""
        used = (v for op in self.body.walk() for v in op.operands if isinstance(v, Storage))
        return list(dict.fromkeys(used))
