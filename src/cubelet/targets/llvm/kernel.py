"""The LLVM function for a kernel: `ptr kernel(ptr arguments, i64 begin, i64 end)`.

It runs the cubes, or in an `over` launch the units, from `begin` up to `end`, which is more.
It returns null, or a fault record that the caller frees, or `NO_MEMORY`, or `STOPPED`.
`ptr first(ptr arguments, i32 count)` runs it from 0, and is much quicker to call through ctypes.
"""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Sequence

from cubelet.ir import ops
from cubelet.ir.attributes import Position
from cubelet.ir.nodes import Function, Param
from cubelet.passes.strides import Strides
from cubelet.targets.llvm.cubes import emit_cube
from cubelet.targets.llvm.lanes import POINTER, Lanes
from cubelet.targets.llvm.machine import Machine
from cubelet.targets.llvm.memory import RECORD_BYTES
from cubelet.targets.llvm.stopping import may_run_long
from cubelet.targets.llvm.text import Lines, Operand, number, zero
from cubelet.targets.target import ArgumentLayout

NO_MEMORY, STOPPED = 1, 2
# A frame larger than this comes from the heap, since a thread's stack may be small.
_STACK_BYTES = 96 << 10
_ALIGNMENT = 64
_FIRST = """
define ptr @first(ptr %arguments, i32 %count) nounwind {
  %end = zext i32 %count to i64
  %record = tail call ptr @kernel(ptr %arguments, i64 0, i64 %end)
  ret ptr %record
}
"""
_STRIDES: dict[Hashable, int] = {Position.UNIT: 1, Position.LANE: 1}


def can_stop(function: Function, span: Sequence[Param]) -> bool:
    """Whether the kernel takes the address of a flag after its arguments."""
    loops = [op for op in function.body.walk() if op.kind is ops.LOOP]
    if span:
        return any(map(may_run_long, loops))
    return bool(loops) or function.grid.index.bits == 64


def write_kernel(function: Function, machine: Machine, span: Sequence[Param] = ()) -> str:
    """If the function takes `begin` and `end` as the parameters `span`, it loops by itself."""
    count = function.grid.plane_dim
    lanes = Lanes(function, Strides(function, count, _STRIDES, list(_STRIDES)), machine)
    writer = lanes.writer
    frame = writer.reserve()
    writer.start("start")
    arguments, begin, end = (
        Operand("ptr", 0, "%arguments"),
        *(Operand("i64", 0, n) for n in ("%begin", "%end")),
    )
    ends = [writer.convert("trunc", operand, lanes.cube) for operand in (begin, end)]
    for param, offset in ArgumentLayout(function.params).offsets.items():
        if param in span:
            lanes.bind(param, ends[span.index(param)])
        else:
            lanes.bind(
                param,
                writer.load(lanes.form(param), writer.offset("i8", arguments, number(offset))),
            )
    if stops := can_stop(function, span):
        end_of_arguments = ArgumentLayout([p for p in function.params if p not in span]).size
        lanes.stopping.flag = writer.load(
            POINTER, writer.offset("i8", arguments, number(end_of_arguments))
        )
    with contextlib.nullcontext(lanes.cube) if span else writer.counting(*ends) as lanes.cube:
        if stops:
            lanes.stopping.look()
        emit_cube(lanes)
    _finish(lanes, frame, stops)
    width = 32 * machine.lanes
    # Windows always probes a large frame, and there LLVM would take this for a function's name.
    probe = "" if machine.windows else '"probe-stack"="inline-asm" '
    kernel = writer.module(
        f"define ptr @kernel({arguments}, {begin}, {end}) nounwind {probe}"
        f'"prefer-vector-width"="{width}" "min-legal-vector-width"="{width}"'
    )
    return kernel + _FIRST


def _finish(lanes: Lanes, frame: Lines, stops: bool) -> None:
    writer, word = lanes.writer, number(0, "i64")
    with writer.at(frame):
        heap, record = _lay_out(lanes), lanes.fault_record
        if record is not None:
            writer.store(word, record)
        failed = writer.compare("icmp eq", heap, zero(heap)) if heap else number(0, "i1")
        writer.branch(failed, "no_memory", "start")
    if heap is not None:
        writer.call("free", None, [heap])
    if record is not None:
        faulted, fine = writer.label("faulted"), writer.label("fine")
        writer.branch(
            writer.compare("icmp ne", writer.load(word, record), word), faulted, fine, rarely=True
        )
        writer.start(faulted)
        copy = writer.call("malloc", POINTER, [number(RECORD_BYTES, "i64")])
        writer.branch(writer.compare("icmp eq", copy, zero(copy)), "no_memory", "report")
        writer.start("report")
        writer.call(
            "llvm.memcpy.p0.p0.i64",
            None,
            [copy, record, number(RECORD_BYTES, "i64"), number(0, "i1")],
        )
        writer.do(f"ret {copy}")
        writer.start(fine)
    writer.do("ret ptr null")
    writer.start("no_memory")
    writer.do(f"ret ptr inttoptr (i64 {NO_MEMORY} to ptr)")
    if stops:
        writer.start(lanes.stopping.label)
        if heap is not None:
            writer.call("free", None, [heap])
        writer.do(f"ret ptr inttoptr (i64 {STOPPED} to ptr)")


def _lay_out(lanes: Lanes) -> Operand | None:
    """Give every allocation its place, and return the heap block if one is needed."""
    writer, stack, spilled = lanes.writer, 0, []
    for allocation in sorted(lanes.allocations, key=lambda allocation: allocation.nbytes):
        stack += allocation.nbytes
        if stack > _STACK_BYTES and allocation.pointer is not lanes.fault_record:
            spilled.append(allocation)
            continue
        align = min(_ALIGNMENT, 1 << (allocation.nbytes - 1).bit_length())
        writer.do(f"{allocation.pointer.name} = alloca [{allocation.nbytes} x i8], align {align}")
        if allocation.zeroed:
            size = number(allocation.nbytes, "i64")
            writer.call(
                "llvm.memset.p0.i64",
                None,
                [allocation.pointer, number(0, "i8"), size, number(0, "i1")],
            )
    if not spilled:
        return None
    sizes = [-(-allocation.nbytes // _ALIGNMENT) * _ALIGNMENT for allocation in spilled]
    heap = writer.call(
        "calloc", POINTER, [number(sum(sizes) + _ALIGNMENT, "i64"), number(1, "i64")]
    )
    address = writer.convert("ptrtoint", heap, number(0, "i64"))
    padding = writer.binary(
        "and", writer.binary("sub", zero(address), address), address.like(_ALIGNMENT - 1)
    )
    base, offset = writer.offset("i8", heap, padding), 0
    for allocation, nbytes in zip(spilled, sizes, strict=True):
        writer.do(f"{allocation.pointer.name} = getelementptr i8, {base}, i64 {offset}")
        offset += nbytes
    return heap
