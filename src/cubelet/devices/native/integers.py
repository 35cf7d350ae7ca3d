"""Translates Python's integer expressions to LLVM IR, for a function that Python calls.

The function gives False at a test that fails, and None where 64 bits cannot give Python's answer.
A variable that nothing assigned is one of its parameters. Both sides of `and`, `or` and `if` are
evaluated, so a read of memory must come after the test that makes it safe.

| Call | Gives |
|---|---|
| `abs(n)`, `id(x)` | What it does in Python |
| `word(address)`, `half(address)` | The signed 64 or 32 bits there |
| `filled(function, x, size)` | The address of `size` bytes that a C function has filled from `x` |
"""

from __future__ import annotations

import ast
import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator

from cubelet import host

_CHECKED = {ast.Add: "sadd", ast.Sub: "ssub", ast.Mult: "smul"}
_BITWISE = {ast.BitAnd: "and", ast.BitOr: "or"}
_COMPARISONS = {
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "slt",
    ast.LtE: "sle",
    ast.Gt: "sgt",
    ast.GtE: "sge",
}


class Untranslatable(Exception):
    pass


def pointer(address: int) -> str:
    return f"inttoptr (i64 {address} to ptr)"


class Integers:
    """Every value is an i64. `lines` jump to the labels `no` and `unsure`."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self.allocations: list[str] = []
        self.parameters: dict[str, str] = {}
        self._variables: dict[str, str] = {}
        self._numbers = itertools.count()

    def emit(self, instruction: str) -> str:
        self.lines.append(f"{(name := f'%v{next(self._numbers)}')} = {instruction}")
        return name

    def allocate(self, size: int) -> str:
        name = f"%v{next(self._numbers)}"
        self.allocations.append(f"{name} = alloca [{size} x i8], align 16")
        return name

    def leave_if(self, condition: str, label: str) -> None:
        after = f"l{next(self._numbers)}"
        self.lines += [f"br i1 {condition}, label %{label}, label %{after}", f"{after}:"]

    @contextlib.contextmanager
    def only_if(self, condition: str) -> Iterator[None]:
        """The lines added inside must not be the first to read any variable."""
        after = f"l{next(self._numbers)}"
        self.leave_if(self.emit(f"xor i1 {condition}, true"), after)
        yield
        self.lines += [f"br label %{after}", f"{after}:"]

    def python(self, result: str, function: str, *arguments: str) -> str:
        """Call a function of Python's C API."""
        return self.emit(
            f"call {result} {pointer(host.c_function(function))}({', '.join(arguments)})"
        )

    def parameter(self, name: str) -> str:
        if name not in self.parameters:
            at = self.emit(f"getelementptr ptr, ptr %arguments, i64 {len(self.parameters)}")
            self.parameters[name] = self.emit(f"load ptr, ptr {at}")
        return self.parameters[name]

    def converted(self, name: str, type: str, function: str) -> str:
        value = self.python(type, function, f"ptr {self.parameter(name)}")
        raised = self.python("ptr", "PyErr_Occurred")
        self.leave_if(self.emit(f"icmp ne ptr {raised}, null"), "unsure")
        return value

    def assign(self, statements: Iterable[str]) -> None:
        for statement in statements:
            name, _, text = statement.partition(" = ")
            self._variables[name] = self.value(text)

    def require(self, *tests: str) -> None:
        for test in tests:
            self.leave_if(self.emit(f"icmp eq i64 {self.value(test)}, 0"), "no")

    def value(self, text: str) -> str:
        return self._value(ast.parse(text, mode="eval").body)

    def _value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)) if number < 1 << 63:
                return str(int(number))
            case ast.Name(name):
                if name not in self._variables:
                    self._variables[name] = self.converted(name, "i64", "PyLong_AsLongLong")
                return self._variables[name]
            case ast.UnaryOp(ast.USub(), operand):
                return self._binary(ast.Sub, "0", self._value(operand))
            case ast.UnaryOp(ast.Not(), operand):
                return self._compare("eq", self._value(operand), "0")
            case ast.BinOp(left, operator, right):
                return self._binary(type(operator), self._value(left), self._value(right))
            case ast.BoolOp(ast.And(), parts):
                return functools.reduce(lambda a, b: self._pick(a, b, a), map(self._value, parts))
            case ast.BoolOp(ast.Or(), parts):
                return functools.reduce(lambda a, b: self._pick(a, a, b), map(self._value, parts))
            case ast.IfExp(test, yes, no):
                return self._pick(*map(self._value, (test, yes, no)))
            case ast.Compare(first, operators, rest):
                values = [self._value(part) for part in (first, *rest)]
                kinds = (_COMPARISONS[type(operator)] for operator in operators)
                results = map(self._compare, kinds, values, values[1:])
                return functools.reduce(functools.partial(self._binary, ast.BitAnd), results)
            case ast.Call(ast.Name(function), arguments):
                return self._call(function, arguments)
        raise Untranslatable(ast.unparse(node))

    def _call(self, function: str, arguments: list[ast.expr]) -> str:
        match function, arguments:
            case "abs", [operand]:
                value = self._value(operand)
                negated = self._binary(ast.Sub, "0", value)
                return self._pick(self._compare("slt", value, "0"), negated, value)
            case "id", [ast.Name(name)]:
                return self.emit(f"ptrtoint ptr {self.parameter(name)} to i64")
            case "word" | "half", [address]:
                at = self.emit(f"inttoptr i64 {self._value(address)} to ptr")
                if function == "word":
                    return self.emit(f"load i64, ptr {at}")
                return self.emit(f"sext i32 {self.emit(f'load i32, ptr {at}')} to i64")
            case "filled", [ast.Constant(int(address)), ast.Name(name), ast.Constant(int(size))]:
                source, room = self.parameter(name), self.allocate(size)
                status = self.emit(f"call i32 {pointer(address)}(ptr {source}, ptr {room})")
                self.leave_if(self.emit(f"icmp ne i32 {status}, 0"), "unsure")
                return self.emit(f"ptrtoint ptr {room} to i64")
        raise Untranslatable(function)

    def _compare(self, kind: str, a: str, b: str) -> str:
        return self.emit(f"zext i1 {self.emit(f'icmp {kind} i64 {a}, {b}')} to i64")

    def _pick(self, condition: str, a: str, b: str) -> str:
        return self.emit(f"select i1 {self.emit(f'icmp ne i64 {condition}, 0')}, i64 {a}, i64 {b}")

    def _binary(self, operator: type[ast.operator], a: str, b: str) -> str:
        if operator in _BITWISE:
            return self.emit(f"{_BITWISE[operator]} i64 {a}, {b}")
        if operator in _CHECKED:
            function = f"@llvm.{_CHECKED[operator]}.with.overflow.i64"
            pair = self.emit(f"call {{i64, i1}} {function}(i64 {a}, i64 {b})")
            self.leave_if(self.emit(f"extractvalue {{i64, i1}} {pair}, 1"), "unsure")
            return self.emit(f"extractvalue {{i64, i1}} {pair}, 0")
        if operator not in (ast.FloorDiv, ast.Mod):
            raise Untranslatable(operator.__name__)
        self.leave_if(self.emit(f"icmp slt i64 {b}, 1"), "unsure")
        remainder = self.emit(f"srem i64 {a}, {b}")
        below = self.emit(f"ashr i64 {remainder}, 63")
        if operator is ast.Mod:
            return self.emit(f"add i64 {remainder}, {self.emit(f'and i64 {below}, {b}')}")
        return self.emit(f"add i64 {self.emit(f'sdiv i64 {a}, {b}')}, {below}")
