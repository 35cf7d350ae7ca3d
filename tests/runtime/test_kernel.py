"""The shape of a launch, what a kernel is specialised on, and compiling without running."""

import gc
import sys
import weakref

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cubelet as cb


@cb.kernel
def count(total):
    cb.atomic_add(total, 0, 1)


@cb.kernel
def number(out):
    out[cb.coords()] = cb.ABSOLUTE_POS


@cb.kernel
def index_bytes(out, other):
    out[0] = cb.index.itemsize


def units(launch):
    total = np.zeros(1, "i4")
    launch(total)
    return total[0]


@pytest.mark.parametrize("shape", [(), (1,), (1000,), (7, 9), (3, 1, 5), (2, 3, 4, 5, 2)])
def test_over_runs_one_unit_per_index_in_row_major_order(device, shape):
    out = np.full(shape, -1, "i4")
    number.over(shape)(out)
    assert_array_equal(out.ravel(), range(out.size))
    assert units(count.over(shape)) == out.size


@pytest.mark.parametrize("cubes", [65537, (1, 65537), (1, 1, 65537)])
def test_65537_cubes_all_run(device, cubes):
    assert units(count[cubes, 1]) == 65537


def test_shapes_may_be_tuples_planes_or_numpy_integers(device):
    assert units(count[(2, 3, 4), (5, 1, 2)]) == 240
    assert units(count[3, cb.planes(2)]) == 6 * device.plane_dim
    assert units(count[np.int64(2), np.uint8(3)]) == 6
    assert units(count.over([np.int32(2), 4])) == 8
    assert units(count[1, device.max_cube_dim]) == device.max_cube_dim


def test_an_empty_launch_does_nothing(device):
    assert units(count.over(1)) == 1
    for launch in (count.over(0), count.over((2**40, 0)), count[0, 8], count[(3, 0), 8]):
        assert units(launch) == 0


def test_an_empty_tensor_may_be_passed(device):
    @cb.kernel
    def total(x, out):
        out[0] = 10 * x.shape[1]
        for i in range(len(x)):
            x[i, 0] = 1

    out = np.zeros(1, "i4")
    total.over(1)(np.zeros((0, 3), "f4"), out)
    assert out[0] == 30
    with pytest.raises(cb.KernelFault):
        count.over(1)(np.zeros(0, "i4"))


@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda: count, "needs a shape"),
        (lambda: count[4], r"kernel\[cube_count, cube_dim\]"),
        (lambda: count[1, 2, 3], r"kernel\[cube_count, cube_dim\]"),
        (lambda: count[-1, 4], "cube count must be at least 0"),
        (lambda: count[1, 0], "cube size must be at least 1"),
        (lambda: count[1.0, 4], "must be an int"),
        (lambda: count[(1, 1, 1, 1), 4], "1 to 3 axes"),
        (lambda: count[1, ()], "1 to 3 axes"),
        (lambda: count[1, cb.planes(0)], "at least 1"),
        (lambda: count[1, (1024, 2)], "2048 units is past this device's limit"),
        (lambda: count[2**62, 4], "past the limit"),
        (lambda: count.over(-1), "at least 0"),
        (lambda: count.over((-2, -2)), "at least 0"),
        (lambda: count.over(np.zeros(3)), "must be an int"),
        (lambda: count.over((2**40, 2**40)), "past the limit"),
    ],
)
def test_a_bad_shape_is_a_launch_error(device, launch, message):
    with pytest.raises(cb.LaunchError, match=message):
        units(launch())


def test_shared_memory_past_the_limit_is_refused(device):
    @cb.kernel
    def hoard(out, n: cb.Comptime):
        s = cb.shared(n, cb.i32)
        s[out[0]] = 5
        cb.sync_cube()
        out[0] = s[0]

    out = np.zeros(1, "i4")
    with pytest.raises(cb.LaunchError, match="shared memory"):
        hoard[1, 1](out, device.max_shared_bytes // 4 + 1)
    hoard[1, 1](out, device.max_shared_bytes // 4)
    assert out[0] == 5


@pytest.mark.parametrize("function", [len, 3, count])
def test_only_a_function_can_be_a_kernel(function):
    with pytest.raises(cb.CompileError, match="only a Python function"):
        cb.kernel(function)


def test_a_kernel_keeps_its_name_and_docstring():
    @cb.kernel()
    def documented():
        """Does nothing."""

    documented.over(3)()
    assert (documented.__name__, documented.__doc__) == ("documented", "Does nothing.")


def test_sizes_and_run_time_scalars_never_specialise(device, specialisations):
    @cb.kernel
    def fill(out, value, factor, flag):
        i, j = cb.coords()
        out[i, j] = value * factor if flag else 0

    for n, m in [(1, 4), (2, 8), (16, 16), (17, 4), (1000, 64)]:
        out = cb.empty((n, m))
        fill.over((n, m))(out, n, m / 4, n != 2)
        assert_array_equal(out.numpy(), n * m / 4 * (n != 2))
    assert len(specialisations) == 1


def test_the_number_of_specialisations_stays_small_over_all_sizes(device, specialisations):
    @cb.kernel
    def fill(out):
        out[cb.coords()] = out.shape[1]

    for n in range(1, 40):
        out = cb.empty((n % 3 + 1, n))
        fill.over(out.shape)(out)
        assert_array_equal(out.numpy(), n)
    # One for each answer to "are the rows aligned?".
    assert len(specialisations) <= 2


def test_a_specialisation_is_kept_while_others_are_used(specialisations):
    @cb.kernel
    def fill(out, value: cb.Comptime):
        out[0] = value

    for value in [*range(10)] * 3:
        out = np.zeros(1, "i4")
        fill.over(1)(out, value)
        assert out[0] == value
    assert len(specialisations) == 10


def test_a_launch_does_not_keep_its_tensors():
    @cb.kernel
    def fill(pair):
        pair[0][0] = pair[1][0]

    tensors = np.zeros(3), cb.zeros(3)
    fill.over(1)(tensors)
    references = [weakref.ref(tensor) for tensor in tensors]
    del tensors
    gc.collect()
    assert [reference() for reference in references] == [None, None]


@pytest.mark.parametrize(
    ("other", "width"),
    [
        (2**30 - 1, 4),
        (2**30, 8),
        (1 - 2**30, 4),
        (-(2**30), 8),
        ((0, [2**30]), 8),
        (np.broadcast_to(np.uint8(1), 2**30 - 1), 4),
        (np.broadcast_to(np.uint8(1), 2**30), 8),
        (np.broadcast_to(np.uint8(1), (2**15, 2**15)), 8),
    ],
    ids=lambda value: str(getattr(value, "shape", value)),
)
def test_the_index_widens_when_a_size_or_an_int_reaches_2_to_the_30(device, other, width):
    small = np.broadcast_to(np.uint8(1), (2,) * other.ndim) if hasattr(other, "ndim") else 1
    for argument, expected in [(small, 4), (other, width), (small, 4)]:
        out = np.zeros(1, "i4")
        index_bytes.over(1)(out, argument)
        assert out[0] == expected


def test_the_index_widens_for_a_long_span_or_many_units():
    out, one = np.zeros(1, "i4"), np.zeros(1, "u1")
    for stride, width in [(2**20, "i32"), (2**29, "i64")]:
        sparse = np.lib.stride_tricks.as_strided(one, (3,), (stride,))
        assert f"index={width}" in index_bytes.over(1).compile(out, sparse).ir
    assert "index=i32" in count[2**22 - 1, 256].compile(out).ir
    assert "index=i64" in count[2**22, 256].compile(out).ir
    assert "index=i64" in count.over((2**15, 2**15)).compile(out).ir


def test_a_zero_stride_view_past_2_to_the_31_is_addressed_and_checked(device):
    @cb.kernel
    def peek(x, out, back):
        out[0], out[1] = x.size, x.flat[x.size - back]

    x, out = np.broadcast_to(np.arange(32769, dtype="i4"), (65536, 32769)), np.zeros(2, "i8")
    peek.over(1)(x, out, 2)
    assert out.tolist() == [2147549184, 32767]
    with pytest.raises(cb.KernelFault, match="2147549184"):
        peek.over(1)(x, out, 0)


def test_an_int_index_past_2_to_the_32_does_not_wrap_into_bounds(device):
    @cb.kernel
    def poke(out, i):
        out[i] = 1

    out = np.zeros(2, "i4")
    poke.over(1)(out, 0)
    with pytest.raises(cb.KernelFault, match=str(2**32 + 1)):
        poke.over(1)(out, 2**32 + 1)
    assert out.tolist() == [1, 0]


def test_the_far_end_of_a_tensor_past_2_to_the_31_elements_is_reached(device):
    """Pages that nothing touches take no memory."""

    @cb.kernel
    def carry(x, i):
        x[i] = x[i - 1] + 1

    try:
        x = cb.empty(2**31 + 100, cb.u8)
        x[-2] = 4
        carry.over(1)(x, len(x) - 1)
    except (cb.DeviceError, cb.LaunchError) as error:
        assert device.name == "webgpu" and "at most" in str(error)
    else:
        assert x[-2:].numpy().tolist() == [4, 5]
        with pytest.raises(cb.KernelFault, match=str(len(x))):
            carry.over(1)(x, len(x))
            device.sync()
        del x
        device.release_memory()


@pytest.mark.full
def test_a_tensor_past_2_to_the_31_elements_is_written_to_its_end():
    @cb.kernel
    def fill(out):
        out[cb.ABSOLUTE_POS] = 1 + (cb.ABSOLUTE_POS >> 30)

    out = np.zeros(2**31 + 100, "u1")
    fill.over(len(out) - 1)(out)
    assert (out[: 2**30].min(), out[: 2**30].max()) == (1, 1)
    assert (out[2**30 : 2**31].min(), out[2**30 : 2**31].max()) == (2, 2)
    assert out[2**31 :].tolist() == [3] * 99 + [0]


@pytest.mark.full
def test_more_than_2_to_the_32_units_run_in_cubes():
    @cb.kernel
    def last(out):
        if cb.CUBE_POS == cb.CUBE_COUNT - 1:
            cb.atomic_max(out, 0, cb.ABSOLUTE_POS)

    out = np.zeros(1, "i8")
    last[2**24 + 1, 256](out)
    assert out[0] == 2**32 + 255


def test_compile_gives_the_ir_and_the_code_without_running():
    total = np.zeros(1, "i4")
    compiled = count[2, 8].compile(total=total)
    assert "kernel count(" in compiled.ir
    assert "atomicrmw add" in compiled.code
    assert compiled == count[2, 8].compile(total, target="cpu")
    assert total[0] == 0


def test_compile_follows_the_tensors_device(vulkan):
    with cb.device("cpu"):
        code = count.over(4).compile(cb.zeros(1, cb.i32, vulkan)).code
    assert code[:4] == (0x07230203).to_bytes(4, "little")


@pytest.mark.parametrize("profile", ["vulkan-minimal", "vulkan-nvidia", "vulkan-full"])
def test_compile_gives_spirv_for_a_stored_profile(profile):
    code = count.over(4).compile(np.zeros(1, "i4"), target=profile).code
    assert code[:4] == (0x07230203).to_bytes(4, "little")


@pytest.mark.parametrize("target", ["abacus", "vulkan-abacus", 3])
def test_an_unknown_target_is_an_error(target):
    with pytest.raises(cb.Error, match=str(target)):
        count.over(4).compile(np.zeros(1, "i4"), target=target)


def test_an_unchecked_kernel_has_no_faults():
    def gather(x):
        x[0] = x[x[1]]

    x = np.zeros(2, "i4")
    assert "fault" in cb.kernel(gather).over(1).compile(x).ir
    assert "fault" not in cb.kernel(checked=False)(gather).over(1).compile(x).ir


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.usefixtures("compiled")
@pytest.mark.full
def test_many_launches_leave_memory_flat(device, python):
    # The validation layer keeps records of its own. NVIDIA's driver takes its last arena, of 16 MB,
    # after about 25,000 launches.
    grown = python(
        """
        @cb.kernel
        def add(x, n):
            x[cb.ABSOLUTE_POS] += n

        def launch(times):
            for k in range(times):
                add.over(4)(x, 1)
                if k % 50 == 0:
                    add.over(4)(bytearray(4), k)
                    add.over(4)(cb.zeros(1000), k)
            cb.device().sync()
            with open("/proc/self/statm") as status:
                return int(status.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")

        x = cb.zeros(4, cb.i32)
        before = launch(50_000)
        print(launch(100_000) - before)
        assert (x.numpy() == 150_000).all()
        """,
        CUBELET_DEVICE=device.name,
        CUBELET_VULKAN_VALIDATE="",
    )
    assert int(grown) < (1 if device.name == "cpu" else 8) << 20
