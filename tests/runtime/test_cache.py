"""The disk cache saves compiling, and can never give a wrong answer or stop a launch."""

import dataclasses
import errno
import itertools
import os
import platform
import shutil
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest

import cubelet as cb
from cubelet.targets import cache
from cubelet.targets.llvm.machine import host_machine
from cubelet.targets.llvm.target import CpuTarget
from cubelet.targets.target import Artifact

ARTIFACT = Artifact(b"code\n\0", {"grain": 8}, b"\ntables")
KEY = cache.key("some", "kernel")
# Prints a result, and how many times the target compiled.
COUNTING = """
    from middle import outer

    target, compiled = type(cb.device()._target), []
    original = target.compile
    target.compile = lambda *arguments: (compiled.append(1), original(*arguments))[1]

    @cb.kernel
    def apply(x):
        x[0] = outer(x[0])

    x = np.array([2], "i4")
    apply.over(1)(x)
    print(x[0], len(compiled))
"""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits")


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUBELET_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.fixture
def counting(python, folder):
    """Runs `COUNTING` on the CPU after some other statements, and gives the process."""
    python.write("@cb.func\ndef outer(x): return x * 3", "middle.py")
    numbers = itertools.count()

    def start(first="", **environment):
        script = python.write(first + COUNTING, f"script{next(numbers)}.py")
        return python.start(script, PYTHONDONTWRITEBYTECODE=1, **environment)

    return start


def is_hit(key=KEY):
    made = []
    assert cache.fetch(key, lambda: (made.append(1), ARTIFACT)[1]) == ARTIFACT
    return not made


@pytest.mark.usefixtures("compiled")
@pytest.mark.sampled
def test_a_rerun_compiles_nothing_until_a_deep_helper_is_edited(device, python, folder):
    python.write("import deep\n@cb.func\ndef outer(x): return deep.scale(x)", "middle.py")
    deep = python.folder / python.write("@cb.func\ndef scale(x): return x * 3", "deep.py")
    environment = {"CUBELET_DEVICE": device.name, "PYTHONDONTWRITEBYTECODE": ""}
    assert python(COUNTING, **environment) == "6 1"
    assert python(COUNTING, **environment) == "6 0"
    before = deep.stat()
    deep.write_text(deep.read_text().replace("x * 3", "x * 5"))
    os.utime(deep, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert python(COUNTING, **environment) == "10 1"
    for entry in entries(folder):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert python(COUNTING, **environment) == "10 1"


def test_kernels_that_share_code_report_their_own_lines(device):
    text = "@cb.kernel\ndef poke(x):\n    x[3] = 1"
    for blank in range(3):
        with pytest.raises(cb.KernelFault, match=f":{3 + blank}, in poke"):
            cb.from_source("\n" * blank + text).over(1)(np.zeros(1))


def test_an_entry_is_stored_where_the_environment_says(folder):
    assert (is_hit(), is_hit()) == (False, True)
    assert len(entries(folder)) == 1


def test_a_key_covers_its_parts_and_the_compiler(monkeypatch):
    assert len({KEY, cache.key("somek", "ernel"), cache.key("some", "other")}) == 3
    monkeypatch.setattr(cache, "_compiler_hash", lambda: b"another release")
    assert cache.key("some", "kernel") != KEY


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:20],
        lambda data: data[:-1],
        lambda data: data + b"\0",
        lambda data: data.replace(b"code", b"cone"),
        lambda data: data.replace(b": 8}", b": 9}"),
        lambda data: bytes(len(data)),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_replaced(folder, damage):
    is_hit()
    (entry,) = entries(folder)
    entry.write_bytes(damage(entry.read_bytes()))
    assert (is_hit(), is_hit()) == (False, True)


def test_an_entry_under_another_name_is_a_miss(folder):
    is_hit()
    (entry,) = entries(folder)
    other = KEY[0] + "0" * 63
    entry.rename(entry.with_stem(other))
    assert not is_hit(other)


@pytest.mark.parametrize("code", [errno.EROFS, errno.EACCES, errno.ENOSPC])
def test_a_cache_that_cannot_be_written_is_still_read(folder, monkeypatch, code):
    def refuse(*arguments, **keywords):
        raise OSError(code, os.strerror(code))

    is_hit()
    # Permissions would not stop a test that runs as root.
    monkeypatch.setattr(Path, "write_bytes", refuse)
    monkeypatch.setattr(os, "utime", refuse)
    assert (is_hit(), is_hit(cache.key("new")), is_hit(cache.key("new"))) == (True, False, False)
    assert len(entries(folder)) == 1


def test_a_launch_works_when_the_cache_is_not_a_folder(device, folder):
    @cb.kernel
    def uncached(x):
        x[0] = 7

    folder.write_text("in the way")
    x = np.zeros(1, "i4")
    uncached.over(1)(x)
    assert x[0] == 7
    assert folder.read_text() == "in the way"


@pytest.mark.parametrize(("limit", "value"), [("_FOLDER_ENTRIES", 3), ("_FOLDER_BYTES", 280)])
def test_the_cache_is_bounded_and_drops_what_was_used_longest_ago(
    folder, monkeypatch, limit, value
):
    monkeypatch.setattr(cache, limit, value)
    keys = [f"a{k:063}" for k in range(4)]
    for age, key in enumerate(keys[:3]):
        is_hit(key)
        os.utime(folder / "a" / f"{key}.kernel", (0, time.time() - 1000 + age))
    (folder / "a" / "notes.kernel").write_text("not Cubelet's" * 100)
    assert is_hit(keys[0])
    is_hit(keys[3])
    assert [entry.stem for entry in entries(folder)] == [keys[0], *keys[2:], "notes"]


@needs_linux
def test_a_read_only_cache_serves_what_it_has_and_stays_as_it_is(python, counting, folder):
    as_any_user = """
    import ctypes

    # Without its capabilities, root too is bound by permissions.
    header, none = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
    assert ctypes.CDLL(None).capset(header, none) == 0
    assert not os.access(os.environ["CUBELET_CACHE_DIR"], os.W_OK, effective_ids=True)
    """
    assert python.output(counting()) == "6 1"
    before = entries(folder)
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o555)
    assert python.output(counting(as_any_user)) == "6 0"
    python.write("@cb.func\ndef outer(x): return x * 50", "middle.py")
    assert python.output(counting(as_any_user)) == "100 1"
    assert entries(folder) == before


# No file can grow past 100 bytes.
NO_ROOM = """
    import resource, signal

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
"""


@needs_linux
def test_a_write_that_runs_out_of_room_leaves_nothing_behind(python, counting, folder):
    assert python.output(counting(NO_ROOM)) == "6 1"
    assert folder.exists() and not entries(folder)


@needs_linux
def test_processes_killed_while_writing_harm_no_other(python, counting, folder):
    fatally = NO_ROOM + "    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)\n"
    killed = [python.finish(process) for process in [counting(fatally), counting(fatally)]]
    assert [done.returncode for done in killed] == [-signal.SIGXFSZ] * 2
    assert [entry.stat().st_size for entry in entries(folder)] == [100, 100]
    assert [python.output(counting()) for _ in range(2)] == ["6 1", "6 0"]
    cache.clear()
    assert not entries(folder)


def test_two_versions_of_cubelet_share_a_folder_and_no_code(python, counting):
    other = shutil.copytree(Path(cb.__file__).parent, python.folder / "other" / "cubelet")
    with (other / "std" / "bits.py").open("a") as file:
        file.write("# Another release.\n")
    versions = [{}, {"PYTHONPATH": other.parent}, {}]
    assert [python.output(counting(**version)) for version in versions] == ["6 1", "6 1", "6 0"]


def test_two_zipped_versions_share_no_code(python, counting):
    package = python.folder / "other" / "cubelet"
    shutil.copytree(Path(cb.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
    first = shutil.make_archive(python.folder / "first", "zip", package.parent)
    with (package / "std" / "bits.py").open("a") as file:
        file.write("# Another release.\n")
    second = shutil.make_archive(python.folder / "second", "zip", package.parent)
    found = [python.output(counting(PYTHONPATH=archive)) for archive in (first, second, first)]
    assert found == ["6 1", "6 1", "6 0"]


@pytest.mark.skipif(os.name != "posix", reason="makes a link")
def test_an_editors_lock_in_the_package_changes_nothing(python, counting):
    other = shutil.copytree(Path(cb.__file__).parent, python.folder / "other" / "cubelet")
    (other / ".#errors.py").symlink_to("nowhere")
    versions = [{}, {"PYTHONPATH": other.parent}]
    assert [python.output(counting(**version)) for version in versions] == ["6 1", "6 0"]


@pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="names x86's levels")
def test_two_processors_share_a_folder_and_no_code(python, counting):
    outputs = [python.output(counting(CUBELET_CPU=level)) for level in ("", "sse4", "")]
    assert outputs == ["6 1", "6 1", "6 0"]


def test_a_processors_key_covers_its_system_its_model_and_its_features():
    machine = host_machine()
    others = [dataclasses.replace(machine, **{name: "x"}) for name in ("triple", "cpu", "features")]
    assert len({CpuTarget(each).key for each in (machine, *others)}) == 4
