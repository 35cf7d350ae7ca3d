"""Threads, processes and forks that use Cubelet at once."""

import os

import pytest

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")

KERNEL = """
    import threading

    @cb.kernel
    def fill(x, k: cb.Comptime):
        x[cb.ABSOLUTE_POS] = cb.ABSOLUTE_POS * k

    def right(k, n=300_000):
        x = np.zeros(n, "i4")
        fill.over(n)(x, k)
        return bool((x == np.arange(n) * k).all())

    def in_child(function):
        '''The exit status of a fork that calls the function, or is killed if that hangs.'''
        if not (pid := os.fork()):
            try:
                import signal
                signal.alarm(120)
                os._exit(0 if function() else 1)
            finally:
                os._exit(2)
        return os.waitpid(pid, 0)[1]
"""


@pytest.mark.sampled
def test_eight_threads_start_on_an_empty_cache(device, python, tmp_path):
    script = """
    from concurrent.futures import ThreadPoolExecutor

    start = threading.Barrier(8)

    def work(thread):
        start.wait()
        return all(right(k) for k in (1, 2, 3 + thread % 2, 1))

    sys.setswitchinterval(1e-5)
    with ThreadPoolExecutor(8) as pool:
        print(sum(pool.map(work, range(8))), sys.getrecursionlimit())
    """
    environment = {"CUBELET_DEVICE": device.name, "CUBELET_CACHE_DIR": tmp_path / "cache"}
    assert python(KERNEL + script, **environment) == "8 1000"


@pytest.mark.sampled
def test_eight_processes_start_on_an_empty_cache(device, python, tmp_path):
    script = python.write(KERNEL + "\n    print(right(1) and right(2))")
    environment = {"CUBELET_DEVICE": device.name, "CUBELET_CACHE_DIR": tmp_path / "cache"}
    processes = [python.start(script, **environment) for _ in range(8)]
    assert [python.output(process) for process in processes] == ["True"] * 8
    assert all(path.name.count(".") == 1 for path in (tmp_path / "cache").rglob("*.kernel"))


@needs_fork
def test_a_forked_child_runs_old_and_new_kernels_on_the_cpu(python):
    script = """
    print(right(1), in_child(lambda: right(1) and right(2) and not in_child(lambda: right(3))))
    print(right(1))
    """
    assert python(KERNEL + script, CUBELET_THREADS=3).split() == ["True", "0", "True"]


@needs_fork
def test_a_fork_while_another_thread_compiles_and_launches_works(python, tmp_path):
    script = """
    done = threading.Event()

    def churn():
        k = 100
        while not done.is_set():
            assert right(k := k + 1)

    assert right(1)
    thread = threading.Thread(target=churn)
    thread.start()
    print(sum(in_child(lambda: right(k)) for k in range(2, 22)))
    done.set()
    thread.join()
    """
    assert python(KERNEL + script, CUBELET_THREADS=2, CUBELET_CACHE_DIR=tmp_path / "cache") == "0"


@needs_fork
@pytest.mark.parametrize(
    "lock", ["cubelet.lang.frontend._stack_lock", "llvmlite.binding.ffi.lib._lock"]
)
def test_a_fork_while_another_thread_holds_a_compilers_lock_works(python, lock):
    script = f"""
    import time, cubelet, llvmlite.binding
    held = threading.Event()

    def hold():
        with {lock}:
            held.set()
            time.sleep(0.3)

    assert right(1)
    threading.Thread(target=hold).start()
    held.wait()
    print(in_child(lambda: right(2)))
    """
    assert python(KERNEL + script) == "0"


@needs_fork
def test_a_forked_child_is_told_to_spawn_on_vulkan(vulkan, python):
    script = """
    def refused(action):
        try:
            action()
        except cb.DeviceError as error:
            return "spawn" in str(error)

    def child():
        actions = [lambda: right(1), lambda: right(2), lambda: fill.over(4)(x, 1), x.numpy]
        told = all(map(refused, [*actions, lambda: cb.zeros(1), x.device.sync]))
        with cb.device("cpu"):
            return told and right(1)

    x = cb.zeros(4, cb.i32)
    fill.over(4)(x, 1)
    print(right(1), in_child(child), right(1), x.numpy())
    """
    assert python(KERNEL + script, CUBELET_DEVICE="vulkan") == "True 0 True [0 1 2 3]"


def test_kernels_and_arrays_can_be_sent_to_a_spawned_process(python):
    script = """
    import multiprocessing

    def work(kernel, x):
        kernel.over(3)(x, 2)
        return x

    if __name__ == "__main__":
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            print(pool.apply(work, (fill, cb.zeros(3, cb.i32))).numpy())
    """
    assert python(KERNEL + script) == "[0 2 4]"


@pytest.mark.sampled
@pytest.mark.parametrize(
    "work", ["right(1)", "right(k := k + 1)", "(cb.zeros(9) + 1).numpy().all()"]
)
def test_a_process_exits_while_a_daemon_thread_works(device, python, work):
    script = f"""
    def forever(k=1):
        while {work}:
            started.set()

    started = threading.Event()
    threading.Thread(target=forever, daemon=True).start()
    print(started.wait(120))
    """
    assert python(KERNEL + script, CUBELET_THREADS=3, CUBELET_DEVICE=device.name) == "True"


def test_a_process_exits_while_a_daemon_thread_is_in_an_endless_launch(python):
    script = """
    import time

    @cb.kernel
    def endless(started):
        while True:
            cb.atomic_store(started, 0, 1)

    started = np.zeros(1, "i4")
    threading.Thread(target=endless[8, 8], args=(started,), daemon=True).start()
    while not started[0]:
        time.sleep(0.01)
    print("leaving")
    """
    assert python(KERNEL + script, CUBELET_THREADS=3) == "leaving"


@pytest.mark.sampled
def test_a_process_exits_quietly_with_launches_queued_and_arrays_pending(device, python):
    script = """
    x = cb.zeros(100_000, cb.i32)
    with cb.Stream():
        for _ in range(50):
            fill.over(len(x))(x, 1)
    pending = cb.array.sum(x * 2)
    sys.exit(7)
    """
    done = python.finish(python.start(python.write(KERNEL + script), CUBELET_DEVICE=device.name))
    assert (done.returncode, done.stderr) == (7, "")


@needs_fork
def test_a_child_forked_during_another_threads_compilation_collects_garbage(python):
    script = """
    import gc
    from cubelet.runtime.compiling import compilation

    def compile_slowly():
        with compilation():
            meeting.wait()
            meeting.wait()

    meeting = threading.Barrier(2)
    threading.Thread(target=compile_slowly).start()
    meeting.wait()
    print(gc.isenabled(), in_child(lambda: right(2) and gc.isenabled()))
    meeting.wait()
    """
    assert python(KERNEL + script) == "False 0"


@needs_fork
def test_a_fork_while_another_thread_computes_arrays_keeps_those_that_are_pending(python):
    script = """
    def churn():
        while not done.is_set():
            theirs[0] = cb.array.arange(4) * 3
            started.set()
            (theirs[0] + 1).numpy()

    def child():
        return (mine + theirs[0]).numpy().tolist() == [0, 5, 10, 15]

    started, done, theirs = threading.Event(), threading.Event(), [None]
    (thread := threading.Thread(target=churn)).start()
    started.wait()
    mine = cb.array.arange(4) * 2
    print(sum(in_child(child) for _ in range(8)), child())
    done.set()
    thread.join()
    """
    assert python(KERNEL + script) == "0 True"


@needs_fork
def test_an_array_pending_on_vulkan_spoils_none_on_a_forked_childs_cpu(vulkan, python):
    script = """
    def child():
        y = cb.array.ones(2, device="cpu") * 3
        if y.numpy().tolist() == [3, 3]:
            try:
                pending.numpy()
            except cb.DeviceError as error:
                return "spawn" in str(error)

    pending = cb.zeros(2) + 1
    print(in_child(child), pending.numpy())
    """
    assert python(KERNEL + script, CUBELET_DEVICE="vulkan") == "0 [1. 1.]"
