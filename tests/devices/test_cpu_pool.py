"""The threads that share a launch on the CPU."""

import os
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cubelet as cb
from cubelet import host
from cubelet.devices.cpu import pool
from cubelet.devices.cpu.device import CpuDevice


@cb.kernel
def add(x, times):
    # The loop makes even two cubes worth sharing.
    for _ in range(times):
        x[cb.ABSOLUTE_POS] += 1


@pytest.fixture(scope="module", params=[1, 2, 7, 33])
def threads(request):
    """A CPU device of its own, with this many threads however many cores there are."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUBELET_THREADS", str(request.param))
        return request.param, CpuDevice()


@pytest.fixture
def cpu(threads):
    with threads[1] as device:
        yield device


def test_the_environment_sets_the_number_of_threads(threads):
    count, device = threads
    assert f", {count} thread" in device.description


def test_the_default_is_a_thread_for_each_processor(monkeypatch):
    monkeypatch.delenv("CUBELET_THREADS", raising=False)
    assert f", {host.processors()} thread" in CpuDevice().description


@pytest.mark.parametrize("text", ["0", "-1", "two", "1.5", "100000"])
def test_a_bad_number_of_threads_is_an_error(monkeypatch, text):
    monkeypatch.setenv("CUBELET_THREADS", text)
    with pytest.raises(cb.DeviceError, match=f"CUBELET_THREADS .* not '{text}'"):
        CpuDevice()


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_workers_start_with_the_first_launch_worth_sharing(monkeypatch):
    monkeypatch.setenv("CUBELET_THREADS", "4")
    before, x = set(os.listdir("/proc/self/task")), np.zeros(64, "i4")
    with CpuDevice():
        for cubes, started in [(1, 0), (8, 3), (8, 3)]:
            add[cubes, 8](x, 1)
            assert len(set(os.listdir("/proc/self/task")) - before) == started


def test_cubes_run_at_the_same_time(monkeypatch):
    @cb.kernel
    def meet(arrived, saw):
        cb.atomic_add(arrived, 0, 1)
        # Bounded, so that a pool that fails to share cannot hang the test.
        for _ in range(2**36):
            if cb.atomic_load(arrived, 0) == cb.CUBE_COUNT:
                saw[cb.CUBE_POS] = True
                break

    monkeypatch.setenv("CUBELET_THREADS", "2")
    saw = np.zeros(2, bool)
    with CpuDevice():
        meet[2, 1](np.zeros(1, "i4"), saw)
    assert saw.all()


def test_a_cube_can_wait_for_the_one_before_it(cpu):
    @cb.kernel
    def chain(counts):
        before = 0
        while cb.CUBE_POS > 0 and before == 0:
            before = cb.atomic_load(counts, cb.CUBE_POS - 1, order="acquire")
        cb.atomic_store(counts, cb.CUBE_POS, before + 1, order="release")

    counts = np.zeros(70, "i4")
    chain[len(counts), 1](counts)
    assert counts.tolist() == list(range(1, 71))


def test_every_unit_runs_exactly_once(cpu):
    for n in [*range(1, 200), 1000, 4097, 100_003]:
        x = np.zeros(3 * n + 1, "i4")
        add.over(n)(x, 1)
        add[n, 3](x, 2)
        assert np.array_equal(x, np.repeat([3, 2, 0], [n, 2 * n, 1]))


def test_many_short_launches_each_finish_before_the_next(cpu):
    x = np.zeros(37 * 4, "i4")
    for launch in range(1, 5001):
        add[37, 4](x, 1)
        assert x.min() == x.max() == launch


def test_workers_wake_however_long_they_have_been_idle(cpu):
    x = np.zeros(64, "i4")
    for pause in range(200):
        add[64, 1](x, 1)
        time.sleep(pause * 5e-6)
    assert (x == 200).all()


def test_several_threads_launch_at_once(cpu):
    start = threading.Barrier(6)

    def work(thread):
        x = np.zeros(50 + thread, "i4")
        start.wait()
        with cpu:
            for _ in range(1000):
                add[len(x), 1](x, thread)
        return set(x.tolist())

    with ThreadPoolExecutor(6) as callers:
        assert list(callers.map(work, range(6))) == [{1000 * thread} for thread in range(6)]


def test_the_earliest_fault_is_reported_and_the_other_cubes_still_run(cpu):
    @cb.kernel
    def gather(x, where):
        for _ in range(len(x) // 100):
            x[where[cb.CUBE_POS]] = 1

    where = np.arange(500)
    where[123::50] += 1000
    for _ in range(50):
        x = np.zeros(500, "i4")
        with pytest.raises(cb.KernelFault, match=r"\b1123\b"):
            gather[500, 1](x, where)
        assert np.array_equal(x, where < 500)


def test_a_fault_reaches_only_the_thread_that_caused_it(cpu):
    def work(thread):
        faults = 0
        with cpu:
            for _ in range(300):
                try:
                    add[64 + thread % 2, 1](np.zeros(64, "i4"), 1)
                except cb.KernelFault:
                    faults += 1
        return faults

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(work, range(4))) == [0, 300, 0, 300]


def test_a_launch_works_when_no_thread_can_be_started(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("can't start new thread")

    monkeypatch.setenv("CUBELET_THREADS", "4")
    monkeypatch.setattr(pool, "start_new_thread", refuse)
    x = np.zeros(100, "i4")
    with CpuDevice():
        add[100, 1](x, 2)
    assert (x == 2).all()


def test_large_shared_arrays_are_each_threads_own(cpu):
    @cb.kernel
    def reverse(x):
        s = cb.shared(50_000, cb.i32)
        for i in range(cb.UNIT_POS, len(s), cb.CUBE_DIM):
            s[i] = x[cb.CUBE_POS, i]
        cb.sync_cube()
        for i in range(cb.UNIT_POS, len(s), cb.CUBE_DIM):
            x[cb.CUBE_POS, i] = s[len(s) - 1 - i]

    x = np.arange(40 * 50_000, dtype="i4").reshape(40, -1)
    expected = x[:, ::-1].copy()
    reverse[40, 64](x)
    assert np.array_equal(x, expected)
