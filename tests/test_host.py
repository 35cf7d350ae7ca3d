"""What Cubelet reads from the operating system and the interpreter."""

import ctypes
import math
import os
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from cubelet import host


@pytest.mark.parametrize(
    ("files", "quota"),
    [
        ({}, math.inf),
        ({"cpu.max": "max 100000"}, math.inf),
        ({"cpu.max": "150000 100000"}, 1.5),
        ({"cpu.max": "garbage"}, math.inf),
        ({"cpu.max": "100000 0"}, math.inf),
        ({"a/b/cpu.max": "400000 100000", "a/cpu.max": "200000 100000"}, 2),
        ({"other/cpu.max": "100000 100000"}, math.inf),
        ({"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"}, 0.5),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, math.inf),
        ({"cpu/a/b/cpu.cfs_quota_us": "300000", "cpu/a/b/cpu.cfs_period_us": "100000"}, 3),
    ],
)
def test_the_quota_is_the_least_of_the_processs_control_groups(tmp_path, files, quota):
    for name, text in {**files, "own": "0::/a/b\n"}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host._cgroup_quota(tmp_path, tmp_path / "own") == quota


@pytest.mark.parametrize(("quota", "count"), [(math.inf, 5), (2.5, 3), (0.1, 1), (64, 5)])
def test_processors_respect_affinity_and_the_quota(monkeypatch, quota, count):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0, 2, 4, 6, 8}, raising=False)
    monkeypatch.setattr(host, "_cgroup_quota", lambda: quota)
    assert host.processors() == count


def test_an_arrays_address_is_read_from_its_struct():
    words, x = host.array_words(), np.zeros((4, 4))
    for view in (x, x[1:], x[::-1, 2], x[3, 3, ...]):
        assert words[id(view) >> 3] == view.ctypes.data


def test_the_watcher_follows_an_environment_variable(monkeypatch):
    watch, seen = host.environment_watcher("SOME_SETTING"), []
    for value in ("a", "b", "a"):
        monkeypatch.setenv("SOME_SETTING", value)
        seen.append(watch())
    monkeypatch.delenv("SOME_SETTING")
    assert seen[0] == seen[2] != seen[1]
    assert watch() not in seen


def test_c_functions_are_found():
    assert ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(host.c_function("abs"))(-3) == 3
    assert ctypes.PYFUNCTYPE(ctypes.c_int)(host.c_function("Py_IsInitialized"))() == 1


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_waits_for_a_back_end_to_finish():
    held, finished = threading.Event(), threading.Event()

    def work():
        with host.back_end_lock:
            held.set()
            finished.wait(0.1)
            finished.set()

    thread = threading.Thread(target=work)
    thread.start()
    held.wait()
    if not (pid := os.fork()):
        os._exit(0 if finished.is_set() and host.back_end_lock.acquire(blocking=False) else 1)
    thread.join()
    assert os.waitpid(pid, 0)[1] == 0


@pytest.mark.parametrize(
    ("name", "text", "lowers"),
    [
        ("memory.max", "4096\n", True),
        ("memory/memory.limit_in_bytes", "4096\n", True),
        ("memory.max", "max\n", False),
    ],
)
def test_memory_is_the_machines_or_the_containers(tmp_path, name, text, lowers):
    whole = host.memory_bytes(tmp_path)
    (tmp_path / "memory").mkdir()
    (tmp_path / name).write_text(text)
    assert whole > 1 << 28
    assert host.memory_bytes(tmp_path) == (4096 if lowers else whole)


def test_no_other_module_depends_on_the_system():
    marks = re.compile(
        r"sys\.platform|os\.name\b|import (platform|fcntl|resource|pwd|termios|msvcrt)\b"
        r"|os\.(fork|register_at_fork|sysconf|sched_|gete?uid|uname)|CDLL\(None|\bc_u?long\b"
        r"|\"/(proc|sys|dev|tmp|usr)\b|\.(so|dll|dylib)\b[.\d]*\""
    )
    package = Path(host.__file__).parents[1]
    found = [path for path in package.rglob("*.py") if marks.search(path.read_text("utf-8"))]
    assert found == [Path(host.__file__)]
