"""Ctrl-C ends a compilation or a launch, and everything works afterwards."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb
from cubelet.targets import apart
from cubelet.targets.cuda import nvrtc
from cubelet.targets.cuda.target import stored
from cubelet.targets.llvm.machine import Machine

pytestmark = pytest.mark.skipif(os.name != "posix", reason="sends signals")

# `state` is [has started, may end, has ended].
PRELUDE = """
    import signal, threading, time

    # A shell has its background jobs ignore the signal.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.alarm(240)

    def ctrl_c_once(ready, then=lambda: None):
        def press():
            while not ready():
                time.sleep(0.005)
            os.kill(os.getpid(), signal.SIGINT)
            then()

        threading.Thread(target=press, daemon=True).start()

    def is_interrupted(work):
        try:
            work()
        except KeyboardInterrupt:
            return True
        return False

    @cb.kernel
    def waits(state):
        cb.atomic_store(state, 0, 1)
        while cb.atomic_load(state, 1) == 0:
            pass
        cb.atomic_store(state, 2, 1)

    def works(n=4096):
        state = np.array([0, 1, 0], "i4")
        waits.over(n)(state)
        return state.tolist() == [1, 1, 1]
"""


@pytest.mark.parametrize("threads", [1, 3])
def test_each_kind_of_endless_cpu_launch_is_stopped(python, threads):
    script = """
    @cb.kernel
    def counts(state, n):
        cb.atomic_store(state, 0, 1)
        for _ in range(n):
            state[2] += 1

    @cb.kernel
    def nests(state, n):
        cb.atomic_store(state, 0, 1)
        for _ in range(n):
            for _ in range(1000):
                for _ in range(1000):
                    state[2] += 1

    @cb.kernel
    def meets(state):
        large = cb.shared(50_000, cb.i32)
        cb.atomic_store(state, 0, 1)
        while state[1] == 0:
            large[cb.UNIT_POS] = 1
            cb.sync_cube()
            state[2] = large[0]

    @cb.kernel
    def brief(state):
        cb.atomic_store(state, 0, 1)

    for launch, *more in [
        (waits.over(1),), (waits[1000, 64],), (counts.over(1), 2**60), (nests.over(64), 2**29),
        (meets[7, 64],), (brief.over(2**60),), (brief[2**50, 64],),
    ]:
        state = np.zeros(3, "i4")
        ctrl_c_once(lambda: state[0])
        print(is_interrupted(lambda: launch(state, *more)) and works())
        # As a notebook does for each cell.
        signal.signal(signal.SIGINT, signal.default_int_handler)
    """
    assert python(PRELUDE + script, CUBELET_THREADS=threads).split() == ["True"] * 7


def test_an_endless_launch_on_check_is_stopped(python):
    script = """
    @cb.kernel
    def counts(state):
        while True:
            state[0] += 1

    state = np.zeros(3, "i4")
    ctrl_c_once(lambda: state[0])
    print(is_interrupted(lambda: counts.over(1)(state)), works())
    """
    assert python(PRELUDE + script, CUBELET_DEVICE="check") == "True True"


def test_a_launch_runs_to_its_end_if_the_program_handles_the_signal(python):
    script = """
    assert works()
    handled, state = [], np.zeros(3, "i4")
    signal.signal(signal.SIGINT, lambda *_: handled.append(1))
    ctrl_c_once(lambda: state[0], then=lambda: (time.sleep(0.1), state.put(1, 1)))
    waits.over(1)(state)
    print(state[2], handled)
    """
    assert python(PRELUDE + script) == "1 [1]"


def test_another_threads_launch_runs_to_its_end(python):
    script = """
    mine, theirs = np.zeros((2, 3), "i4")
    thread = threading.Thread(target=waits.over(1), args=(theirs,))
    thread.start()
    ctrl_c_once(lambda: mine[0] and theirs[0])
    print(is_interrupted(lambda: waits.over(1)(mine)))
    time.sleep(0.1)
    theirs[1] = 1
    thread.join()
    print(mine[2], theirs[2])
    """
    assert python(PRELUDE + script).split() == ["True", "0", "1"]


def test_a_forked_child_can_be_stopped(python):
    script = """
    assert works()
    if not (pid := os.fork()):
        signal.alarm(120)
        state = np.zeros(3, "i4")
        ctrl_c_once(lambda: state[0])
        os._exit(7 if is_interrupted(lambda: waits.over(64)(state)) and works() else 1)
    print(os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))
    """
    assert python(PRELUDE + script) == "7"


def test_a_long_run_of_the_front_end_is_stopped(python):
    script = """
    def slow(k):
        os.environ["STARTED"] = "1"
        return time.sleep(0.1) or k

    @cb.kernel
    def unrolls(x, n: cb.Comptime):
        for k in cb.unroll(range(n)):
            x[0] += slow(k)

    x = np.zeros(1, "i4")
    ctrl_c_once(lambda: "STARTED" in os.environ)
    print(is_interrupted(lambda: unrolls.over(1)(x, 10_000)))
    (thread := threading.Thread(target=unrolls.over(1), args=(x, 3))).start()
    thread.join()
    print(x[0])
    """
    assert python(PRELUDE + script).split() == ["True", "3"]


def test_a_long_run_of_a_native_compiler_is_killed(python):
    python.write(
        """
        import ctypes, pathlib

        def endless(text):
            pathlib.Path("started").write_text(str(os.getpid()))
            mutex = ctypes.create_string_buffer(256)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        """,
        "compiler.py",
    )
    script = """
    import compiler, contextlib
    from cubelet.targets.apart import interruptible

    ctrl_c_once(lambda: os.path.exists("started") and os.path.getsize("started"))
    print(is_interrupted(lambda: interruptible(compiler.endless, " " * 2**20)))
    with open("started") as file, contextlib.suppress(ChildProcessError):
        os.waitpid(int(file.read()), 0)
    print(works())
    """
    assert python(PRELUDE + script).split() == ["True", "True"]


@cb.kernel
def fill(x, value: cb.Comptime):
    x[cb.ABSOLUTE_POS] = value


def cpu_result(value):
    with cb.device("cpu"):
        fill.over(3)(x := np.zeros(3, "i4"), value)
    return x.tolist()


def test_llvm_compiles_a_large_kernel_in_another_process(monkeypatch):
    assert cpu_result(8100) == [8100] * 3
    monkeypatch.setattr(apart, "_LARGE", 0)
    monkeypatch.setattr(Machine, "assemble", None)
    assert cpu_result(8101) == [8101] * 3


def test_nvrtc_compiles_a_large_kernel_in_another_process(monkeypatch):
    target, compiled = stored("cuda-sm90"), []
    monkeypatch.setattr(apart, "_LARGE", 0)
    monkeypatch.setattr(nvrtc, "_pin_lines", None)
    monkeypatch.setattr(type(target), "code", lambda _, f: compiled.append(target.compile(f)))
    fill.over(3).compile(np.zeros(3, "i4"), 1, target="cuda-sm90")
    assert b"\x7fELF" in compiled[0].code


def refuse(*arguments, **keywords):
    raise PermissionError


@pytest.mark.parametrize(
    ("value", "spoil"),
    [
        (8102, (subprocess, "run", refuse)),
        (8103, (apart, "_PROGRAM", "raise SystemExit(1)")),
        (8104, (sys, "executable", None)),
    ],
)
def test_a_large_kernel_compiles_here_if_no_other_process_can(monkeypatch, value, spoil):
    monkeypatch.setattr(apart, "_LARGE", 0)
    monkeypatch.setattr(*spoil)
    assert cpu_result(value) == [value] * 3


def test_ctrl_c_waits_for_llvmlite_to_return(python):
    script = """
    import llvmlite.binding.ffi as ffi

    assert works()
    detach, inside = ffi.ObjectRef.detach, []

    def pressed(self):
        # Here the object has been freed, and does not know it yet.
        if not inside:
            inside.append("entered")
            signal.raise_signal(signal.SIGINT)
            inside.append("left")
        detach(self)

    @cb.kernel
    def new(x):
        x[0] = 5

    ffi.ObjectRef.detach, x = pressed, np.zeros(1, "i4")
    print(is_interrupted(lambda: new.over(1)(x)), *inside)
    new.over(1)(x)
    print(x[0])
    """
    output = python(PRELUDE + script, CUBELET_CACHE_DIR=python.folder / "cache")
    assert output.split() == ["True", "entered", "left", "5"]


# An exception at any place could spoil a device for later tests, so these get a process each.
EVERYWHERE = """
    import gc, itertools, threading
    from interruptions import Interruption

    def everywhere(attempt, most):
        for _ in range(4):
            attempt(counted := Interruption(0))
        places = range(1, counted.passed, -(-counted.passed // most))
        for place in places:
            attempt(Interruption(place))
        print(len(places))
"""


@pytest.fixture
def attempts(device, python):
    """How many times a script interrupted its work."""
    tests = str(Path(__file__).parent.parent)
    environment = {"CUBELET_DEVICE": device.name, "PYTHONPATH": tests}
    return lambda script: int(python(EVERYWHERE + script, **environment))


@pytest.mark.sampled
def test_a_first_launch_can_be_made_again_wherever_it_was_stopped(attempts):
    script = """
    def fill(x, value: cb.Comptime):
        x[cb.ABSOLUTE_POS] = value

    def attempt(interruption, values=itertools.count(9000)):
        x, value, launch = np.zeros(3, "i4"), next(values), cb.kernel(fill).over(3)
        interruption.run(lambda: launch(x, value))
        assert gc.isenabled(), interruption.where
        # Another thread would wait for any lock that is still held.
        (thread := threading.Thread(target=launch, args=(x, value), daemon=True)).start()
        thread.join(120)
        assert x.tolist() == [value] * 3, interruption.where

    everywhere(attempt, 15)
    """
    assert attempts(script) > 10


@pytest.mark.sampled
def test_arrays_are_right_or_say_so_wherever_their_work_was_stopped(attempts):
    script = """
    def right_or_cut_short(array, *allowed):
        try:
            return array.numpy().tolist() in allowed
        except cb.DeviceError as error:
            return "cut short by KeyboardInterrupt" in error.message

    def attempt(interruption):
        x = cb.asarray(np.arange(3, dtype="f4"), copy=True)
        before, made = x * 3, []

        def work():
            made.append(cb.array.concat([x + 1, x]))
            x[:1] = 9.0
            made[0].numpy()

        interruption.run(work)
        assert (cb.array.ones(2) * 2).numpy().tolist() == [2, 2], interruption.where
        assert right_or_cut_short(before, [0, 3, 6]), interruption.where
        assert right_or_cut_short(x, [0, 1, 2], [9, 1, 2]), interruption.where
        assert all(right_or_cut_short(y, [1, 2, 3, 0, 1, 2]) for y in made), interruption.where

    everywhere(attempt, 1000 if cb.device().name == "cpu" else 100)
    """
    assert attempts(script) > 50


def test_a_gpu_works_after_a_wait_for_it_was_stopped(device, python):
    script = """
    import gc

    @cb.kernel
    def churn(x, turns):
        v = x[cb.ABSOLUTE_POS]
        for _ in range(turns):
            v = (v * v + 7) % 1009
        x[cb.ABSOLUTE_POS] = v

    def read_for_ever():
        while True:
            churn.over(len(x))(x, 2000)
            reading.append(1)
            x.numpy()

    x = cb.asarray(np.arange(1 << 16, dtype="i4") % 1009)
    churn.over(len(x))(x, 0)
    for _ in range(4):
        reading = []
        ctrl_c_once(lambda: len(reading) > 1)
        stopped = is_interrupted(read_for_ever)
        gc.collect()
        churn.over(3)(y := cb.asarray(np.arange(3, dtype="i4")), 1)
        print(stopped and y.numpy().tolist() == [7, 8, 11])
    """
    if device._memory is None:
        pytest.skip("its launches are not waited for")
    assert python(PRELUDE + script, CUBELET_DEVICE=device.name).split() == ["True"] * 4


def test_a_device_works_after_ctrl_c_just_inside_a_condition(device, python):
    script = """
    x, enter = cb.asarray(np.arange(3, dtype="i4")), threading.Condition.__enter__

    def pressed(self):
        # Here the lock is taken, and nothing will release it.
        taken = enter(self)
        if sys._getframe(1).f_code.co_name == "wait" and threading.get_ident() == main:
            raise KeyboardInterrupt
        return taken

    import sys

    main, threading.Condition.__enter__ = threading.get_ident(), pressed
    for _ in range(20):
        is_interrupted(x.numpy)
    threading.Condition.__enter__ = enter
    print(*x.numpy())
    """
    assert python(PRELUDE + script, CUBELET_DEVICE=device.name) == "0 1 2"
