"""A rehearsal compiles launches without making them."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb
from cubelet import host
from cubelet.devices.device import CompilingDevice
from cubelet.runtime.rehearsals import rehearsing
from cubelet.targets.cuda import nvrtc
from cubelet.targets.cuda.target import stored
from launch_counts import calls


def fill(x, value: cb.Comptime):
    x[cb.ABSOLUTE_POS] = value


def test_nothing_runs_and_nothing_is_left_to_compile(device, monkeypatch):
    kernel, x = cb.kernel(fill), cb.zeros(4)
    kernel.over(4)(x, 1)
    with rehearsing():
        for value in 2, 3, 2:
            kernel.over(4)(x, value)
    assert x.numpy().tolist() == [1] * 4
    compiled = calls(monkeypatch, device, "_program")
    kernel.over(4)(x, 3)
    assert x.numpy().tolist() == [3] * 4 and not compiled


class Shelf(CompilingDevice):
    """It keeps the code that a card would load."""

    def __init__(self):
        super().__init__("shelf", "no card", stored("cuda-sm90"), None)
        self.loaded = []

    def _sync(self):
        pass

    def _load(self, artifact):
        self.loaded.append(artifact.code)


def test_nvrtc_compiles_two_kernels_at_once(monkeypatch):
    meeting, to_cubin = threading.Barrier(2, timeout=60), nvrtc.to_cubin

    def together(*arguments, **keywords):
        meeting.wait()
        return to_cubin(*arguments, **keywords)

    monkeypatch.setattr(nvrtc, "to_cubin", together)
    monkeypatch.setattr(host, "processors", lambda: 2)
    kernel, x = cb.kernel(fill), np.zeros(4, "f4")
    with Shelf() as shelf, rehearsing():
        for value in 71, 72, 71:
            kernel.over(4)(x, value)
    assert len(set(shelf.loaded)) == 2 and all(b"\x7fELF" in code for code in shelf.loaded)


def test_an_error_in_another_thread_is_raised(monkeypatch):
    def refuse(*arguments, **keywords):
        raise cb.CompileError("NVRTC refused")

    monkeypatch.setattr(nvrtc, "to_cubin", refuse)
    with pytest.raises(cb.CompileError, match="NVRTC refused"), Shelf(), rehearsing():
        cb.kernel(fill).over(4)(np.zeros(4, "f4"), 73)


def test_a_table_is_not_kept_from_a_rehearsal():
    x = np.random.default_rng(0).random(6007, "f4")
    with rehearsing():
        cb.ops.rfft(x)
    np.testing.assert_allclose(cb.ops.rfft(x), np.fft.rfft(x), atol=5e-3)


def test_a_read_ends_it():
    x, read = cb.zeros(4), []
    with rehearsing():
        cb.kernel(fill).over(4)(x, 5)
        read.append(x.numpy())
    assert not read and not x.numpy().any()


def test_it_does_without_threads_once_python_is_ending(monkeypatch):
    def refuse(*arguments):
        raise RuntimeError("cannot schedule new futures after interpreter shutdown")

    monkeypatch.setattr(ThreadPoolExecutor, "submit", refuse)
    with Shelf() as shelf, rehearsing():
        cb.kernel(fill).over(4)(np.zeros(4, "f4"), 74)
    assert len(shelf.loaded) == 1


def test_ctrl_c_does_not_wait_for_the_compiler_and_leaves_launches_working(monkeypatch):
    started, allowed, ended = (threading.Event() for _ in range(3))
    to_cubin = nvrtc.to_cubin

    def slowly(*arguments, **keywords):
        started.set()
        allowed.wait(60)
        ended.set()
        return to_cubin(*arguments, **keywords)

    monkeypatch.setattr(nvrtc, "to_cubin", slowly)
    kernel, x, shelf = cb.kernel(fill), np.zeros(4, "f4"), Shelf()
    with pytest.raises(KeyboardInterrupt), shelf, rehearsing():
        kernel.over(4)(x, 75)
        started.wait(60)
        raise KeyboardInterrupt
    assert started.is_set() and not ended.is_set()
    allowed.set()
    with shelf, rehearsing():
        kernel.over(4)(x, 75)
    with cb.device("cpu"):
        kernel.over(4)(x, 75)
    assert len(shelf.loaded) == 1 and x.tolist() == [75] * 4


# Another thread is rehearsing, and its compiler has started and waits for `allowed`.
UNDER_WAY = """
    import signal, threading
    from runtime.test_rehearsals import Shelf, fill, nvrtc, rehearsing

    started, allowed, to_cubin = threading.Event(), threading.Event(), nvrtc.to_cubin

    def slowly(*arguments, **keywords):
        started.set()
        allowed.wait()
        return to_cubin(*arguments, **keywords)

    def rehearse(value):
        with Shelf() as shelf, rehearsing():
            for k in value, value + 1:
                cb.kernel(fill).over(4)(np.zeros(4, "f4"), k)
        print(len(shelf.loaded), flush=True)

    nvrtc.to_cubin = slowly
    (thread := threading.Thread(target=rehearse, args=(80,))).start()
    started.wait()
"""


@pytest.fixture
def under_way(python, tmp_path):
    environment = {"PYTHONPATH": Path(__file__).parent.parent, "CUBELET_CACHE_DIR": tmp_path / "c"}
    return lambda script: python(UNDER_WAY + script, **environment).split()


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_during_one_launches_and_exits(under_way):
    script = """
    if not (pid := os.fork()):
        signal.alarm(120)
        cb.kernel(fill).over(4)(x := np.zeros(4, "i4"), 5)
        sys.exit(int(x.sum()))
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]), flush=True)
    allowed.set()
    """
    assert under_way(script) == ["20", "2"]


def test_one_that_is_under_way_at_the_exit_is_finished(under_way):
    script = """
    import concurrent.futures.thread, time

    def allow_at_exit():
        # Python first waits for the compiler's threads, and they take no more work from then on.
        while not concurrent.futures.thread._shutdown:
            time.sleep(0.01)
        allowed.set()

    threading.Thread(target=allow_at_exit).start()
    """
    assert under_way(script) == ["2"]
