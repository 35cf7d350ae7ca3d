"""Writes the end of a generated launcher: one record, and one call of the driver.

Whatever needs more, such as a wait for another stream, is left to `Program.launch`.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence

from cubelet.devices.cuda import driver
from cubelet.devices.cuda.program import CONFIG, Program
from cubelet.devices.cuda.traffic import Traffic, tell_torch
from cubelet.devices.device import chosen_queues
from cubelet.devices.scripts import Field, Script, ScriptedLaunch, Submission, tuple_text
from cubelet.devices.tensor import DeviceTensor
from cubelet.devices.work import Uses


def write_launch(script: Script, program: Program, launch: ScriptedLaunch) -> None:
    name, record, faults = script.name, program.record, launch.faults
    record.kernels[faults.number] = faults
    # A forked child cannot read the record. The general path explains either.
    faulted = memoryview(record.words).cast("B").cast("I")
    script.require(f"not {name(driver.forked)}", f"not {name(faulted)}[0]")
    untold = _choose_queue(script, program.traffic, launch)

    def in_order(values: Sequence[float], extents: tuple[int, ...], count: int, uses: Uses) -> bool:
        try:
            packed = launch.packer.pack(*values)
        except (OverflowError, struct.error):
            return False
        program.launch(packed, extents, count, faults, uses)
        return True

    given = f"{tuple_text(launch.values)}, extents, count, {launch.uses}"
    otherwise = script.deferred or f"{name(in_order)}({given})"
    script.actions += [f"if queue is None: return {otherwise}", "stream = queue.handle"]
    script.actions += ["told = queue.told"] * bool(untold)
    for tensor in untold:
        script.call_unless_in("told", launch.storages[tensor], name(tell_torch), tensor, "queue")

    header = program.header(faults)
    if program.maps:
        script.pack(launch.packer, launch.values)
        call = f"{name(program.launch_mapped)}({name(header)} + packed, count, stream)"
        script.actions.append(f"if {call}: return {otherwise}")
        return
    format = f"{CONFIG.format}{len(header)}s{launch.packer.format[1:]}"
    padding = CONFIG.size + program.argument_bytes - struct.calcsize(format)
    fields: list[Field] = [_cubes(script, program), program.shape, "stream", header, *launch.values]
    submission = Submission(program.entry, program.function, CONFIG.size, otherwise)
    script.submit(struct.Struct(f"{format}{padding}x"), fields, submission)


def _choose_queue(script: Script, traffic: Traffic, launch: ScriptedLaunch) -> list[str]:
    """Set `queue` to the stream that the launch can simply go on, or to None.

    Gives the tensors whose allocator may still have to be told of it.
    """
    name, queues, tensors = script.name, traffic.queues, {**launch.reads, **launch.writes}
    if any(issubclass(cls, DeviceTensor) for cls in tensors.values()) or not queues.of_torch():
        script.assign([f"queue = {name(traffic.clear_way)}({launch.uses})"])
        return []
    handle = f"{name(queues.torch_handle)}({queues.context.number})"
    current = f"{name(queues.by_torch_handle.get)}({handle})"
    script.assign([f"queue = None if {name(chosen_queues.get)}() else {current}"])
    return list(tensors)


def _cubes(script: Script, program: Program) -> str:
    if (tiling := program.tiling) is None:
        return "count"
    if units := tiling.units_per_cube:
        return f"(count - 1) // {units} + 1"
    script.assign([f"cubes = {script.name(tiling.cubes)}(extents)"])
    return "cubes"
