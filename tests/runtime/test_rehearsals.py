"""A rehearsal compiles launches without making them."""

import threading
from concurrent.futures import ThreadPoolExecutor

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
