"""Evaluates Python expressions."""

from __future__ import annotations

import ast
import dataclasses
import inspect
from collections.abc import Callable, Iterator, Sequence

from cubelet.errors import CompileError
from cubelet.ir.nodes import TRUE, Const, Value
from cubelet.lang.evaluator import access, calls, natives, statements
from cubelet.lang.evaluator.flow import Cell
from cubelet.lang.evaluator.frames import Closure, Frame, bindings, new_cells
from cubelet.lang.source import Definition
from cubelet.lang.trace import Dynamic, is_intrinsic
from cubelet.lang.values.runtime import Unusable, resolved
from cubelet.lang.values.structs import is_static
from cubelet.lang.values.tensors import FromEnd
from cubelet.lang.values.text import Text

_Comprehension = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp


def evaluate(frame: Frame, node: ast.expr) -> Dynamic:
    value = _holder(frame, node)
    dependencies = frame.evaluation.dependencies
    if dependencies.is_foreign(value):
        dependencies.watch(value)
    return value


def _holder(frame: Frame, node: ast.expr) -> Dynamic:
    """A value of which only an attribute or an item is read, so the rest of it may change."""
    value = unchecked(frame, node)
    if isinstance(value, Unusable):
        frame.at(node)
        value.refuse()
    return value


def unchecked(frame: Frame, node: ast.expr) -> Dynamic:
    """A value that may be `Unusable`."""
    rule = _RULES.get(type(node))
    if rule is None:
        frame.at(node)
        raise CompileError(f"{statements.construct(node)} cannot be used in a kernel")
    return rule(frame, node)


def test(frame: Frame, node: ast.expr) -> Value:
    """An expression of which only the truth matters."""
    value = (
        _boolean(frame, node, truth_only=True)
        if isinstance(node, ast.BoolOp)
        else evaluate(frame, node)
    )
    frame.at(node)
    # One that takes arguments may be an optional function, such as an activation.
    if is_intrinsic(value) and not inspect.signature(value).parameters:
        raise CompileError("this names a function without calling it", "add the parentheses")
    return access.condition(frame, value)


def either(
    frame: Frame,
    construct: str,
    condition: Value,
    then: Callable[[], Dynamic],
    otherwise: Callable[[], Dynamic],
) -> Dynamic:
    """The value of one function or the other, each run only where it is chosen."""
    if isinstance(condition, Const):
        return then() if condition is TRUE else otherwise()
    flow, cell = frame.flow, Cell("this value")

    def keep(run: Callable[[], Dynamic]) -> None:
        value = run()
        flow.state[cell] = value

    flow.choose(construct, condition, lambda: keep(then), lambda: keep(otherwise))
    return flow.state.pop(cell)


def _name(frame: Frame, node: ast.Name) -> Dynamic:
    try:
        return resolved(frame.read(node.id))
    except CompileError:
        frame.at(node)
        raise


def _attribute(frame: Frame, node: ast.Attribute) -> Dynamic:
    holder = _holder(frame, node.value)
    frame.at(node)
    return access.attribute(frame, holder, node.attr)


def subscript_key(frame: Frame, node: ast.expr) -> Dynamic:
    match node:
        case ast.UnaryOp(ast.USub(), ast.Constant(int(number))) if number > 0:
            return FromEnd(-number)
        case ast.Tuple(parts) if not any(isinstance(part, ast.Starred) for part in parts):
            return tuple(subscript_key(frame, part) for part in parts)
    return evaluate(frame, node)


def _subscript(frame: Frame, node: ast.Subscript) -> Dynamic:
    holder, key = _holder(frame, node.value), subscript_key(frame, node.slice)
    frame.at(node)
    return access.get_item(frame, holder, key)


def _slice(frame: Frame, node: ast.Slice) -> Dynamic:
    return slice(*(part and evaluate(frame, part) for part in (node.lower, node.upper, node.step)))


def _binary(frame: Frame, node: ast.BinOp) -> Dynamic:
    left, right = evaluate(frame, node.left), evaluate(frame, node.right)
    frame.at(node)
    return access.operate(frame, access.OPERATOR_NAMES[type(node.op)], left, right)


def _unary(frame: Frame, node: ast.UnaryOp) -> Dynamic:
    if isinstance(node.op, ast.Not):
        return access.negation(frame, access.from_condition(test(frame, node.operand)))
    operand = evaluate(frame, node.operand)
    frame.at(node)
    return access.operate(frame, access.OPERATOR_NAMES[type(node.op)], operand)


def short_circuit(frame: Frame, steps: Iterator[Dynamic], *, stop_on: bool) -> Dynamic:
    """`and` or `or` of truth values, each evaluated only by the units that get that far."""
    end = object()
    while (value := next(steps, end)) is not end:
        holds = access.condition(frame, value)
        if not isinstance(holds, Const):
            sides = [lambda: stop_on, lambda: short_circuit(frame, steps, stop_on=stop_on)]
            return either(frame, "condition", holds, *sides[:: 1 if stop_on else -1])
        if (holds is TRUE) == stop_on:
            return stop_on
    return not stop_on


def _boolean(
    frame: Frame, node: ast.BoolOp, truth_only: bool = False, position: int = 0
) -> Dynamic:
    is_or = isinstance(node.op, ast.Or)
    if truth_only:
        steps = (access.from_condition(test(frame, value)) for value in node.values)
        return short_circuit(frame, steps, stop_on=is_or)
    value = evaluate(frame, node.values[position])
    if position == len(node.values) - 1:
        return value
    frame.at(node.values[position])
    sides = [lambda: value, lambda: _boolean(frame, node, False, position + 1)]
    return either(frame, "condition", access.condition(frame, value), *sides[:: 1 if is_or else -1])


def _compare_pair(frame: Frame, op: ast.cmpop, left: Dynamic, right: Dynamic) -> Dynamic:
    if isinstance(op, ast.Is | ast.IsNot):
        return access.identical(frame, left, right) == isinstance(op, ast.Is)
    if isinstance(op, ast.In | ast.NotIn):
        found = access.contains(frame, left, right)
        return found if isinstance(op, ast.In) else access.negation(frame, found)
    return access.operate(frame, access.OPERATOR_NAMES[type(op)], left, right)


def _compare(frame: Frame, node: ast.Compare) -> Dynamic:
    def rest(left: Dynamic, position: int) -> Dynamic:
        right = evaluate(frame, node.comparators[position])
        frame.at(node)
        result = _compare_pair(frame, node.ops[position], left, right)
        if position == len(node.ops) - 1:
            return result
        holds = access.condition(frame, result)
        return either(frame, "comparison", holds, lambda: rest(right, position + 1), lambda: False)

    return rest(evaluate(frame, node.left), 0)


def _conditional(frame: Frame, node: ast.IfExp) -> Dynamic:
    sides = (lambda: evaluate(frame, node.body)), (lambda: evaluate(frame, node.orelse))
    return either(frame, "conditional expression", test(frame, node.test), *sides)


def items(frame: Frame, nodes: Sequence[ast.expr]) -> list[Dynamic]:
    """Expressions in order, with starred ones spread out."""
    values: list[Dynamic] = []
    for node in nodes:
        if isinstance(node, ast.Starred):
            iterable = evaluate(frame, node.value)
            frame.at(node)
            values += natives.unrolled(frame, iterable)
        else:
            values.append(evaluate(frame, node))
    return values


def _call(frame: Frame, node: ast.Call) -> Dynamic:
    callee = evaluate(frame, node.func)
    arguments = items(frame, node.args)
    keywords: dict[str, Dynamic] = {}
    for keyword in node.keywords:
        value = evaluate(frame, keyword.value)
        frame.at(keyword.value)
        more = {keyword.arg: value} if keyword.arg else natives.attempt(lambda v: {**v}, value)
        if repeated := keywords.keys() & more.keys():
            raise CompileError(f"the argument '{repeated.pop()}' is given twice")
        keywords.update(more)
    frame.at(node)
    return calls.call(frame, callee, arguments, keywords)


def _made(frame: Frame, node: ast.expr, cls: type, content: Dynamic) -> Dynamic:
    frame.at(node)
    return natives.adopt(frame, natives.attempt(cls, content))


def _dict(frame: Frame, node: ast.Dict) -> Dynamic:
    pairs: list[tuple[Dynamic, Dynamic]] = []
    for key, value in zip(node.keys, node.values, strict=True):
        if key is None:
            pairs += natives.attempt(lambda v: {**v}, evaluate(frame, value)).items()
        else:
            pairs.append((evaluate(frame, key), evaluate(frame, value)))
    return _made(frame, node, dict, pairs)


def _generate(frame: Frame, node: _Comprehension) -> Iterator[Dynamic]:
    targets = bindings(*(generator.target for generator in node.generators))
    inner = dataclasses.replace(frame, cells=new_cells(targets.names), parent=frame)

    def walk(level: int, iterable: Dynamic) -> Iterator[Dynamic]:
        generator = node.generators[level]
        inner.at(generator.iter)
        for item in natives.iterations(inner, iterable):
            statements.assign(inner, generator.target, item)
            if not all(_keeps(inner, condition) for condition in generator.ifs):
                continue
            if level + 1 < len(node.generators):
                yield from walk(level + 1, evaluate(inner, node.generators[level + 1].iter))
            elif isinstance(node, ast.DictComp):
                yield evaluate(inner, node.key), evaluate(inner, node.value)
            else:
                yield evaluate(inner, node.elt)
        if not level and not bindings(*ast.iter_child_nodes(node)).makes_closures:
            for cell in inner.cells.values():
                inner.flow.state.pop(cell, None)

    return walk(0, evaluate(frame, node.generators[0].iter))


def _keeps(frame: Frame, node: ast.expr) -> bool:
    holds = test(frame, node)
    if not isinstance(holds, Const):
        raise CompileError(
            "a comprehension is unrolled, so its condition must be known at compile time",
            "use a conditional expression, as in 'x if keep else 0'",
        )
    return holds is TRUE


def closure(frame: Frame, node: Definition) -> Closure:
    defaults = tuple(items(frame, node.args.defaults))
    pairs = zip(node.args.kwonlyargs, node.args.kw_defaults, strict=True)
    return Closure(node, frame, defaults, {a.arg: evaluate(frame, v) for a, v in pairs if v})


def _walrus(frame: Frame, node: ast.NamedExpr) -> Dynamic:
    value = evaluate(frame, node.value)
    statements.assign(frame, node.target, value)
    return value


_CONVERSIONS: dict[int, Callable[[object], object]] = {
    ord("s"): str,
    ord("r"): repr,
    ord("a"): ascii,
}


def _formatted(frame: Frame, node: ast.FormattedValue) -> Dynamic:
    value = evaluate(frame, node.value)
    spec = evaluate(frame, node.format_spec) if node.format_spec else ""
    frame.at(node)
    if node.conversion in _CONVERSIONS:
        value = calls.call(frame, _CONVERSIONS[node.conversion], [value], {})
    return calls.call(frame, format, [value, spec], {})


def _joined(frame: Frame, node: ast.JoinedStr) -> Dynamic:
    pieces = items(frame, node.values)
    return "".join(pieces) if is_static(pieces) else Text("".join, pieces)


_RULES: dict[type[ast.expr], Callable[[Frame, Dynamic], Dynamic]] = {
    ast.Constant: lambda frame, node: node.value,
    ast.Name: _name,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Call: _call,
    ast.Lambda: closure,
    ast.NamedExpr: _walrus,
    ast.Tuple: lambda frame, node: tuple(items(frame, node.elts)),
    ast.List: lambda frame, node: _made(frame, node, list, items(frame, node.elts)),
    ast.Set: lambda frame, node: _made(frame, node, set, items(frame, node.elts)),
    ast.Dict: _dict,
    ast.ListComp: lambda frame, node: _made(frame, node, list, list(_generate(frame, node))),
    ast.SetComp: lambda frame, node: _made(frame, node, set, list(_generate(frame, node))),
    ast.DictComp: lambda frame, node: _made(frame, node, dict, list(_generate(frame, node))),
    ast.GeneratorExp: lambda frame, node: natives.Once(frame, _generate(frame, node)),
    ast.JoinedStr: _joined,
    ast.FormattedValue: _formatted,
}
