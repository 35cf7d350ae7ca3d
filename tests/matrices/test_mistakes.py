"""What is refused when a kernel compiles, and what the `check` device finds when it runs."""

import numpy as np
import pytest

import cubelet as cb
from arrays import aligned


@cb.func
def square(side=16, role="acc", dtype=cb.f32, scope="plane"):
    return cb.Matrix.full((side, side), 1, dtype, role, scope)


@cb.func
def diverging(x):
    if cb.UNIT_POS_PLANE == 0:
        square().store(x)


@cb.func
def mixed_choice(x):
    one, two = square(), square() * 2
    (one if cb.UNIT_POS % 2 else two).store(x)


@cb.func
def some_planes(x):
    if cb.PLANE_POS == 0:
        square(scope="cube").store(x)


@cb.func
def barrier_in_a_role(x):
    cb.roles((1, cb.sync_cube), (1, lambda: None))


@cb.func
def source(x):
    return x, x.layout().slice((0, 0), (16, 16))


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (diverging, "some units of the plane may not take part"),
        (some_planes, "some units of the cube may not take part"),
        (
            lambda x: square().store(x, x.layout().slice((cb.UNIT_POS, 0), (16, 16))),
            "the same for every unit",
        ),
        (lambda x: square().map(lambda i, j, v: cb.plane_sum(v)), "cannot work with other units"),
        (mixed_choice, "a choice between"),
        (lambda x: square() == square(), "cannot be compared"),
        (lambda x: not square(), "cannot be compared or tested"),
        (lambda x: square(24), "multiples of 16"),
        (lambda x: cb.mma(square(16, "a"), square(32, "b"), square()), "do not match"),
        (lambda x: cb.mma(square(), square(role="b"), square()), "role 'a' here"),
        (lambda x: cb.mma(square(role="a"), square(role="b"), square(dtype=cb.i32)), "summed in"),
        (lambda x: square() + square(32), "do not mix"),
        (lambda x: square() + square(scope="cube"), "different scopes"),
        (lambda x: square().with_elements((1, 2)), "each unit has 8 elements"),
        (lambda x: cb.Matrix.load(x, x.layout().slice((0, 0), (8, 8)), (16, 16)), "window of 64"),
        (lambda x: cb.roles((3, lambda: None)), "but the cube has 2"),
        (barrier_in_a_role, "use cb.sync_group"),
        (lambda x: cb.pipeline(2, source(x), producers=1).fill(0, (0, 0)), "takes 1 planes"),
    ],
)
def test_a_misuse_is_a_compile_error(use, message):
    kernel = cb.kernel(lambda x, function: function(x))
    with pytest.raises(cb.CompileError, match=message):
        kernel[1, 64].compile(np.zeros((64, 64), "f4"), cb.func(use), target="cuda-sm90")


def test_a_matrix_needs_whole_planes_and_roles_need_the_hardware():
    x = np.zeros((16, 16), "f4")
    with pytest.raises(cb.CompileError, match="needs whole planes"):
        cb.kernel(lambda x: square().store(x))[1, 33].compile(x, target="cuda-sm80")
    with pytest.raises(cb.CompileError, match="has no roles"):
        cb.kernel(barrier_in_a_role)[1, 64].compile(x, target="vulkan-nvidia")


def test_tiles_that_do_not_fit_are_refused(device):
    @cb.kernel
    def huge(x):
        square(scope="cube").store(cb.shared_tile((16, 16), cb.f32, count=300)[0])

    with pytest.raises(cb.LaunchError, match="bytes of shared memory, but this device has"):
        huge[1, cb.planes(1)](np.zeros(1))


def test_a_units_elements_are_where_it_is_told(device):
    @cb.kernel
    def relabel(x, out):
        matrix = cb.Matrix.load(x, shape=(32, 16), scope="cube")
        items = [value + 1000 * row + 10 * column for row, column, value in matrix.elements()]
        matrix.with_elements(items).store(out)

    x, out = (
        np.random.default_rng(0).integers(0, 9, (32, 16)).astype("f4"),
        np.zeros((32, 16), "f4"),
    )
    relabel[1, cb.planes(2)](x, out)
    np.testing.assert_array_equal(out, x + 1000 * np.arange(32)[:, None] + 10 * np.arange(16))


@cb.func
def read_before_the_wait(x, out):
    tile, done = cb.shared_tile((16, 16), cb.f32), cb.barriers(1)
    cb.copy_async(tile, *source(x), done, 0)
    done.arrive(0)
    out[0, cb.UNIT_POS] = tile[0, 0]
    done.wait(0, 0)


@cb.func
def read_after_the_release(x, out):
    pipe = cb.pipeline(1, source(x))
    for step in range(2):
        pipe.fill(step, (step, 0))
        (tile,) = pipe.wait(step)
        pipe.release(step)
        out[step, cb.UNIT_POS] = tile[0, 0]


@cb.func
def never_released(x, out):
    pipe = cb.pipeline(2, source(x))
    for step in range(3):
        pipe.fill(step, (step, 0))
        pipe.wait(step)


@cb.func
def never_waited_for(x, out):
    cb.pipeline(2, source(x)).fill(0, (0, 0))


@cb.func
def phase_missed(x, out):
    turns = cb.barriers(1)
    for _ in range(2):
        turns.arrive(0)
        cb.sync_cube()
    turns.wait(0, 0)


@cb.func
def stored_and_read(x, out):
    square(32, scope="cube").store_async(out)
    cb.sync_cube()
    x[0, cb.UNIT_POS] = out[3, 3]


@cb.func
def both_planes_store(x, out):
    square().store(out)


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (read_before_the_wait, "data race|nothing wrote|nothing has written"),
        (read_after_the_release, "data race"),
        (never_released, "never ends"),
        (never_waited_for, "while a copy may still be writing"),
        (phase_missed, "phase"),
        (stored_and_read, "data race"),
        (both_planes_store, "data race"),
    ],
)
def test_the_check_device_finds(use, message):
    x, out = aligned(np.ones((64, 64), "f4")), aligned(np.zeros((64, 64), "f4"))
    with cb.device("check"), pytest.raises(cb.KernelFault, match=message):
        cb.kernel(use)[1, 64](x, out)


def test_an_endless_wait_on_the_cpu_is_a_fault():
    with pytest.raises(cb.KernelFault, match="never ends"):
        cb.kernel(never_released)[1, cb.planes(2)](np.ones((64, 64), "f4"), None)
