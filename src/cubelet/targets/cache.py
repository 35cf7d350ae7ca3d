"""The disk cache of compiled code.

An entry's key covers all that the code depends on, Cubelet's own source included, so no entry
is ever stale. The cache is disposable: one that is damaged, unreadable or full is only slower.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import re
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from cubelet.targets.target import Artifact

_MAGIC = b"cubelet cache 1\n"
# Each of the sixteen folders keeps to its share, so that trimming reads few entries.
_FOLDER_BYTES = (256 << 20) // 16
_FOLDER_ENTRIES = 1024
# An entry's name, or that of one being written.
_ENTRY = re.compile(r"[0-9a-f]{64}(\.\d+\.\d+)?\.kernel")


@dataclass(frozen=True)
class Usage:
    entries: int
    nbytes: int


@functools.cache
def _compiler_hash() -> bytes:
    digest, package = hashlib.sha256(), os.path.dirname(os.path.dirname(__file__))
    for folder, folders, names in os.walk(package):
        folders[:] = sorted(name for name in folders if name != "__pycache__")
        # An editor's lock is a hidden link to nothing.
        for name in sorted(name for name in names if not name.startswith(".")):
            with open(os.path.join(folder, name), "rb", buffering=0) as stream:
                digest.update(stream.read())
    if archive := getattr(getattr(__spec__, "loader", None), "archive", None):
        digest.update(Path(archive).read_bytes())
    return digest.digest()


# Taken now, so that it describes the code that was imported even if the package is upgraded later.
_compiler_hash()


def key(*parts: str) -> str:
    return hashlib.sha256(_compiler_hash() + "\0".join(parts).encode()).hexdigest()


def directory() -> Path:
    return Path(os.environ.get("CUBELET_CACHE_DIR") or platformdirs.user_cache_dir("cubelet"))


def _path(key: str) -> Path:
    return directory() / key[0] / f"{key}.kernel"


def has(key: str) -> bool:
    return os.path.exists(_path(key))


def fetch(key: str, make: Callable[[], Artifact]) -> Artifact:
    """The stored artifact, or else the one that `make` gives, which is then stored."""
    artifact = _read(path := _path(key))
    if artifact is None:
        artifact = make()
        with contextlib.suppress(OSError):
            _write(path, artifact)
            _trim(path.parent)
    return artifact


def usage() -> Usage:
    sizes = [size for _, size in _entries()]
    return Usage(len(sizes), sum(sizes))


def clear() -> Usage:
    """Remove every entry, and say how much that was. Other files in the folder stay."""
    entries = list(_entries())
    for path, _ in entries:
        path.unlink(missing_ok=True)
    return Usage(len(entries), sum(size for _, size in entries))


def _entries() -> Iterator[tuple[Path, int]]:
    """Each entry and its size. Another process may remove one at any time."""
    for path in directory().glob("[0-9a-f]/*.kernel"):
        if _ENTRY.fullmatch(path.name) and path.is_file():
            with contextlib.suppress(FileNotFoundError):
                yield path, path.stat().st_size


def _checksum(path: Path, payload: bytes) -> bytes:
    return _MAGIC + hashlib.sha256(path.name.encode() + payload).digest()


def _read(path: Path) -> Artifact | None:
    try:
        content = path.read_bytes()
    except OSError:
        return None
    split = len(_MAGIC) + hashlib.sha256().digest_size
    if content[:split] != _checksum(path, content[split:]):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    header, _, blobs = content[split:].partition(b"\n")
    size, facts = json.loads(header)
    return Artifact(blobs[:size], facts, blobs[size:])


def _write(path: Path, artifact: Artifact) -> None:
    header = json.dumps([len(artifact.code), artifact.facts]).encode()
    payload = b"".join((header, b"\n", artifact.code, artifact.tables))
    path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    partial = path.with_name(f"{path.stem}.{os.getpid()}.{threading.get_ident()}.kernel")
    try:
        partial.write_bytes(_checksum(path, payload) + payload)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _trim(folder: Path) -> None:
    """Remove the entries that were used longest ago. Other files are not ours to touch."""
    entries = [
        (entry.stat(), entry.path) for entry in os.scandir(folder) if _ENTRY.fullmatch(entry.name)
    ]
    total = 0
    for count, (status, path) in enumerate(sorted(entries, key=lambda entry: -entry[0].st_mtime)):
        total += status.st_size
        if count and (total > _FOLDER_BYTES or count >= _FOLDER_ENTRIES):
            os.unlink(path)
