"""The Vulkan driver layer, driven by one hand-assembled kernel under the validation layer."""

import ctypes
import functools
import gc
import itertools
import os
import shutil
import struct
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import vulkan_setup
from cubelet.devices.sizes import size_class
from cubelet.devices.vulkan import api, clock, loader, queue, teardown, transfer
from cubelet.devices.vulkan.adapter import adapters
from cubelet.devices.vulkan.context import Context
from cubelet.errors import DeviceError, LaunchError

GROUP = 64
MIB = 1 << 20

# dst[i] = src[i] * scale + shift, in u32: steps that give another result in another order.
AFFINE = f"""
    OpCapability Shader
    OpCapability VulkanMemoryModel
    OpCapability PhysicalStorageBufferAddresses
    OpMemoryModel PhysicalStorageBuffer64 Vulkan
    OpEntryPoint GLCompute %main "main" %id %push
    OpExecutionMode %main LocalSize {GROUP} 1 1
    OpDecorate %id BuiltIn GlobalInvocationId
    OpDecorate %words ArrayStride 4
    OpDecorate %array Block
    OpMemberDecorate %array 0 Offset 0
    OpDecorate %arguments Block
    OpMemberDecorate %arguments 0 Offset 0
    OpMemberDecorate %arguments 1 Offset 8
    OpMemberDecorate %arguments 2 Offset 16
    OpMemberDecorate %arguments 3 Offset 20
    %void = OpTypeVoid
    %signature = OpTypeFunction %void
    %u32 = OpTypeInt 32 0
    %u32x3 = OpTypeVector %u32 3
    %zero = OpConstant %u32 0
    %words = OpTypeRuntimeArray %u32
    %array = OpTypeStruct %words
    %to_array = OpTypePointer PhysicalStorageBuffer %array
    %to_word = OpTypePointer PhysicalStorageBuffer %u32
    %arguments = OpTypeStruct %to_array %to_array %u32 %u32
    %to_arguments = OpTypePointer PushConstant %arguments
    %to_id = OpTypePointer Input %u32x3
    %push = OpVariable %to_arguments PushConstant
    %id = OpVariable %to_id Input
    %main = OpFunction %void None %signature
    %entry = OpLabel
    %xyz = OpLoad %u32x3 %id
    %i = OpCompositeExtract %u32 %xyz 0
    %given = OpLoad %arguments %push
    %dst = OpCompositeExtract %to_array %given 0
    %src = OpCompositeExtract %to_array %given 1
    %scale = OpCompositeExtract %u32 %given 2
    %shift = OpCompositeExtract %u32 %given 3
    %from = OpAccessChain %to_word %src %zero %i
    %x = OpLoad %u32 %from Aligned 4
    %scaled = OpIMul %u32 %x %scale
    %y = OpIAdd %u32 %scaled %shift
    %to = OpAccessChain %to_word %dst %zero %i
    OpStore %to %y Aligned 4
    OpReturn
    OpFunctionEnd
"""


class Token:
    """Something to keep alive."""


@functools.cache
def assemble(text):
    if shutil.which("spirv-as") is None:
        vulkan_setup.missing("spirv-as is not installed")
    command = ["spirv-as", "--target-env", "vulkan1.3", "-o", "-", "-"]
    return subprocess.run(command, input=text.encode(), capture_output=True, check=True).stdout


@pytest.fixture(scope="module")
def adapter():
    try:
        return adapters()[0]
    except DeviceError as error:
        vulkan_setup.missing(error.message)


@pytest.fixture
def context(adapter):
    context = Context(adapter)
    yield context
    context.close()
    # Closing reports objects that leaked or were destroyed in use.
    loader.instance().raise_validation_errors()


@pytest.fixture
def affine(context):
    pipeline = context.pipeline(assemble(AFFINE))

    def launch(dst, src, scale, shift, keep=None):
        push = struct.pack("QQII", dst.address, src.address, scale, shift)
        context.dispatch(pipeline, push, dst.nbytes // 4 // GROUP, keep)

    return launch


@pytest.fixture
def validating(adapter):
    if not loader.instance().validating:
        vulkan_setup.missing("validation is off")


@pytest.fixture
def script(adapter, tmp_path):
    """Runs Python in a new process, after a prelude that opens the device unless `bare`."""

    def run(body, bare=False, **environment):
        (tmp_path / "affine.spv").write_bytes(assemble(AFFINE))
        imports = """
            import os, struct, sys, threading
            from cubelet.devices.vulkan.adapter import adapters
            from cubelet.devices.vulkan.context import Context
            from cubelet.errors import DeviceError
        """
        prelude = f"""
            context = Context(adapters()[0])
            with open({str(tmp_path / "affine.spv")!r}, "rb") as file:
                pipeline = context.pipeline(file.read())
            x = context.allocate(1 << 20)
            push = struct.pack("QQII", x.address, x.address, 1, 1)
        """
        source = "".join(map(textwrap.dedent, (imports, "" if bare else prelude, body)))
        command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", source]
        done = subprocess.run(
            command, env=os.environ | environment, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        assert "Traceback" not in done.stderr
        return done.stdout

    return run


def put(context, array):
    buffer = context.allocate(array.nbytes)
    context.upload(buffer, 0, array.ctypes.data, array.nbytes)
    return buffer


def get(context, buffer, dtype=np.uint32, offset=0, nbytes=None):
    array = np.empty(buffer.nbytes if nbytes is None else nbytes, np.uint8)
    context.download(buffer, offset, array.ctypes.data, array.nbytes)
    return array.view(dtype)


def zeros(context, nbytes=4 * GROUP):
    buffer = context.allocate(nbytes)
    context.zero(buffer)
    return buffer


def noise(nbytes, seed=0):
    return np.random.default_rng(seed).integers(0, 256, nbytes, np.uint8)


def test_an_adapter_describes_itself(adapter):
    assert adapter.name
    assert {"bufferDeviceAddress", "vulkanMemoryModel"} <= adapter.features
    assert adapter.subgroup_size in (4, 8, 16, 32, 64, 128)
    assert adapter.max_cube_dim >= 128
    assert adapter.max_cube_dim % adapter.subgroup_size == 0
    assert adapter.max_group_count >= 65535
    assert adapter.shared_bytes >= 16384
    assert 128 <= adapter.push_constant_bytes <= 256
    assert {adapter.denorm_independence, adapter.rounding_independence} <= {"all", "32-bit", "none"}


@pytest.mark.parametrize(
    ("variable", "cause"),
    [("CUBELET_VULKAN_LOADER", "loader was not found"), ("VK_DRIVER_FILES", "no Vulkan driver")],
)
def test_a_missing_part_is_named(script, tmp_path, variable, cause):
    body = """
        try:
            adapters()
        except DeviceError as error:
            print(error)
    """
    output = script(body, bare=True, **{variable: str(tmp_path / "absent")})
    assert cause in output
    assert "hint:" in output


@pytest.mark.usefixtures("adapter")
def test_an_unusable_device_is_named_with_what_it_lacks(monkeypatch):
    monkeypatch.setitem(adapters.__globals__, "_REQUIRED_FEATURES", ("timeTravel",))
    with pytest.raises(DeviceError, match=r"no Vulkan device is usable: .+ lacks timeTravel"):
        adapters()


def test_size_classes_waste_little():
    for nbytes in (16, 256, 272, 5000, MIB + 16, 3 * MIB - 16, (40 << 30) + 16):
        size = size_class(nbytes)
        assert size % 256 == 0
        assert 0 <= size - nbytes <= min(max(nbytes // 8, 255), 32 * MIB)
        assert size_class(size) == size


def test_buffers_are_aligned_and_disjoint(context):
    sizes = [0, 1, 16, 17, 255, 257, 5000, MIB, 2 * MIB + 1] * 20
    buffers = [context.allocate(size) for size in sizes]
    for size, buffer in zip(sizes, buffers, strict=True):
        assert buffer.address % 256 == 0
        assert buffer.nbytes == max(16, -(-size // 16) * 16)
    buffers.sort(key=lambda buffer: buffer.address)
    for low, high in itertools.pairwise(buffers):
        assert low.address + low.nbytes <= high.address


@pytest.mark.parametrize("nbytes", [100, 5 * MIB])
def test_dropped_memory_is_reused_then_trimmed(context, nbytes):
    address = zeros(context, nbytes).address
    assert context.allocate(nbytes).address == address
    context.trim()
    assert context.reserved_bytes == 0


def test_trimming_spares_memory_in_use(context):
    data = noise(1024)
    buffers = [put(context, data) for _ in range(3)]
    del buffers[0]
    context.trim()
    others = [zeros(context, 1024) for _ in range(2000)]
    assert len({buffer.address for buffer in buffers + others}) == 2002
    assert np.array_equal(get(context, buffers[0], np.uint8), data)


@pytest.mark.parametrize("nbytes", [1 << 42, (1 << 64) + 16, 10**400], ids=["4T", "wraps", "vast"])
def test_an_absurd_size_is_refused_and_the_context_goes_on(context, affine, nbytes):
    with pytest.raises(DeviceError, match="out of memory"):
        context.allocate(nbytes)
    x = zeros(context)
    affine(x, x, 1, 7)
    assert (get(context, x) == 7).all()


def test_a_thread_that_called_the_driver_does_not_end_during_a_teardown(context):
    called, may_end = threading.Event(), threading.Event()
    thread = threading.Thread(target=lambda: (context.sync(), called.set(), may_end.wait()))
    thread.start()
    called.wait()
    with teardown.alone():
        may_end.set()
        thread.join(0.2)
        assert thread.is_alive() and teardown._held
    assert not teardown._held
    thread.join()


def test_cached_blocks_are_released_when_the_driver_runs_out(context, monkeypatch):
    vk = context._connection.vk
    allocate = vk.vkAllocateMemory

    def small_heap(device, info, allocator, memory):
        if context.reserved_bytes + info.allocationSize > 20 * MIB:
            return -2  # VK_ERROR_OUT_OF_DEVICE_MEMORY
        return allocate(device, info, allocator, memory)

    monkeypatch.setattr(vk, "vkAllocateMemory", small_heap)
    zeros(context, 12 * MIB)
    held = zeros(context, 16 * MIB)
    with pytest.raises(DeviceError, match="out of memory"):
        context.allocate(12 * MIB)
    assert not get(context, held).any()


@pytest.mark.full
@pytest.mark.parametrize("gib", [2, 4])
def test_a_buffer_may_pass_the_32_bit_limits(context, gib):
    nbytes = (gib << 30) + 4096
    if nbytes > min(context.adapter.physical.max_buffer_bytes, context.adapter.memory_bytes // 2):
        pytest.skip("the device has no buffers so large")
    buffer, data = zeros(context, nbytes), noise(8192)
    context.upload(buffer, nbytes - 8192, data.ctypes.data, 8192)
    assert np.array_equal(get(context, buffer, np.uint8, nbytes - 8192, 8192), data)
    assert not get(context, buffer, nbytes=8192).any()


RING = transfer.SEGMENTS * transfer.SEGMENT_BYTES


@pytest.mark.parametrize("offset", [0, 3])
@pytest.mark.parametrize("nbytes", [0, 1, 64, 4097, transfer.SEGMENT_BYTES, 2 * RING + 5])
def test_bytes_make_the_round_trip_and_spare_their_neighbours(context, offset, nbytes):
    buffer, data = zeros(context, offset + nbytes + 8), noise(nbytes)
    expected = np.zeros(buffer.nbytes, np.uint8)
    expected[offset : offset + nbytes] = data
    context.upload(buffer, offset, data.ctypes.data, nbytes)
    data[:] = 0
    assert np.array_equal(get(context, buffer, np.uint8), expected)
    part = get(context, buffer, np.uint8, offset, nbytes)
    assert np.array_equal(part, expected[offset : offset + nbytes])


def test_many_uploads_share_the_staging_memory(context):
    size = RING // 20 + 16
    buffers = [put(context, noise(size, seed)) for seed in range(50)]
    for seed, buffer in enumerate(buffers):
        assert np.array_equal(get(context, buffer, np.uint8, 0, size), noise(size, seed))


@pytest.mark.parametrize(("to", "start"), [(1, 0), (0, 1), (600, 3), (5, 5)])
def test_a_copy_may_overlap(context, to, start):
    data = noise(1024)
    buffer = put(context, data)
    context.copy(buffer, to, buffer, start, 400)
    data[to : to + 400] = data[start : start + 400].copy()
    assert np.array_equal(get(context, buffer, np.uint8), data)


def test_a_transfer_past_the_end_is_refused(context):
    buffer, data = context.allocate(32), noise(64)
    with pytest.raises(ValueError, match="do not lie in a buffer"):
        context.upload(buffer, 16, data.ctypes.data, 20)
    with pytest.raises(ValueError, match="do not lie in a buffer"):
        context.copy(context.allocate(64), 0, buffer, 0, 64)


def test_dispatches_and_transfers_run_in_order(context, affine):
    expected = np.arange(4 * GROUP, dtype=np.uint32)
    x = put(context, expected)
    for step in range(3 * queue.BATCH_COMMANDS):
        affine(x, x, 3, step)
        expected = expected * 3 + step
        if step % 7 == 0:
            x, old = zeros(context, x.nbytes), x
            context.copy(x, 0, old, 0, x.nbytes)
    assert np.array_equal(get(context, x), expected)


@pytest.mark.parametrize("words", [GROUP, 300 * GROUP])
def test_a_dispatch_reads_its_stash(context, affine, words):
    results = [zeros(context, 4 * words) for _ in range(5)]
    for step, result in enumerate(results):
        stash = context.stash(np.full(words, step, np.uint32).tobytes())
        affine(result, stash, 2, 1, keep=stash)
    assert [set(get(context, result)) for result in results] == [{1}, {3}, {5}, {7}, {9}]


def test_work_finishes_without_a_sync(context, affine):
    x, mapped = zeros(context), context.allocate_mapped(4 * GROUP)
    word = ctypes.c_uint32.from_address(mapped.pointer)
    for step in range(1, 11):
        affine(mapped, x, 0, step)
    deadline = time.monotonic() + 60
    while word.value != 10 and time.monotonic() < deadline:
        time.sleep(0.001)
    assert word.value == 10


def test_new_mapped_memory_is_safe_from_earlier_work(context, affine):
    x = zeros(context, 2 * MIB)
    for _ in range(40):
        mapped = context.allocate_mapped(2 * MIB)
        context.sync()
        assert not any(ctypes.string_at(mapped.pointer, 64))
        affine(mapped, x, 0, 9)
        del mapped


def test_kept_objects_and_pipelines_live_until_their_work_ends(context):
    x, token, pipeline = zeros(context), Token(), context.pipeline(assemble(AFFINE))
    watched = [weakref.ref(token), weakref.ref(pipeline)]
    context.dispatch(pipeline, struct.pack("QQII", x.address, x.address, 1, 5), 1, token)
    del token, pipeline
    assert all(ref() for ref in watched)
    context.sync()
    assert not any(ref() for ref in watched)
    assert (get(context, x) == 5).all()


def test_work_in_flight_is_bounded(context, affine):
    count = 100_000
    x, alive, most = zeros(context), weakref.WeakSet(), 0
    for _ in range(count):
        token = Token()
        alive.add(token)
        affine(x, x, 1, 1, keep=token)
        most = max(most, len(alive))
    assert most <= queue.BATCHES_IN_FLIGHT * queue.BATCH_COMMANDS + 1
    assert (get(context, x) == count).all()


def test_threads_share_a_context_while_the_collector_frees_buffers(context, affine):
    def work(seed):
        expected = noise(8192, seed).view(np.uint32)
        x = put(context, expected)
        for step in range(60):
            cycle = [context.allocate(x.nbytes)]
            cycle.append(cycle)
            affine(cycle[0], x, 5, step)
            x, expected = cycle[0], expected * 5 + step
            if step % 20 == seed:
                context.trim()
                assert np.array_equal(get(context, x), expected)
        return np.array_equal(get(context, x), expected)

    thresholds = gc.get_threshold()
    gc.set_threshold(5)
    try:
        with ThreadPoolExecutor(8) as pool:
            assert all(pool.map(work, range(8)))
    finally:
        gc.set_threshold(*thresholds)


def test_a_finaliser_may_launch(context, affine):
    x = zeros(context)
    for _ in range(500):
        token = Token()
        weakref.finalize(token, affine, x, x, 1, 1)
        affine(x, x, 1, 1, keep=token)
    del token
    context.sync()
    assert (get(context, x) == 1000).all()


def test_ctrl_c_during_a_submission_leaves_the_queue_working(context, affine, monkeypatch):
    x, vk = zeros(context), context._connection.vk
    context.sync()
    end = vk.vkEndCommandBuffer

    def interrupted(commands):
        end(commands)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(vk, "vkEndCommandBuffer", interrupted)
        affine(x, x, 1, 1)
    affine(x, x, 1, 1)
    assert (get(context, x) == 2).all()


def test_a_dispatch_past_the_limits_is_refused(context):
    pipeline = context.pipeline(assemble(AFFINE))
    with pytest.raises(LaunchError, match="limits"):
        context.dispatch(pipeline, bytes(24), context.adapter.max_group_count + 1, None)
    with pytest.raises(LaunchError, match="limits"):
        context.dispatch(pipeline, bytes(260), 1, None)
    context.dispatch(pipeline, bytes(23), 0, None)
    context.sync()


def test_held_work_is_one_batch_and_survives_an_error(context, affine):
    x, count = zeros(context), 3 * queue.BATCH_COMMANDS
    before = context._queue.flush()
    with pytest.raises(ZeroDivisionError), context.held():
        for _ in range(count):
            affine(x, x, 1, 1)
            context.stamp(lambda: None)
        assert context._queue._submitted == before
        raise ZeroDivisionError
    assert context._queue._submitted == before + 1
    assert (get(context, x) == count).all()


def test_thousands_of_stamps_keep_their_order_and_dropped_ones_serve_again(context):
    for _ in range(2):
        with context.held():
            stamps = [context.stamp(lambda: None) for _ in range(5 * clock.POOL_QUERIES)]
        times = [stamp.seconds() for stamp in stamps]
        assert times == sorted(times) and times[0] < times[-1]
        del stamps
    assert len(context._clock._pools) == 5


def test_a_stamp_does_not_wait(context, affine, monkeypatch):
    x = zeros(context)
    context.sync()
    with monkeypatch.context() as patch:
        patch.setattr(context._queue, "_poll", lambda: context._queue._finished)
        patch.setattr(context._queue, "_await", None)
        affine(x, x, 1, 1)
        stamps = [context.stamp(lambda: None) for _ in range(2 * queue.BATCHES_IN_FLIGHT)]
        assert not stamps[0].done()
    stamps[-1].seconds()
    assert all(stamp.done() for stamp in stamps)


def test_a_recording_lives_until_its_replays_end_and_is_then_destroyed(context, affine):
    x, token, pipeline = zeros(context), Token(), context.pipeline(assemble(AFFINE))
    pushes = [struct.pack("QQII", x.address, x.address, *step) for step in ((3, 0), (1, 5))]
    recording = context.recording([(pipeline, push, 1, token) for push in pushes])
    watched, expected = [weakref.ref(each) for each in (token, pipeline, recording)], 0
    for _ in range(40):
        context.replay(recording)
        affine(x, x, 7, 1)
        expected = ((expected * 3 + 5) * 7 + 1) % 2**32
    context.replay(recording)
    del token, pipeline, recording
    assert all(ref() for ref in watched)
    context.sync()
    assert not any(ref() for ref in watched) and not context._recordings._pools
    assert (get(context, x) == (expected * 3 + 5) % 2**32).all()


def test_bytes_that_are_not_spirv_are_refused(context):
    for binary in (b"", b"not a module", assemble(AFFINE)[:-1]):
        with pytest.raises(DeviceError, match="not a SPIR-V module"):
            context.pipeline(binary)


@pytest.mark.usefixtures("validating")
def test_validation_stops_an_invalid_module_before_the_driver_compiles_it(context):
    with pytest.raises(DeviceError, match="validation failed"):
        context.pipeline(assemble(AFFINE.replace("OpIMul", "OpFMul")))


@pytest.mark.usefixtures("validating")
def test_a_missing_barrier_is_reported_once_at_the_next_sync(context):
    x, vk = context.allocate(16), context._connection.vk

    def race(commands):
        vk.vkCmdFillBuffer(commands, x.handle, x.offset, 16, 1)
        vk.vkCmdFillBuffer(commands, x.handle, x.offset, 16, 2)

    context._queue.record(race)
    with pytest.raises(DeviceError, match=r"WRITE.AFTER.WRITE"):
        context.sync()
    context.sync()


def test_a_lost_device_fails_every_later_call(context, affine, monkeypatch):
    x = zeros(context)
    context.sync()
    lost = api.VK_ERROR_DEVICE_LOST
    monkeypatch.setattr(context._connection.vk, "vkQueueSubmit2", lambda *arguments: lost)
    for call in (lambda: affine(x, x, 1, 1), context.sync, lambda: context.allocate(16)):
        with pytest.raises(DeviceError, match="was lost"):
            call()


def test_a_closed_context_refuses_work_and_stops_its_thread(adapter):
    before = set(threading.enumerate())
    context = Context(adapter)
    (thread,) = set(threading.enumerate()) - before
    buffer = zeros(context)
    context.close()
    with pytest.raises(DeviceError, match="shut down"):
        context.zero(buffer)
    thread.join(60)
    assert not thread.is_alive()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="the system has no fork")
def test_a_forked_child_is_told_to_spawn_and_the_parent_goes_on(script):
    body = """
        context.dispatch(pipeline, push, 4096, None)
        if os.fork() == 0:
            dispatch = lambda: context.dispatch(pipeline, push, 1, None)
            for call in (adapters, context.sync, lambda: context.allocate(1 << 20), dispatch):
                try:
                    call()
                except DeviceError as error:
                    print("spawn" in str(error))
            del x, pipeline
            sys.exit(3)
        print(os.waitstatus_to_exitcode(os.wait()[1]))
        context.dispatch(pipeline, push, 4096, None)
        context.sync()
    """
    assert script(body).split() == ["True"] * 4 + ["3"]


def test_exit_with_work_in_flight_is_clean(script):
    output = script("""
        def launch_for_ever():
            try:
                while True:
                    context.dispatch(pipeline, push, 16, None)
                    context.sync()
            except DeviceError:
                pass

        threading.Thread(target=launch_for_ever, daemon=True).start()
        for _ in range(100):
            context.dispatch(pipeline, push, 4096, None)
    """)
    assert output == ""
