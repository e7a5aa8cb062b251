"""Compiled kernels on disk, safe to share between processes, versions and machines.

An entry's name is a hash of all that shaped it, this package's source included, so nothing stale is ever found. It is
written under a temporary name and renamed, and starts with a checksum, so nothing torn is ever loaded. Entries are
code, so a folder that another user could write to is not used. Any failure costs a compilation and nothing more.
When the entries outgrow `MOST_BYTES`, those that were used longest ago are removed.
"""

import hashlib
import os
import re
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import platformdirs

from convjit.counts import round_up
from convjit.version import __version__

MOST_BYTES = 64 << 20

_CHECKSUM_BYTES = 32
_BLOCK_BYTES = 4096  # what a file system gives even a short file
_OUR_FILES = re.compile(r"[0-9a-f]{40}|convjit-\w+\.part")  # the folder may hold other things
_room: dict[Path, int] = {}  # how much this process may write to a folder before it looks at its size again

# Taken at import: by the first compilation, an upgrade may have replaced the files under the running code.
_SOURCES = sorted(path for path in Path(__file__).parent.rglob("*") if path.suffix in (".py", ".cu", ".cuh"))
_SOURCE_DIGEST = hashlib.sha256(b"\0".join(path.read_bytes() for path in _SOURCES)).hexdigest()


def entry_name(*ingredients: object) -> str:
    """The name of what the compiler makes from `ingredients`, whose reprs must say all about them."""
    return hashlib.sha256(repr((__version__, _SOURCE_DIGEST, ingredients)).encode()).hexdigest()[:40]


def read(name: str) -> bytes | None:
    with suppress(OSError), (_folder() / name).open("rb") as file:
        if _is_private(os.fstat(file.fileno())):
            checksum, payload = file.read(_CHECKSUM_BYTES), file.read()
            if checksum == _checksum(name, payload):
                return payload
    return None


def write(name: str, payload: bytes) -> None:
    with suppress(OSError):
        folder = _folder()
        descriptor, temporary = tempfile.mkstemp(dir=folder, prefix="convjit-", suffix=".part")
        try:
            with open(descriptor, "wb") as file:
                file.write(_checksum(name, payload) + payload)
            os.replace(temporary, folder / name)
        finally:
            Path(temporary).unlink(missing_ok=True)
        _room[folder] = _room.get(folder, 0) - round_up(_CHECKSUM_BYTES + len(payload), _BLOCK_BYTES)
        if _room[folder] < 0:
            _room[folder] = MOST_BYTES // 4
            _prune(folder, MOST_BYTES - _room[folder])


def _prune(folder: Path, most_bytes: int) -> None:
    entries = []
    for path in folder.iterdir():
        if _OUR_FILES.fullmatch(path.name):
            with suppress(FileNotFoundError):  # another process is pruning too
                status = path.stat()
                entries.append((max(status.st_atime, status.st_mtime), round_up(status.st_size, _BLOCK_BYTES), path))
    for _, nbytes, path in sorted(entries, reverse=True):
        most_bytes -= nbytes
        if most_bytes < 0:
            path.unlink(missing_ok=True)


def _folder() -> Path:
    folder = Path(os.environ.get("CONVJIT_CACHE_DIR") or platformdirs.user_cache_dir("convjit"))
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    if not _is_private(folder.stat()):
        raise PermissionError(f"other users can write to {folder}")
    return folder


def _is_private(status: os.stat_result) -> bool:
    if os.name == "nt":  # mode bits say nothing there; the profile's access list guards the folder
        return True
    return status.st_uid == os.geteuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)


def _checksum(name: str, payload: bytes) -> bytes:
    return hashlib.sha256(name.encode() + payload).digest()
