"""The few operations that every array function is made of: map, reduce, multiply and assign.

Each checks its operands at once, and puts its work on the tape. What it finds for some forms is
remembered as a rule, so that the same operation later costs a look-up.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from cubelet.array import _tape
from cubelet.array._array import Array, common_device, wrap
from cubelet.array._conversion import asarray
from cubelet.array._errors import KindError, RangeError, ShapeError
from cubelet.array._forms import Form, fresh, picked
from cubelet.array._fusion.nodes import Layout, Map, Product, Reduce, Store, shared
from cubelet.array._promotion import Kind, require_supported
from cubelet.array._tape import record
from cubelet.devices.device import Device
from cubelet.lang import dtypes
from cubelet.lang.dtypes import DType
from cubelet.lang.trace import Dynamic
from cubelet.lang.values.runtime import describe
from cubelet.ops._axes import Shape, by_stride
from cubelet.ops._reduction.reducers import Reducer

# From the kinds of the operands: the type to which each is cast, and that of the result.
Signature: TypeAlias = Callable[[Sequence[Kind], Device], tuple[Sequence[DType], DType]]

MOST_RULES = 2048
_NUMBERS = (bool, int, float)


class Rule(NamedTuple):
    """Each of `limits` is the position of a number, and the range in which it needs no care."""

    node: Map
    form: Form
    limits: tuple[tuple[int, float, float], ...]


class Operation:
    """An element-wise `@cb.func`, which must not fault. With None it is a copy.

    A `costly` one takes more than a few instructions, and is not computed more often than needed.
    """

    def __init__(
        self,
        function: Callable[..., Dynamic] | None,
        signature: Signature,
        *,
        costly: bool = False,
        kind: type[Map] = Map,
    ) -> None:
        self.function, self.signature, self.costly, self.kind = function, signature, costly, kind
        self.rules: dict[object, Rule] = {}

    def __call__(self, *given: Dynamic) -> Array:
        """On arrays and numbers. Other data becomes an array on the device of the first."""
        operands = operands_of(given)
        key = tuple(x._form if type(x) is Array else type(x) for x in operands)
        rule = self.rules.get(key) or self._learn(key, operands)
        return wrap(rule.form, record(rule.node, _values(rule, operands)))

    def _learn(self, key: tuple[Form | type, ...], operands: Sequence[Dynamic]) -> Rule:
        device = common_device([x for x in operands if type(x) is Array])
        forms = [x for x in key if isinstance(x, Form)]
        shape = broadcast([x.shape for x in forms])
        casts, dtype = self.signature([x.dtype if isinstance(x, Form) else x for x in key], device)
        result = fresh(device, dtype, shape, _order(shape, forms))
        if len(self.rules) >= MOST_RULES:
            self.rules.clear()
        rule = _rule(self.kind, self.function, key, tuple(casts), result, self.costly)
        self.rules[key] = rule
        return rule


def operands_of(given: Sequence[Dynamic]) -> Sequence[Dynamic]:
    """Arrays and Python's own numbers, of which at least one is an array."""
    first = next((require_array(x) for x in given if isinstance(x, Array)), None)
    if first is None:
        raise KindError(f"this takes a cb.Array, not {describe(given[0])}", "use asarray first")
    return [x if type(x) is Array or type(x) in _NUMBERS else _plain(x, first) for x in given]


def _plain(value: Dynamic, beside: Array) -> Dynamic:
    if isinstance(value, np.generic) and (dtype := dtypes.find_dtype(value.dtype)) is not None:
        # As in NumPy and in a kernel it has its own type, if the device does.
        known = beside.device.supports(dtype)
        return copied(value.item(), fresh(beside.device, dtype, ())) if known else value.item()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if not isinstance(value, np.ndarray | Array):
        raise KindError(f"an operand must be an array or a real number, not {describe(value)}")
    return require_array(asarray(value, device=beside.device))


def broadcast(shapes: Sequence[Shape]) -> Shape:
    rank = max(map(len, shapes), default=0)
    found = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True):
        if len(others := set(sizes) - {1}) > 1:
            raise ShapeError(f"the shapes {', '.join(map(str, shapes))} do not broadcast")
        found.append(others.pop() if others else 1)
    return tuple(found)


def stretched(x: Form, shape: Shape) -> Shape:
    """The strides with which it broadcasts to a shape."""
    added = len(shape) - len(x.shape)
    if added < 0 or any(a not in (1, b) for a, b in zip(x.shape, shape[added:], strict=True)):
        raise ShapeError(f"an array of shape {x.shape} does not broadcast to {shape}")
    return (0,) * added + tuple(s * (n != 1) for n, s in zip(x.shape, x.strides, strict=True))


def _order(shape: Shape, forms: Sequence[Form]) -> Shape | None:
    """A result lies in memory as its full operands do, if they agree."""
    axes = [axis for axis, size in enumerate(shape) if size != 1]
    full = (s for x in forms if all(picked(s := stretched(x, shape), tuple(axes))))
    orders = {tuple(by_stride(axes, strides)) for strides in full}
    if len(orders) != 1 or (order := orders.pop()) == tuple(axes):
        return None
    inner = iter(order)
    return tuple(axis if size == 1 else next(inner) for axis, size in enumerate(shape))


def _rule(
    kind: type[Map],
    function: Callable[..., Dynamic] | None,
    key: Sequence[Form | type],
    casts: tuple[DType, ...],
    result: Form,
    costly: bool = False,
) -> Rule:
    order = result.order or tuple(by_stride(range(len(result.shape)), result.strides))
    shape, operands, limits = picked(result.shape, order), list[Layout | DType](), []
    for position, (x, dtype) in enumerate(zip(key, casts, strict=True)):
        if isinstance(x, Form):
            operands.append(Layout(shape, picked(stretched(x, result.shape), order), x.offset))
            require_supported(result.device, x.dtype)
        else:
            operands.append(wide := dtypes.lifted(dtypes.lowered(dtypes.widened(dtype))))
            bounded = wide if dtype.is_float else dtype
            # A number of a higher kind than its type is never in range.
            higher = not dtype.is_float and x is not bool and (x is float or not dtype.is_integer)
            limits.append((position, 1, 0) if higher else (position, bounded.min, bounded.max))
    require_supported(result.device, result.dtype, *casts)
    node = shared(
        kind, result.device, result.dtype, shape, tuple(operands), function, casts, costly
    )
    return Rule(node, result, tuple(limits))


def _values(rule: Rule, operands: Sequence[Dynamic]) -> list[Dynamic]:
    values: list[Dynamic] = [x._cell if type(x) is Array else x for x in operands]
    for position, low, high in rule.limits:
        if not low <= values[position] <= high:
            values[position] = _beyond(values[position], rule.node.casts[position])
    return values


def _beyond(number: float, dtype: DType) -> float:
    """As a cast gives it. A float overflows to infinity, but an integer must fit."""
    if dtype is dtypes.bool_:
        return bool(number)
    if dtype.is_float:
        try:
            with np.errstate(over="ignore"):
                return float(dtypes.widened(dtype).dtype.type(float(number)))
        except OverflowError:
            raise RangeError("an int is too large to convert to a float") from None
    if isinstance(number, float) and not math.isfinite(number):
        raise ShapeError(f"{number} cannot be converted to {dtype}")
    if not dtype.min <= int(number) <= dtype.max:
        raise RangeError(
            f"{number} does not fit {dtype}", "convert the array to a wider type first"
        )
    return int(number)


def _key(value: Array | float) -> Dynamic:
    return value._form if isinstance(value, Array) else type(value)


@functools.lru_cache(maxsize=1 << 12)
def _copy_rule(source: Form | type, result: Form) -> Rule:
    return _rule(Map, None, (source,), (result.dtype,), result)


def copied(value: Array | float, result: Form) -> Array:
    """A new array of a `fresh` form, from a number or an array, which is cast and broadcast."""
    if type(value) is Array:
        return wrap(result, record(_copy_rule(value._form, result).node, (value._cell,)))
    rule = _copy_rule(_key(value), result)
    return wrap(result, record(rule.node, _values(rule, (value,))))


def converted(x: Array, dtype: DType) -> Array:
    """`x` itself if it has the type, and else a copy that lies in memory as it does."""
    return x if x.dtype is dtype else copied(x, _retyped(x._form, dtype))


@functools.lru_cache(maxsize=1 << 12)
def _retyped(x: Form, dtype: DType) -> Form:
    return fresh(x.device, dtype, x.shape, _order(x.shape, [x]))


def assign(target: Array, value: Array | float, *, dropped: bool = False) -> None:
    """Write every element. With `dropped`, nothing but the caller has the value's cell."""
    form, cell = target._form, target._cell
    if not form.writable:
        require_writable(target)
    if isinstance(value, Array):
        if value.device is not form.device:
            common_device([target, value])
        if value._cell is cell and value._form.layout == form.layout:
            return
    if form.order is not None and _tape.can_move(cell):
        if not (dropped and isinstance(value, Array) and value._form is form):
            value = copied(value, form)
        return _tape.move(value._cell, cell)
    if isinstance(value, Array) and _may_alias(value, target):
        value = copied(value, fresh(form.device, value.dtype, value.shape))
    rule = _store_rule(_key(value), form)
    if form.size:
        _tape.store(rule.node, _values(rule, (value,))[0], cell)


def require_writable(x: Array) -> None:
    if not x._form.writable:
        raise ShapeError("this array is read-only", "copy it with asarray(x, copy=True)")


def _may_alias(a: Array, b: Array) -> bool:
    """Two buffers can be the same memory only if both came from another library, or went to one."""
    first, second = a._cell.buffer, b._cell.buffer
    return first is not second and all(x is not None and x.watched for x in (first, second))


@functools.lru_cache(maxsize=1 << 12)
def _store_rule(source: Form | type, target: Form) -> Rule:
    return _rule(Store, None, (source, target), (target.dtype,) * 2, target)


def reduced(x: Array, reducer: Reducer, axes: Shape, dtype: DType, keepdims: bool) -> Array:
    """The reducer has one result. `axes` ascend, and have more than one element between them."""
    node, result = _reduce_rule(x._form, reducer, axes, dtype, keepdims)
    return wrap(result, record(node, (x._cell,)))


@functools.lru_cache(maxsize=1 << 12)
def _reduce_rule(
    x: Form, reducer: Reducer, axes: Shape, dtype: DType, keepdims: bool
) -> tuple[Reduce, Form]:
    require_supported(x.device, x.dtype, dtype, *reducer.types)
    others = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    node = shared(Reduce, x.device, dtype, others, (x.layout,), reducer, axes)
    return node, fresh(x.device, dtype, shape if keepdims else others)


def multiplied(a: Array, b: Array, shape: Shape, dtype: DType) -> Array:
    """Batches of matrices that `ops.matmul` takes, and that are not empty."""
    device = common_device([a, b])
    require_supported(device, a.dtype, b.dtype)
    node = shared(Product, device, dtype, shape, (a._form.layout, b._form.layout))
    return wrap(fresh(device, dtype, shape), record(node, (a._cell, b._cell)))


def require_array(x: Dynamic, name: str = "x") -> Array:
    """One of real numbers."""
    if type(x) is not Array:
        raise KindError(f"'{name}' must hold real numbers, not {any_array(x, name).dtype}")
    return x


def any_array(x: Dynamic, name: str = "x") -> Array:
    if not isinstance(x, Array):
        raise KindError(
            f"'{name}' must be a cb.Array, but it is {describe(x)}", "use asarray first"
        )
    return x
