"""A launcher whose arithmetic and packing are a built-in function, compiled for it alone.

Python still checks the objects. The function runs after all of that, and borrows its arguments.
"""

from __future__ import annotations

import ctypes
import itertools
import re
import struct
from collections.abc import Callable, Sequence

from cubelet import host
from cubelet.devices.native.integers import Integers, pointer
from cubelet.devices.native.library import Library
from cubelet.devices.scripts import Field, Script, Submission
from cubelet.host import ctrl_c
from cubelet.targets.llvm.machine import host_machine

# A PyMethodDef: the name, the code, the calling convention, and no docstring.
_METHOD = struct.Struct("PPiP")
_FAST_CALL = 0x80
_NAME = ctypes.create_string_buffer(b"launch")


class NativeScript(Script):
    """`slower` is the same launcher in Python, which takes whatever this one is unsure of."""

    native = True
    numbers: Integers

    def __init__(self, slower: Callable[..., bool]) -> None:
        super().__init__()
        self.numbers = Integers()
        self.deferred = f"{self.name(slower)}({self.PARAMETERS})"

    def call_unless_in(self, table: str, key: str, function: str, *arguments: str) -> None:
        numbers = self.numbers
        names = table, function, *arguments
        holder, callee, *given = (f"ptr {numbers.parameter(name)}" for name in names)

        def unsure_if_null(made: str) -> str:
            numbers.leave_if(numbers.emit(f"icmp eq ptr {made}, null"), "unsure")
            return f"ptr {made}"

        number = unsure_if_null(
            numbers.python("ptr", "PyLong_FromLongLong", f"i64 {numbers.value(key)}")
        )
        found = numbers.python("i32", "PyDict_Contains", holder, number)
        numbers.lines.append(_procedure("Py_DecRef", number))
        with numbers.only_if(numbers.emit(f"icmp eq i32 {found}, 0")):
            call = "ptr (ptr, ...)", "PyObject_CallFunctionObjArgs", callee, *given, "ptr null"
            numbers.lines.append(_procedure("Py_DecRef", unsure_if_null(numbers.python(*call))))

    def pack(self, layout: struct.Struct, fields: Sequence[Field]) -> None:
        record = self._record(layout, fields)
        arguments = f"ptr {record}", f"i64 {layout.size}"
        self._finish("packed", self.numbers.python("ptr", "PyBytes_FromStringAndSize", *arguments))

    def submit(self, layout: struct.Struct, fields: Sequence[Field], to: Submission) -> None:
        numbers, record = self.numbers, self._record(layout, fields)
        inner = numbers.allocate(8)
        rest = numbers.emit(f"getelementptr i8, ptr {record}, i64 {to.arguments_at}")
        numbers.lines.append(f"store ptr {rest}, ptr {inner}")
        thread = numbers.python("ptr", "PyEval_SaveThread")
        arguments = f"ptr {record}, ptr {pointer(to.kernel)}, ptr {inner}, ptr null"
        status = numbers.emit(f"call i32 {pointer(to.function)}({arguments})")
        numbers.lines.append(_procedure("PyEval_RestoreThread", f"ptr {thread}"))
        numbers.leave_if(numbers.emit(f"icmp ne i32 {status}, 0"), "unsure")
        self._finish("done", numbers.python("ptr", "PyBool_FromLong", "i64 1"))

    def _record(self, layout: struct.Struct, fields: Sequence[Field]) -> str:
        """Memory that holds what `layout.pack` would give."""
        numbers, record, stores = self.numbers, self.numbers.allocate(layout.size + 8), []
        fixed, parts = (
            bytearray(layout.size + -layout.size % 8),
            re.findall(r"\d*\w", layout.format),
        )
        starts = itertools.accumulate(map(struct.calcsize, parts), initial=0)
        filled = [(at, part) for at, part in zip(starts, parts, strict=False) if part[-1] != "x"]
        for (at, code), field in zip(filled, fields, strict=True):
            if isinstance(field, bytes):
                fixed[at : at + len(field)] = field
            else:
                stores.append((at, self._field(code, field)))
        words = [(8 * k, f"i64 {word}") for k, word in enumerate(memoryview(fixed).cast("q"))]
        for at, value in words + stores:
            place = numbers.emit(f"getelementptr i8, ptr {record}, i64 {at}")
            numbers.lines.append(f"store {value}, ptr {place}")
        return record

    def _field(self, code: str, text: str) -> str:
        numbers = self.numbers
        if code in "fd":
            real = f"double {numbers.converted(text, 'double', 'PyFloat_AsDouble')}"
            return real if code == "d" else f"float {numbers.emit(f'fptrunc {real} to float')}"
        whole = f"i64 {numbers.value(text)}"
        return whole if code in "qQ" else f"i32 {numbers.emit(f'trunc {whole} to i32')}"

    def _finish(self, variable: str, result: str) -> None:
        """End the function by returning an object, and call it."""
        numbers = self.numbers
        numbers.lines += [f"ret ptr {result}", "unsure:", _procedure("PyErr_Clear")]
        numbers.lines += [*_returning(None), "no:", *_returning(False)]
        head = "define ptr @run(ptr %self, ptr %arguments, i64 %count) {"
        function = _built_in("\n".join([head, *numbers.allocations, *numbers.lines, "}"]))
        self.actions += [
            f"{variable} = {self.name(function)}({', '.join(numbers.parameters)})",
            f"if {variable} is None: return {self.deferred}",
            f"if {variable} is False: return False",
        ]


def _procedure(function: str, arguments: str = "") -> str:
    return f"call void {pointer(host.c_function(function))}({arguments})"


def _returning(constant: bool | None) -> list[str]:
    value = f"ptr {pointer(id(constant))}"
    return [_procedure("Py_IncRef", value), f"ret {value}"]


def _built_in(text: str) -> object:
    with host.back_end_lock, ctrl_c.held_back():
        library = Library(host_machine().assemble(text), "run")
    # The function keeps this as its `self`, and reads it while being freed. So it has to be bytes,
    # which the garbage collector cannot clear first.
    method = _METHOD.pack(ctypes.addressof(_NAME), library.address("run"), _FAST_CALL, 0)
    new = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_char_p, ctypes.py_object, ctypes.c_void_p)
    return new(host.c_function("PyCFunction_NewEx"))(method, (method, library), None)
