"""Attributes, items and operators, for compile-time and run-time objects alike."""

from __future__ import annotations

import ast
import difflib
import functools
import inspect
import operator
from collections import defaultdict
from collections.abc import Callable, Sequence
from types import FunctionType, MethodType

import numpy as np

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.nodes import Const, Value, const
from cubelet.lang import dtypes
from cubelet.lang.evaluator import calls, expressions, natives
from cubelet.lang.evaluator.flow import Cell, merged_type, same_scalar
from cubelet.lang.evaluator.frames import MAX_UNROLL, Closure, Frame
from cubelet.lang.fingerprint import fingerprint, is_sealed
from cubelet.lang.trace import Dynamic, emit
from cubelet.lang.values import storage
from cubelet.lang.values.arithmetic import both, choose, constant_integer
from cubelet.lang.values.casts import cast, promoted, truth
from cubelet.lang.values.records import Records
from cubelet.lang.values.runtime import (
    Numeric,
    Runtime,
    Scalar,
    Unusable,
    Vector,
    describe,
    is_number,
    resolved,
)
from cubelet.lang.values.structs import Mismatch, fields, is_static, is_struct, unify, unify_rows
from cubelet.lang.values.tensors import Flat, FromEnd, TensorValue, check_indices
from cubelet.lang.values.text import Text

_PLAIN = frozenset({bool, int, float})
_TABLE_FROM = 8

OPERATOR_NAMES: dict[type[ast.AST], str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "truediv", ast.FloorDiv: "floordiv",
    ast.Mod: "mod", ast.Pow: "pow", ast.MatMult: "matmul", ast.BitAnd: "and", ast.BitOr: "or",
    ast.BitXor: "xor", ast.LShift: "lshift", ast.RShift: "rshift", ast.USub: "neg",
    ast.UAdd: "pos", ast.Invert: "invert", ast.Eq: "eq", ast.NotEq: "ne", ast.Lt: "lt",
    ast.LtE: "le", ast.Gt: "gt", ast.GtE: "ge",
}  # fmt: skip
# CUDA's and Numba's names.
_ELSEWHERE = {
    "syncthreads": "sync_cube",
    "syncwarp": "sync_plane",
    "threadIdx": "UNIT_POS",
    "blockIdx": "CUBE_POS",
    "blockDim": "CUBE_DIM",
    "gridDim": "CUBE_COUNT",
}
_INSTEAD = {
    "astype": "convert with cb.cast(x, dtype)",
    "reshape": "reshape it before the launch, or index it through .flat",
    "sum": "add the elements in a loop, with cb.plane_sum or cb.cube_sum to join units",
    **dict.fromkeys("xyzw", "index a vector by position, as in v[0]"),
}
_MIRRORED = {"eq": "eq", "ne": "ne", "lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}


def _has_fields(value: Dynamic) -> bool:
    """Whether it is a struct or a named tuple, whose class is inlined wherever it comes from."""
    return is_struct(value) or (isinstance(value, tuple) and hasattr(value, "_fields"))


def method(frame: Frame, value: Dynamic, name: str) -> Dynamic:
    """A special method that a struct or a user's class defines in Python, bound; else None."""
    cls = type(value)
    if not _has_fields(value) and (
        cls in _PLAIN or isinstance(value, Runtime) or is_sealed(cls.__module__)
    ):
        return None
    found = getattr(cls, name, None)
    # Methods that `dataclass` generates have no source. cloudpickle renames their file.
    if not isinstance(found, FunctionType) or (
        found.__code__.co_filename in ("<string>", "<dynamic-code>")
        and found.__code__.co_qualname.startswith("__create_fn__")
    ):
        return None
    return MethodType(frame.evaluation.dependencies.attribute(cls, name), value)


def attribute(frame: Frame, holder: Dynamic, name: str) -> Dynamic:
    dependencies = frame.evaluation.dependencies
    if isinstance(holder, Records):
        return holder._attribute(name)
    if isinstance(holder, Runtime):
        if name.startswith("_") or not hasattr(type(holder), name):
            raise CompileError(f"{describe(holder)} has no attribute '{name}'", _INSTEAD.get(name))
        return getattr(holder, name)
    if inspect.ismodule(holder) and holder.__name__ == "cubelet" and not hasattr(holder, name):
        near = difflib.get_close_matches(_ELSEWHERE.get(name, name), holder.__all__, 1)
        hint = f"did you mean cb.{near[0]}?" if near else None
        raise CompileError(f"module 'cubelet' has no attribute '{name}'", hint)
    if not inspect.ismodule(holder) and not isinstance(holder, type):
        owner, instance = type(holder), holder
        if isinstance(holder, super):
            owner, instance = holder.__self_class__, holder.__self__  # type: ignore[attr-defined]
            member = getattr(super(holder.__thisclass__, owner), name, None)  # type: ignore[attr-defined]
        else:
            member = getattr(owner, name, None)
        getter = member.fget if isinstance(member, property) else None
        getter = member.func if isinstance(member, functools.cached_property) else getter
        if getter is not None and (_has_fields(instance) or not is_sealed(owner.__module__)):
            dependencies.attribute(owner, name)
            return calls.call(frame, getter, [instance], {})
        if hasattr(owner, "__getattr__"):
            dependencies.reach(holder)
    return resolved(natives.attempt(dependencies.attribute, holder, name))


def _python_key(key: Dynamic) -> Dynamic:
    if isinstance(key, tuple) and type(key) is tuple:
        return tuple(map(_python_key, key))
    known = isinstance(key, Scalar) and isinstance(key._value, Const) and key.dtype.is_integer
    return int(key) if known or isinstance(key, FromEnd) else key


def get_item(frame: Frame, holder: Dynamic, key: Dynamic) -> Dynamic:
    if isinstance(holder, TensorValue | Flat | Records):
        return holder[key]
    if (special := method(frame, holder, "__getitem__")) is not None:
        return calls.call(frame, special, [_python_key(key)], {})
    dependencies, plain = frame.evaluation.dependencies, _python_key(key)
    if isinstance(holder, Vector) and isinstance(plain, slice):
        return Vector(natives.attempt(operator.getitem, tuple(holder), plain))
    sequence = isinstance(holder, tuple | list | Vector | range | bytes)
    if isinstance(plain, Scalar) or (not is_static(plain) and not isinstance(plain, slice)):
        if dependencies.is_foreign(holder):
            dependencies.reach(holder)
        if isinstance(holder, np.ndarray):
            return _table(frame, holder)[key]
        if not sequence:
            raise CompileError(
                f"{describe(holder)} cannot be indexed by a run-time value",
                "a tuple, a list or a NumPy array can",
            )
        return _pick(frame, list(holder), plain)
    if isinstance(holder, Runtime) and not sequence:
        raise CompileError(f"{describe(holder)} cannot be indexed")
    if isinstance(key, Scalar) and sequence and not 0 <= plain < len(holder):
        return _pick(frame, list(holder), key)
    own = id(holder) in frame.evaluation.owned
    if own and isinstance(holder, defaultdict) and not natives.attempt(holder.__contains__, plain):
        natives.require_own(frame, holder)
        return natives.adopt(frame, natives.attempt(operator.getitem, holder, plain))
    value = natives.attempt(dependencies.item, holder, plain)
    if isinstance(value, Unusable):
        value.refuse()
    return natives.adopt(frame, value) if isinstance(plain, slice) else resolved(value)


def _table(frame: Frame, array: Dynamic) -> TensorValue:
    tables, key = frame.evaluation.tables, fingerprint(array)
    if key not in tables:
        tables[key] = storage.table(array)
    return tables[key]


class _Selector:
    """Unifies values by choosing among them: the last whose condition holds, else the first."""

    def __init__(self, frame: Frame, conditions: Sequence[Value]) -> None:
        self.frame, self.conditions, self.freeze = frame, conditions, frame.flow.freeze

    def number(self, options: list[Dynamic]) -> Dynamic:
        if same_scalar(options):
            return options[0]
        dtype, provisional = merged_type(options)
        value, *others = (promoted(option, dtype) for option in options)
        for condition, other in zip(self.conditions, others, strict=True):
            value = choose(condition, other, value)
        return Scalar(value, dtype, provisional)

    def lists(self, options: list[Dynamic]) -> Dynamic:
        if all(option is options[0] for option in options):
            return options[0]
        return self.frame.flow.stand_in(unify_rows(options, self), options)

    def among(self, options: list[Dynamic]) -> Dynamic:
        try:
            value = unify(options, self)
        except Mismatch as mismatch:
            raise CompileError(
                "a run-time index needs elements that share a type",
                f"here an element is {mismatch}",
            ) from None
        if isinstance(value, Unusable):
            value.refuse()
        return value


def _positions(frame: Frame, count: int, key: Dynamic) -> tuple[list[Value], Value]:
    """For each position, whether a run-time index names it; and whether it names any."""
    if not count:
        raise CompileError("an empty sequence cannot be indexed")
    if count > MAX_UNROLL:
        raise CompileError(
            f"a run-time index cannot choose among more than {MAX_UNROLL} values",
            "keep them in a tensor",
        )
    frame.evaluation.step(count)
    index = frame.evaluation.trace.grid.index
    found, inside = check_indices("a sequence", {0: _as_index(key)}, [const(index, count)])
    return [both(inside, emit(ops.EQ, found[0], const(index, k))) for k in range(count)], inside


def _as_index(key: Dynamic) -> Dynamic:
    return cast(key, dtypes.i32) if isinstance(key, Scalar) and key.dtype is dtypes.bool_ else key


def _pick(frame: Frame, items: list[Dynamic], key: Dynamic) -> Dynamic:
    numbers = all(is_number(item) for item in items)
    if numbers and len(items) >= _TABLE_FROM and is_static(items):
        dtype = merged_type(items)[0]
        return _table(frame, np.array(items, dtype.dtype))[_as_index(key)]
    conditions, _ = _positions(frame, len(items), key)
    if numbers:
        zero = cast(0, merged_type(items)[0])
        return _Selector(frame, conditions).among([zero, *items])
    picked, lists = _Selector(frame, conditions[1:]).among(items), frame.flow.lists
    cell = lists.get(id(picked))
    if cell is not None and picked is not items[0]:
        rows = [lists[id(item)] for item in items]
        if not any(row.stands_in for row in rows):
            cell.choices = list(zip(conditions, rows, strict=True))
    return picked


def set_item(frame: Frame, holder: Dynamic, key: Dynamic, value: Dynamic) -> None:
    if isinstance(holder, TensorValue | Flat | Records):
        holder[key] = value
        return
    plain = _python_key(key)
    if (special := method(frame, holder, "__setitem__")) is not None:
        calls.call(frame, special, [plain, value], {})
        return
    if isinstance(holder, Runtime | tuple):
        hint = (
            "build a new one, or keep the elements in a list"
            if hasattr(holder, "__len__")
            else None
        )
        raise CompileError(f"the elements of {describe(holder)} cannot be assigned", hint)
    natives.require_own(frame, holder)
    if isinstance(holder, np.ndarray) and not is_static([plain, value]):
        raise CompileError(
            "a NumPy array made in a kernel is a compile-time value, and cannot take run-time ones",
            "use cb.local(shape, dtype), or cb.shared for an array of the whole cube",
        )
    cell = frame.flow.lists.get(id(holder))
    before = list(holder) if cell is not None else []
    computed = isinstance(key, Scalar) and isinstance(holder, list)
    if computed and (isinstance(plain, Scalar) or not 0 <= plain < len(holder)):
        conditions, _ = _positions(frame, len(holder), key)
        pairs = zip(conditions, holder, strict=True)
        holder[:] = [_Selector(frame, [here]).among([old, value]) for here, old in pairs]
    else:
        natives.attempt(operator.setitem, holder, plain, value)
    if cell is not None and cell.choices and len(holder) == len(before):
        _write_through(frame, cell, before, list(holder))
    elif cell is not None:
        frame.flow.changed_list(cell)


def _write_through(frame: Frame, cell: Cell, before: list[Dynamic], after: list[Dynamic]) -> None:
    """Pass a change to a stand-in on to whichever list it is, as `rows[i][j] = v` needs."""
    for chosen, row in cell.choices:
        assert row.holds is not None
        natives.require_own(frame, row.holds)
        row.holds[:] = [
            old if new is was else _Selector(frame, [chosen]).among([old, new])
            for old, was, new in zip(row.holds, before, after, strict=True)
        ]
        frame.flow.changed_list(row)
    frame.flow.set_content(cell, after, frame.flow.state)


def identical(frame: Frame, a: Dynamic, b: Dynamic) -> bool:
    """Python's `is`, where the answer cannot depend on run-time values."""
    flow, static = frame.flow, is_static([a, b])
    if not static and all(isinstance(side, Numeric | int | float) for side in (a, b)):
        raise CompileError("'is' cannot compare run-time numbers", "use == or !=")
    if type(a) is not type(b):
        return False
    if isinstance(a, list | dict):
        cell = flow.lists.get(id(a))
        twins = cell is not None and flow.lists.get(id(b)) in cell.aliases()
        unknown = twins or (id(a) in flow.frozen and id(b) in flow.frozen)
    else:
        unknown = a is not b and not static and not isinstance(a, Closure)
    if unknown:
        raise CompileError(
            "whether these are the same object is not known at compile time",
            "compare their contents, or test the condition that chose between them",
        )
    return a is b


def _python_operator(name: str) -> Callable[..., Dynamic]:
    found: Callable[..., Dynamic] = divmod if name == "divmod" else getattr(operator, f"__{name}__")
    return found


def operate(frame: Frame, name: str, *operands: Dynamic) -> Dynamic:
    """Apply the operator with this special method's name."""
    if all(type(operand) in _PLAIN for operand in operands):
        if name in ("pow", "lshift") and type(operands[1]) is int and operands[1] > 1 << 20:
            raise CompileError("this compile-time integer would be enormous")
        return natives.attempt(_python_operator(name), *operands)
    if all(type(operand) in _PLAIN or isinstance(operand, Numeric) for operand in operands):
        return natives.attempt(_python_operator(name), *operands)
    candidates = [(operands[0], f"__{name}__", operands[1:])]
    if len(operands) == 2:
        candidates.append((operands[1], f"__{_MIRRORED.get(name, 'r' + name)}__", operands[:1]))
    for receiver, special, others in candidates:
        if (bound := method(frame, receiver, special)) is not None:
            result = calls.call(frame, bound, list(others), {})
            if result is not NotImplemented:
                return result
    if name in _MIRRORED and not is_static(operands):
        if name == "ne" and any(method(frame, operand, "__eq__") for operand in operands):
            return negation(frame, operate(frame, "eq", *operands))
        if all(fields(operand) is not None for operand in operands):
            return _compare_fields(frame, name, *operands)
    if name == "mod" and isinstance(operands[0], str) and not is_static(operands):
        return natives.attempt(Text, operator.mod, *operands)
    if name == "mul" and any(isinstance(operand, tuple | list) for operand in operands):
        operands = tuple(
            constant_integer(operand, "a sequence's length") if is_number(operand) else operand
            for operand in operands
        )
    if any(isinstance(operand, TensorValue) for operand in operands):
        raise CompileError(
            "operators work on numbers, not on whole tensors", "index it to get an element"
        )
    return natives.run(frame, _python_operator(name), operands, pure=True)


def _compare_fields(frame: Frame, name: str, a: Dynamic, b: Dynamic) -> Dynamic:
    """Compare sequences or structs as Python does: by the first elements that differ."""
    sequences = any(isinstance(a, cls) and isinstance(b, cls) for cls in (tuple, list))
    ordered = sequences or (type(a) is type(b) and a.__dataclass_params__.order)
    if name not in ("eq", "ne") and not ordered:
        raise CompileError(f"{describe(a)} and {describe(b)} have no order")
    if not sequences and not (type(a) is type(b) and a.__dataclass_params__.eq):
        return (a is b) == (name == "eq")
    left, right = fields(a) or [], fields(b) or []
    result = truth(_python_operator(name)(len(left), len(right)))
    for x, y in reversed(list(zip(left, right, strict=False))):
        differing = name == "ne" if name in ("eq", "ne") else operate(frame, name, x, y)
        result = choose(
            condition(frame, operate(frame, "eq", x, y)), result, condition(frame, differing)
        )
    return from_condition(result)


def contains(frame: Frame, item: Dynamic, container: Dynamic) -> Dynamic:
    if (special := method(frame, container, "__contains__")) is not None:
        return from_condition(condition(frame, calls.call(frame, special, [item], {})))
    if is_static([item, container]):
        return natives.run(frame, operator.contains, [container, item], pure=True)
    if isinstance(container, str | Text):
        raise CompileError(
            f"'in' cannot look for {describe(item)} in {describe(container)}",
            "test the numbers themselves",
        )
    if isinstance(container, range) and container.step == 1 and isinstance(item, Scalar):
        if not item.dtype.is_float:
            return (item >= container.start) & (item < container.stop)
    if isinstance(container, natives.Once):
        tests = (operate(frame, "eq", item, other) for other in natives.unrolled(frame, container))
        return expressions.short_circuit(frame, tests, stop_on=True)
    found = truth(False)
    for other in natives.unrolled(frame, container):
        equal = condition(frame, operate(frame, "eq", item, other))
        found = choose(found, truth(True), equal)
    return from_condition(found)


def condition(frame: Frame, value: Dynamic) -> Value:
    """Python's truth of a value, as an IR bool: a constant if it is known now."""
    if isinstance(value, Scalar) or type(value) in _PLAIN:
        return truth(value)
    if isinstance(value, Unusable):
        value.refuse()
    for name in ("__bool__", "__len__"):
        if (special := method(frame, value, name)) is not None:
            return truth(calls.call(frame, special, [], {}))
    return truth(natives.run(frame, bool, [value], pure=True))


def from_condition(value: Value) -> Dynamic:
    return bool(value.number) if isinstance(value, Const) else Scalar(value, dtypes.bool_)


def negation(frame: Frame, value: Dynamic) -> Dynamic:
    return from_condition(emit(ops.NOT, condition(frame, value)))
