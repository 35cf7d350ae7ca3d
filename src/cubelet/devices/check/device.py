"""Launches on the interpreter. They use host memory in place and return when done."""

from __future__ import annotations

from dataclasses import dataclass

from cubelet.devices.check.interpreter import Interpreter
from cubelet.devices.check.units import Schedule
from cubelet.devices.device import Device
from cubelet.devices.work import Faults, Uses
from cubelet.errors import DeviceError
from cubelet.ir.nodes import Function
from cubelet.ir.printer import to_text
from cubelet.ir.products import MatrixHardware
from cubelet.ir.types import BF16, E4M3, E5M2, F16, F32, I8, U8
from cubelet.passes.capabilities import Capabilities
from cubelet.passes.escape import escape_after_faults
from cubelet.passes.pipeline import checked
from cubelet.targets.target import ArgumentLayout, Artifact

_PLANE_DIMS = tuple(1 << k for k in range(8))


@dataclass(frozen=True)
class _Target:
    """The interpreter's code is the IR itself."""

    capabilities: Capabilities

    @property
    def key(self) -> str:
        return f"check {self.capabilities.plane_dim}"

    def with_debug_names(self) -> _Target:
        return self

    def compile(self, function: Function) -> Artifact:
        return Artifact(self.code(function).encode(), {})

    def code(self, function: Function) -> str:
        return to_text(escape_after_faults(function), lines=True)


class _Program:
    def __init__(self, function: Function) -> None:
        self._function = checked(escape_after_faults(function))
        self._schedule = Schedule(self._function)
        self._packer = ArgumentLayout(function.params).packer

    def launch(
        self, arguments: bytes, extents: tuple[int, ...], count: int, faults: Faults, uses: Uses
    ) -> None:
        values = dict(zip(self._function.params, self._packer.unpack_from(arguments), strict=True))
        Interpreter(self._function, values, faults).run(self._schedule.batches(extents, count))


def _matrices(plane_dim: int) -> MatrixHardware:
    """The strictest hardware, so that a kernel which is right here is right on any."""
    operands = frozenset({F16, BF16, F32, I8, U8, E4M3, E5M2} if plane_dim == 32 else ())
    return MatrixHardware(
        plane_products=operands,
        group_products=operands,
        swizzles=True,
        tile_copies=True,
        signals=True,
        sees_deadlocks=True,
    )


class CheckDevice(Device):
    # A kernel that might wait runs its cubes one at a time, so those that started have finished.
    forward_progress = True
    _dlpack_type = 1

    def __init__(self, plane_dim: int) -> None:
        capabilities = Capabilities(
            plane_dim=plane_dim,
            max_cube_dim=1024,
            shared_bytes=256 << 10,
            vector_bytes=16,
            needs_alignment=False,
            matrices=_matrices(plane_dim),
            max_nesting=1 << 16,
            missing_types=frozenset(),
            native=frozenset(),
            approximate=frozenset(),
            narrow_memory=frozenset(),
            float_atomic_add=frozenset(),
            diagnoses=True,
        )
        description = f"an interpreter that finds bugs, with planes of {plane_dim}"
        super().__init__("check", description, _Target(capabilities), None)
        self.processors = 3

    def _sync(self) -> None:
        """Every launch has finished by the time it returns."""

    def _program(self, function: Function) -> _Program:
        return _Program(function)


def count_devices() -> int:
    return 1


def open_device(number: int, *, plane_dim: int = 32) -> Device:
    if number:
        raise DeviceError(f"there is no device check:{number}", "its name is 'check'")
    if type(plane_dim) is not int or plane_dim not in _PLANE_DIMS:
        raise DeviceError(
            f"a plane cannot have {plane_dim!r} units", "plane_dim is a power of two from 1 to 128"
        )
    return CheckDevice(plane_dim)
