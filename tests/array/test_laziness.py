"""Nothing shows that array operations are put off."""

import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubelet as cb
from cubelet.array import _tape
from cubelet.array._array import called
from cubelet.array._fusion import programs
from launch_counts import calls

xp = cb.array


def own(values, dtype=np.float32):
    return cb.asarray(np.array(values, dtype), copy=True)


@cb.kernel
def fill(x, value):
    x[cb.coords()] = value


@cb.kernel
def read_past_the_end(x, out):
    out[0] = x[len(x) + cb.ABSOLUTE_POS]


def by_a_kernel(x):
    fill.over(x.shape)(x, 0.0)


def by_assignment(x):
    x[...] = 0


def by_parts(x):
    x[:1], x[1:] = 0, 0


def in_place(x):
    x *= 0


def by_the_library(x):
    cb.ops.relu(own([-1] * len(x)), out=x)


def through_a_view(x):
    by_a_kernel(x[::-1])


def in_another_thread(x):
    thread = threading.Thread(target=by_assignment, args=(x,))
    thread.start()
    thread.join()


WRITES = [
    by_a_kernel,
    by_assignment,
    by_parts,
    in_place,
    by_the_library,
    through_a_view,
    in_another_thread,
]


@pytest.mark.parametrize("write", WRITES)
@pytest.mark.parametrize("pending", [False, True])
def test_a_later_write_does_not_reach_an_earlier_result(device, write, pending):
    a = own([2, 3]) + 1 if pending else own([3, 4])
    view, b = a[1:], a * 2
    write(a)
    assert b.numpy().tolist() == [6, 8]
    assert a.numpy().tolist() == [0, 0] and view.numpy().tolist() == [0]


@pytest.mark.parametrize("write", WRITES)
def test_writing_a_result_leaves_its_operand_alone(device, write):
    a = own([3, 4])
    b = a + 0
    write(b)
    assert a.numpy().tolist() == [3, 4] and b.numpy().tolist() == [0, 0]


def test_the_right_side_is_read_before_an_overlapping_write(device):
    x = own([1, 2, 3, 4])
    x[1:] += x[:-1]
    assert x.numpy().tolist() == [1, 3, 5, 7]
    long = own(np.arange(5000))
    long[...] = long[::-1]
    long[1:] = long[:-1]
    assert long.numpy().tolist() == [4999, *range(4999, 0, -1)]


@pytest.mark.parametrize("size", [3, 200_000])
@pytest.mark.parametrize("shared_first", [False, True])
def test_a_write_by_numpy_does_not_reach_an_earlier_result(size, shared_first):
    if shared_first:
        a = cb.asarray(host := np.ones(size, np.float32))
        b = a * 2
    else:
        b = (a := own(np.ones(size))) * 2
        host = np.from_dlpack(a)
    host[:] = 5
    c = a * 2
    host[:] = 7
    assert (b.numpy() == 2).all() and (c.numpy() == 10).all()


def test_numpy_sees_a_write_at_once_and_keeps_its_memory():
    a = cb.asarray(host := np.ones(3, np.float32))
    a += 1
    assert host.tolist() == [2, 2, 2]
    a = a * 5
    assert a.numpy().tolist() == [10, 10, 10] and host.tolist() == [2, 2, 2]


def test_two_arrays_over_one_memory_see_each_other():
    host = np.arange(6, dtype=np.float32)
    a, b = cb.asarray(host[:5]), cb.asarray(host[1:])
    before = b + 0
    b[...] = a
    assert host.tolist() == [0, 0, 1, 2, 3, 4] and before.numpy().tolist() == [1, 2, 3, 4, 5]


def test_threads_share_arrays_that_are_pending(device):
    base = own(np.arange(50), np.int32) * 2

    def work(number):
        total = base
        with device:
            for _ in range(150):
                total = total + number
        return total

    with ThreadPoolExecutor(4) as pool:
        totals = list(pool.map(work, range(8)))
    for number, total in enumerate(totals):
        np.testing.assert_array_equal(total.numpy(), np.arange(50) * 2 + 150 * number)


def stored(x, y):
    x[:1] = y[:1]
    return x


@pytest.mark.parametrize(
    ("use", "wanted"),
    [(xp.add, [7, 10]), (stored, [5, 4]), (lambda x, y: xp.concat([x, y]), [2, 4, 5, 6])],
)
def test_an_operand_from_another_thread_may_wait_for_the_device(device, use, wanted):
    def copy_and_wait(results, operands):
        cb.ops.concat(operands, out=results[0])
        device.sync()

    source = own([5, 6])
    with ThreadPoolExecutor(1) as pool:
        (theirs,) = pool.submit(called, copy_and_wait, [source], [source._form]).result()
    assert use(own([1, 2]) * 2, theirs).numpy().tolist() == wanted


@pytest.mark.parametrize(
    ("mistake", "kind"),
    [
        (lambda x: x + own([1, 2]), ValueError),
        (lambda x: x & x, TypeError),
        (lambda x: x @ own([[1, 2]]), ValueError),
        (lambda x: xp.sum(x, axis=1), IndexError),
        (lambda x: own([1], np.int8) + 300, OverflowError),
    ],
)
def test_a_mistake_is_raised_at_its_line_and_harms_nothing(device, mistake, kind):
    x = own([1, 2, 3]) * 2
    with pytest.raises(kind) as caught:
        mistake(x)
    assert isinstance(caught.value, cb.LaunchError)
    assert x.numpy().tolist() == [2, 4, 6]


def test_running_out_of_memory_spoils_only_what_needed_it(device):
    x = own([1, 2, 3])
    fine = x + 1
    with pytest.raises((cb.DeviceError, cb.LaunchError)):
        vast = xp.broadcast_to(x, (1 << 45, 3)) * 2
        vast.numpy()
    assert fine.numpy().tolist() == [2, 3, 4]


def test_another_kernels_fault_is_raised_once_and_loses_no_result(device):
    x = own([1, 2, 3])
    y = own([5, 6]) * 2
    with pytest.raises(cb.KernelFault, match="read_past_the_end"):
        read_past_the_end.over(1)(x, cb.zeros(1))
        y = y + 1
        y.numpy()
    assert y.numpy().tolist() in ([10, 12], [11, 13])


def test_an_interrupted_read_can_be_made_again(device, monkeypatch):
    x = own([[1, 2], [3, 4]])
    y = (x @ x) @ x + x
    launch, count = programs.Step.launch, iter(range(9))

    def interrupted(*arguments):
        if next(count) == 1:
            raise KeyboardInterrupt
        launch(*arguments)

    monkeypatch.setattr(programs.Step, "launch", interrupted)
    with pytest.raises(KeyboardInterrupt):
        y.numpy()
    assert y.numpy().tolist() == [[38, 56], [84, 122]]


def test_a_graph_repeats_array_operations_and_no_earlier_ones(device):
    state = own([1, 2]) * 1
    step = own([9, 9]) + 1
    with cb.Graph() as graph:
        state += step
        total = xp.sum(state * 2)
    assert state.numpy().tolist() == [1, 2]
    graph.replay()
    between = state + 0
    step[...] = 100
    graph.replay()
    assert between.numpy().tolist() == [11, 12]
    assert state.numpy().tolist() == [111, 112] and total.numpy() == 446


def test_a_graph_records_a_repeated_step_without_planning_it_again(device, monkeypatch):
    def layers(xp, x, weights, kept):
        for k, weight in enumerate(weights):
            x = x @ weight + k
            kept[k][...] = xp.cumulative_sum(x, axis=1)

    hosts = [np.roll(np.eye(5), k, 0) for k in range(6)]
    x, weights = own(np.zeros((2, 5))), [own(each) for each in hosts]
    kept = [cb.zeros((2, 5)) for _ in hosts]
    device.sync()
    plans = calls(monkeypatch, programs.Step, "_plan")
    with cb.Graph() as graph:
        layers(xp, x, weights, kept)
    assert not kept[-1].numpy().any()
    if not device._target.capabilities.binds_tensors:
        assert len(plans) < len(graph)
    for start in 1, 20:
        x[...] = own(first := np.arange(start, start + 10).reshape(2, 5))
        graph.replay()
        layers(np, first, hosts, wanted := np.zeros((6, 2, 5)))
        np.testing.assert_array_equal([each.numpy() for each in kept], wanted)


def test_a_sync_launches_what_was_put_off(device):
    y = own([1]) + 1
    device.sync()
    assert y._cell.buffer is not None and not _tape._waiting


def test_a_long_loop_that_never_reads_runs_in_bounded_memory():
    def grown(steps):
        x = own(np.zeros(1000))
        tracemalloc.start()
        for step in range(steps):
            x = x + step % 2
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert (x.numpy() == steps // 2).all()
        return peak

    grown(1000)
    assert grown(100_000) < 2 * grown(1000) + 100_000


def test_a_loop_over_large_new_arrays_keeps_only_a_few():
    total, size = own(np.zeros(1 << 22)), 4 << 22
    tracemalloc.start()
    for _ in range(40):
        total = total + cb.asarray(np.ones(1 << 22, np.float32))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (total.numpy() == 40).all() and peak < 8 * size


def test_a_step_that_always_raises_spoils_only_its_own_result(monkeypatch):
    spoilt = xp.cumulative_sum(own([1, 2]))
    with monkeypatch.context() as patch:
        patch.setattr(programs.Step, "launch", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            spoilt.numpy()
    assert (own([1]) + 1).numpy() == [2]
    with pytest.raises(cb.DeviceError, match="ZeroDivisionError"):
        spoilt.numpy()


def test_each_replay_starts_from_the_numbers_that_an_array_was_made_of(device):
    with cb.Graph() as graph:
        x = xp.asarray([1.0, 2.0])
        x += 1
    for _ in range(3):
        graph.replay()
    assert x.numpy().tolist() == [2, 3]
