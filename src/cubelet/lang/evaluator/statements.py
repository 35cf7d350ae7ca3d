"""Executes Python statements."""

from __future__ import annotations

import ast
import itertools
from collections.abc import Callable, Sequence
from typing import NoReturn

from cubelet.errors import CompileError
from cubelet.ir import ops
from cubelet.ir.nodes import FALSE, TRUE, Const, Value
from cubelet.ir.ops import FAULT_VALUES
from cubelet.lang.dtypes import DType
from cubelet.lang.evaluator import access, calls, expressions, loops, natives, patterns
from cubelet.lang.evaluator.frames import Frame
from cubelet.lang.trace import Dynamic, emit, is_intrinsic
from cubelet.lang.values.casts import stored
from cubelet.lang.values.records import Records
from cubelet.lang.values.runtime import (
    Runtime,
    Scalar,
    Unusable,
    Vector,
    describe,
    is_number,
    kind_of,
)
from cubelet.lang.values.structs import is_static, is_struct
from cubelet.lang.values.text import Text

_CONSTRUCTS: dict[str, str] = {
    "ClassDef": "a class definition",
    "ImportFrom": "'import'",
    "YieldFrom": "'yield'",
    "TryStar": "'try'",
    "AsyncFunctionDef": "'async def'",
    "Starred": "a starred expression here",
}
_HINTS: dict[str, str] = {
    "'try'": "a kernel has no exceptions to catch; test the condition with 'if'",
    "'import'": "import it at the top of the file",
    "a class definition": "define the class outside the kernel",
}


def construct(node: ast.AST) -> str:
    name = type(node).__name__
    return _CONSTRUCTS.get(name, f"'{name.lower()}'")


def execute(frame: Frame, body: Sequence[ast.stmt]) -> None:
    for node in body:
        frame.at(node)
        frame.evaluation.step()
        rule = _RULES.get(type(node))
        if rule is None:
            what = construct(node)
            raise CompileError(f"{what} cannot be used in a kernel", _HINTS.get(what))
        rule(frame, node)


def assign(frame: Frame, target: ast.expr, value: Dynamic) -> None:
    match target:
        case ast.Name(name):
            if frame.find(name) is None:
                frame.at(target)
            frame.write(name, value)
        case ast.Tuple(targets) | ast.List(targets):
            frame.at(target)
            for part, item in zip(targets, _unpack(frame, targets, value), strict=True):
                assign(frame, part.value if isinstance(part, ast.Starred) else part, item)
        case ast.Subscript():
            holder = expressions.evaluate(frame, target.value)
            key = expressions.subscript_key(frame, target.slice)
            frame.at(target)
            access.set_item(frame, holder, key, value)
        case ast.Attribute():
            _set_attribute(frame, target, expressions.evaluate(frame, target.value), value)


def _set_attribute(frame: Frame, target: ast.Attribute, holder: Dynamic, value: Dynamic) -> None:
    frame.at(target)
    if isinstance(holder, Records):
        holder[target.attr] = value
        return
    if is_struct(holder) or isinstance(holder, tuple | Runtime):
        hint = "make a new one with dataclasses.replace" if is_struct(holder) else None
        raise CompileError(f"the attributes of {describe(holder)} cannot be assigned", hint)
    natives.require_own(frame, holder)
    if not is_static(value):
        raise CompileError(
            f"{describe(holder)} cannot hold run-time values",
            "use a frozen dataclass or a named tuple",
        )
    natives.attempt(setattr, holder, target.attr, value)


def _unpack(frame: Frame, targets: Sequence[ast.expr], value: Dynamic) -> list[Dynamic]:
    stars = [k for k, target in enumerate(targets) if isinstance(target, ast.Starred)]
    items = list(
        itertools.islice(natives.unrolled(frame, value), None if stars else len(targets) + 1)
    )
    if len(items) < len(targets) - len(stars) or (len(items) > len(targets) and not stars):
        raise CompileError(f"{describe(value)} cannot be unpacked into {len(targets)} names")
    if stars:
        end = len(items) - (len(targets) - stars[0] - 1)
        items[stars[0] : end] = [natives.adopt(frame, items[stars[0] : end])]
    return items


def _assign(frame: Frame, node: ast.Assign) -> None:
    value = expressions.evaluate(frame, node.value)
    for target in node.targets:
        assign(frame, target, value)


def _annotated(frame: Frame, node: ast.AnnAssign) -> None:
    if node.value is None:
        return
    value = expressions.evaluate(frame, node.value)
    named = isinstance(node.annotation, ast.Name | ast.Attribute)
    try:
        dtype = expressions.evaluate(frame, node.annotation) if named else None
    except CompileError:
        dtype = None  # Python does not evaluate the annotations of local variables.
    if isinstance(dtype, DType) and (is_number(value) or isinstance(value, Vector)):
        frame.at(node)
        kind = value.dtype if isinstance(value, Vector) else kind_of(value)
        if not isinstance(kind, DType):
            value = Scalar(stored(value, dtype), dtype)
        elif kind is not dtype:
            raise CompileError(
                f"the value is {kind}, but it is annotated as {dtype}",
                f"an annotation does not convert; write cb.{dtype}(...)",
            )
    assign(frame, node.target, value)


def _in_place(frame: Frame, node: ast.AugAssign, old: Dynamic) -> Dynamic:
    operand, name = expressions.evaluate(frame, node.value), access.OPERATOR_NAMES[type(node.op)]
    frame.at(node)
    if (special := access.method(frame, old, f"__i{name}__")) is not None:
        return calls.call(frame, special, [operand], {})
    if not hasattr(type(old), f"__i{name}__"):
        return access.operate(frame, name, old, operand)
    natives.require_own(frame, old)
    return natives.run(frame, getattr(old, f"__i{name}__"), [operand])


def _augmented(frame: Frame, node: ast.AugAssign) -> None:
    target = node.target
    if isinstance(target, ast.Name):
        assign(frame, target, _in_place(frame, node, expressions.evaluate(frame, target)))
        return
    holder = expressions.evaluate(frame, target.value)
    if isinstance(target, ast.Attribute):
        frame.at(target)
        value = _in_place(frame, node, access.attribute(frame, holder, target.attr))
        _set_attribute(frame, target, holder, value)
        return
    key = expressions.subscript_key(frame, target.slice)
    frame.at(target)
    value = _in_place(frame, node, access.get_item(frame, holder, key))
    frame.at(target)
    access.set_item(frame, holder, key, value)


def branch(
    frame: Frame, name: str, holds: Value, then: Callable[[], None], otherwise: Callable[[], None]
) -> None:
    if isinstance(holds, Const):
        (then if holds is TRUE else otherwise)()
    else:
        frame.flow.choose(name, holds, then, otherwise)


def _if(frame: Frame, node: ast.If) -> None:
    holds = expressions.test(frame, node.test)
    branch(
        frame, "'if'", holds, lambda: execute(frame, node.body), lambda: execute(frame, node.orelse)
    )


def _return(frame: Frame, node: ast.Return) -> NoReturn:
    value = None if node.value is None else expressions.evaluate(frame, node.value)
    frame.at(node)
    calls.finish(frame, value)


def _report(frame: Frame, failed: Value, prefix: str, message: ast.expr | None) -> None:
    """Fault where `failed` holds, with a message in which run-time values are filled in."""
    trace = frame.evaluation.trace
    span = trace.builder.span
    detail = "" if message is None else expressions.evaluate(frame, message)
    detail = natives.run(frame, str, [detail], pure=True) if is_static(detail) else detail
    trace.builder.span = span
    text = Text(lambda shown: f"{prefix}: {shown!s}".removesuffix(": "), detail)
    if len(text._words) > FAULT_VALUES:
        raise CompileError(f"a fault's message can show at most {FAULT_VALUES} 32-bit values")
    if failed is TRUE and frame.flow.unconditional:
        raise CompileError(prefix if text._words else text._render(iter(())))
    trace.fault(failed, lambda words: text._render(iter(words)), text._words)


def _expression(frame: Frame, node: ast.Expr) -> None:
    value = expressions.unchecked(frame, node.value)
    if is_intrinsic(value) and isinstance(node.value, ast.Name | ast.Attribute):
        raise CompileError("this names a function without calling it", "add the parentheses")
    compares = isinstance(node.value, ast.Compare) and isinstance(node.value.ops[0], ast.Eq)
    if compares and isinstance(value, Runtime):
        raise CompileError("this comparison's result is not used", "to assign, write = and not ==")


def _assert(frame: Frame, node: ast.Assert) -> None:
    checked = frame.evaluation.trace.checked
    failed = emit(ops.NOT, expressions.test(frame, node.test))
    if failed is FALSE or not (checked or (failed is TRUE and frame.flow.unconditional)):
        return
    if node.msg is None or isinstance(node.msg, ast.Constant):
        _report(frame, failed, "assertion failed", node.msg)
    else:
        branch(
            frame,
            "'assert'",
            failed,
            lambda: _report(frame, TRUE, "assertion failed", node.msg),
            lambda: None,
        )


def _raise(frame: Frame, node: ast.Raise) -> NoReturn:
    if node.exc is None:
        raise CompileError("a bare 'raise' cannot be used in a kernel")
    call = node.exc if isinstance(node.exc, ast.Call) else None
    simple = call is not None and len(call.args) == 1 and not call.keywords
    error = expressions.evaluate(frame, call.func if call is not None and simple else node.exc)
    frame.at(node)
    if isinstance(error, BaseException):
        _report(frame, TRUE, f"{type(error).__name__}: {error}".removesuffix(": "), None)
    elif isinstance(error, type) and issubclass(error, BaseException):
        _report(frame, TRUE, error.__name__, call.args[0] if call is not None else None)
    else:
        raise CompileError(f"only an exception can be raised, not {describe(error)}")
    frame.flow.abandon()


def _define(frame: Frame, node: ast.FunctionDef) -> None:
    decorators = expressions.items(frame, node.decorator_list)
    function: Dynamic = expressions.closure(frame, node)
    for decorator in reversed(decorators):
        function = calls.call(frame, decorator, [function], {})
    frame.write(node.name, function)


def _delete(frame: Frame, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Subscript):
            holder, key = expressions.items(frame, [target.value, target.slice])
            frame.at(target)
            if not isinstance(holder, list | dict):
                raise CompileError(f"the elements of {describe(holder)} cannot be deleted")
            natives.require_own(frame, holder)
            natives.run(frame, holder.__delitem__, [key])
            continue
        cell = frame.find(target.id) if isinstance(target, ast.Name) else None
        if cell is None:
            raise CompileError("in a kernel, 'del' takes only the kernel's own variables and items")
        expressions.evaluate(frame, target)
        frame.flow.state[cell] = Unusable(f"{cell.name} has been deleted")


_RULES: dict[type[ast.stmt], Callable[[Frame, Dynamic], object]] = {
    ast.Expr: _expression,
    ast.Pass: lambda frame, node: None,
    ast.Nonlocal: lambda frame, node: None,
    ast.Global: lambda frame, node: frame.declared_global.update(node.names),
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.If: _if,
    ast.Match: lambda frame, node: patterns.match(frame, node),
    ast.While: lambda frame, node: loops.while_(frame, node),
    ast.For: lambda frame, node: loops.for_(frame, node),
    ast.Break: lambda frame, node: frame.flow.leave(frame.loops[-1][0]),
    ast.Continue: lambda frame, node: frame.flow.leave(frame.loops[-1][1]),
    ast.Return: _return,
    ast.Assert: _assert,
    ast.Raise: _raise,
    ast.FunctionDef: _define,
    ast.Delete: _delete,
}
