"""Which files of a cache are ours to drop, when each was last used, and which a live process needs.

Each entry has an empty *marker* of the same name in the ledger's folder, whose time is that of its last use. A file
without one is never dropped. A process holds an entry by a shared lock on one byte of a lock file, which ends with it.
"""

import contextlib
import fcntl
import functools
import glob
import os
import threading
import zlib
from collections import Counter
from pathlib import Path

_LEDGER = ".equi_export-ledger"
_HELD: Counter[Path] = Counter()  # the locks of a process do not keep out its own threads
_TURN = threading.RLock()


def _marker(path: Path) -> Path:
    return path.parent / _LEDGER / path.name


@functools.cache
def _lock_file(folder: Path) -> int:
    """It is never closed, since that would end all of this process's locks in it."""
    return os.open(folder / f"{_LEDGER}.lock", os.O_RDWR | os.O_CREAT, 0o600)


def _lock(path: Path, how: int) -> bool:
    """Return whether it worked. On a file system without locks it never does, so nothing is dropped there."""
    try:
        fcntl.lockf(_lock_file(path.parent), how, 1, zlib.crc32(os.fsencode(path.name)) >> 1)
    except OSError:
        return False
    return True


def is_entry(path: Path) -> bool:
    return os.path.exists(_marker(path))


def enter(path: Path) -> None:
    """Record that we are about to write this file, which the caller holds."""
    _marker(path).parent.mkdir(mode=0o700, exist_ok=True)
    _marker(path).touch()


def mark_used(path: Path) -> None:
    """Record a use, and hold the entry until this process ends or calls `release`. Call it before reading the entry."""
    path = path.resolve()
    with _TURN:
        _HELD[path] += 1
        _lock(path, fcntl.LOCK_SH)
    with contextlib.suppress(OSError):  # it has not been written yet
        os.utime(_marker(path))


def release(path: Path) -> None:
    """Undo the hold of one `mark_used` or `publish`."""
    path = path.resolve()
    with _TURN:
        _HELD[path] -= 1
        if _HELD[path] <= 0:
            del _HELD[path]
            _lock(path, fcntl.LOCK_UN)


def keep_for_good(path: Path) -> None:
    """Take an entry out of the ledger, because something that outlives this process names it."""
    if is_entry(path):
        _marker(path).unlink(missing_ok=True)


def trim(folder: Path, limit: float) -> None:
    """Drop the least recently used entries that nobody holds, until at most `limit` bytes are left."""
    entries = []
    for marker in (folder / _LEDGER).glob("*"):
        with contextlib.suppress(FileNotFoundError):  # another process is trimming too
            path = folder.resolve() / marker.name
            entries.append((marker.stat().st_mtime_ns, path, path.stat().st_size if path.exists() else 0))
    excess = sum(size for _, _, size in entries) - limit
    for _, path, size in sorted(entries):
        if excess > 0 and _drop(path):
            excess -= size


def _drop(path: Path) -> bool:
    with _TURN:
        if path in _HELD or not _lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB):
            return False
        try:
            if is_entry(path):
                half_written = path.parent.glob(f".{glob.escape(path.name)}.*.partial")  # by a process that was killed
                for file in (path, *half_written, _marker(path)):
                    file.unlink(missing_ok=True)
        finally:
            _lock(path, fcntl.LOCK_UN)
        return True


def _hold_again() -> None:
    """A forked worker has its parent's packages, but not its locks."""
    for path in list(_HELD):
        _lock(path, fcntl.LOCK_SH)
    _TURN.release()


os.register_at_fork(before=_TURN.acquire, after_in_parent=_TURN.release, after_in_child=_hold_again)
