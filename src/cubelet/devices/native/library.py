"""Loads an object file into the running process."""

from __future__ import annotations

import ctypes
import functools
import itertools

import llvmlite.binding as llvm

from cubelet import host
from cubelet.host import ctrl_c
from cubelet.targets import cache
from cubelet.targets.llvm.machine import host_machine
from cubelet.targets.target import Artifact

_numbers = itertools.count()


@functools.cache
def _linker() -> llvm.LLJIT:
    machine = host_machine()
    return llvm.create_lljit_compiler(machine.llvm_machine, use_jit_link=machine.compact)


@functools.cache
def _heap() -> dict[str, int]:
    """A process may hold several C libraries, and Python frees what a kernel allocates."""
    return {name: host.c_function(name) for name in ("malloc", "calloc", "free")}


class Library:
    """The code stays loaded as long as this object lives."""

    @ctrl_c.held_back()
    def __init__(self, image: bytes, *symbols: str) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(image).add_current_process()
        for name, address in _heap().items():
            builder.import_symbol(name, address)
        for symbol in symbols:
            builder.export_symbol(symbol)
        self._tracker = builder.link(_linker(), f"cubelet{next(_numbers)}")

    def address(self, symbol: str) -> int:
        return int(self._tracker[symbol])


def keep_forever(value: object) -> None:
    """Threads and signal handlers still run while the interpreter clears its modules at exit."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(value))


@ctrl_c.held_back()
def permanent(text: str, *symbols: str) -> Library:
    """The code of some LLVM IR, which is never unloaded."""
    machine = host_machine()
    artifact = cache.fetch(
        cache.key(text, machine.key), lambda: Artifact(machine.assemble(text), {})
    )
    keep_forever(library := Library(artifact.code, *symbols))
    return library
