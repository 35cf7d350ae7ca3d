"""What a device says that it holds, and what it gives back."""

import gc
import sys
import tracemalloc

import numpy as np
import pytest

import cubelet as cb

MIB = 1 << 20


@cb.kernel
def add_one(x, out):
    out[cb.ABSOLUTE_POS] = x[cb.ABSOLUTE_POS] + 1


@pytest.fixture
def before(device):
    """The usage of a device with its own memory, with nothing left over from other tests."""
    if device._memory is None:
        pytest.skip("the device works in host memory")
    x = cb.zeros(1, cb.i32)
    add_one.over(1)(x, x)
    del x
    gc.collect()
    device.release_memory()
    return device.memory_usage()


def test_the_figures_are_consistent_and_releasing_spares_arrays(device):
    x = cb.asarray(np.arange(1000, dtype="i4"))
    add_one.over(1000)(x, x)
    device.release_memory()
    usage = device.memory_usage()
    if device._memory is None:
        assert usage == cb.MemoryUsage(0, 0)
    else:
        assert 4000 <= usage.in_use <= usage.reserved
    assert x.numpy().tolist() == list(range(1, 1001))


@pytest.mark.parametrize("nbytes", [3000, 5 * MIB + 1])
def test_an_array_counts_until_it_is_dropped_and_is_then_given_back(device, before, nbytes):
    arrays = [cb.zeros(nbytes, cb.u8) for _ in range(3)]
    grown = device.memory_usage().in_use - before.in_use
    assert 3 * nbytes <= grown <= 4 * nbytes
    del arrays[0]
    assert device.memory_usage().in_use - before.in_use == grown * 2 // 3
    del arrays
    assert device.memory_usage().in_use == before.in_use
    device.release_memory()
    assert device.memory_usage() == before


def test_memory_of_queued_launches_is_released_only_after_them(device, before):
    x = cb.zeros(MIB, cb.i32)
    for _ in range(5):
        x, old = cb.empty(MIB, cb.i32), x
        add_one.over(MIB)(old, x)
    del old
    device.release_memory()
    assert device.memory_usage().in_use - before.in_use == 4 * MIB
    assert (x.numpy() == 5).all()


def test_a_graph_holds_its_temporaries_until_it_is_dropped(device, before):
    with cb.Graph() as graph:
        add_one.over(1)(cb.empty(MIB, cb.i32), cb.empty(MIB, cb.i32))
    graph.replay()
    device.release_memory()
    assert device.memory_usage().in_use - before.in_use >= 8 * MIB
    del graph
    gc.collect()
    device.release_memory()
    assert device.memory_usage().in_use == before.in_use


@pytest.mark.parametrize("launches", [1200, pytest.param(100_000, marks=pytest.mark.full)])
@pytest.mark.sampled
def test_use_is_flat_over_launches_with_temporaries(device, compiled, launches):
    x, usages, objects = cb.zeros(256, cb.i32), [], []
    for _ in range(2):
        gc.collect()
        usages.append([])
        for _ in range(launches // 2):
            x, old = cb.empty(256, cb.i32), x
            add_one.over(256)(old, x)
            usage = device.memory_usage()
            usages[-1].append((usage.in_use, usage.reserved))
        usages[-1] = np.max(usages[-1], axis=0)
        device.sync()
        gc.collect()
        objects.append(len(gc.get_objects()))
    assert (usages[1] <= usages[0] + 16 * 1024).all()
    assert objects[1] - objects[0] < 500
    assert (x.numpy() == launches).all()


@pytest.mark.parametrize("options", [{"copy": True}, {"dtype": cb.i32}])
def test_too_large_a_copy_is_an_error_and_the_next_launch_works(device, options):
    with pytest.raises(cb.DeviceError, match="out of memory"):
        cb.asarray(np.broadcast_to(np.float32(1), (2**28, 2**28)), **options)
    add_one.over(2)(cb.zeros(2), out := cb.empty(2))
    assert out.numpy().tolist() == [1, 1]


def test_a_host_array_too_large_for_the_device_is_an_error(device, before):
    x = np.zeros(1, "f4")
    with pytest.raises(cb.DeviceError, match="out of memory"):
        add_one.over(1)(np.lib.stride_tricks.as_strided(x, (2,), (2**44,)), x)
    add_one.over(1)(x, x)
    assert x[0] == 1


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_cpu_works_again_after_its_memory_has_run_out(python):
    script = """
    import resource

    @cb.kernel
    def sums(out):
        own = cb.local(16_000, cb.i32)
        own[cb.UNIT_POS] = 1
        cb.sync_cube()
        out[cb.UNIT_POS] = own[cb.UNIT_POS]

    def launch():
        sums[1, 1024](out := np.zeros(1024, "i4"))
        return out.sum()

    print(launch())
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (200 << 20),) * 2)
    held = []
    for work in (lambda: held.extend(cb.empty(20 << 20, cb.u8) for _ in range(50))), launch:
        try:
            work()
        except cb.DeviceError as error:
            print(error.message)
    held.clear()
    print(launch())
    """
    assert python(script).splitlines() == [
        "1024",
        f"cpu is out of memory for an array of {20 * MIB} bytes",
        "there is no memory left for the arrays of kernel 'sums'",
        "1024",
    ]


def test_a_large_host_block_is_reused_only_once_nothing_can_see_it():
    size, cpu = 5 << 22, cb.device("cpu")

    def filled(value, size=size):
        view = np.from_dlpack(cb.empty(size, cb.u8, device=cpu))
        view[:] = value
        return view

    cpu.release_memory()
    tracemalloc.start()
    try:
        seen = filled(1)[7:]
        filled(2)
        assert seen.min() == seen.max() == 1
        assert np.from_dlpack(cb.empty(size, cb.u8, device=cpu)).min() == 2
        assert not np.from_dlpack(cb.zeros(size, cb.u8, device=cpu)).any()
        filled(3)
        filled(4, size + 4096)
        assert 2 * size < tracemalloc.get_traced_memory()[1] < 2.5 * size
        del seen
        cpu.release_memory()
        assert tracemalloc.get_traced_memory()[0] < size / 2
    finally:
        tracemalloc.stop()
