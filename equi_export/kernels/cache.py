"""The user's cache of kernels and packages, which has a size and drops what was least recently used.

Call `mark_used(path)` before looking for an entry, and `publish(path, content)` to write one. Both keep it from being
dropped for as long as this process lives, or until as many calls of `release(path)`.
"""

import atexit
import functools
import math
import os
import shutil
import tempfile
import warnings
from pathlib import Path

from equi_export.files import replacing
from equi_export.ledger import enter, mark_used, release, trim

__all__ = ["cache_directory", "mark_used", "publish", "release", "size_limit"]

_DEFAULT_GB = "5"


def size_limit() -> float:
    """The cache's size in bytes, from `$EQUI_EXPORT_CACHE_GB`."""
    text = os.environ.get("EQUI_EXPORT_CACHE_GB") or _DEFAULT_GB
    try:
        gigabytes = float(text)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise ValueError(f"EQUI_EXPORT_CACHE_GB must be a number of gigabytes, such as 5 or 0.5, got {text!r}")
    return gigabytes * 1e9


def cache_directory() -> Path:
    """`$EQUI_EXPORT_CACHE`, or `equi_export` in the user's cache folder."""
    size_limit()  # a bad value is refused before anything is compiled
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return _usable(Path(os.environ.get("EQUI_EXPORT_CACHE") or Path(home, "equi_export")).absolute())


@functools.cache
def _usable(folder: Path) -> Path:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = folder.stat()
        # Its files are loaded as code, so nobody else may be able to write there.
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise PermissionError("other users can write to it")
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        warnings.warn(
            f"equi_export cannot keep kernels in {folder} ({error}), so this process compiles its own. "
            "Set EQUI_EXPORT_CACHE to a private, writable folder.",
            stacklevel=2,
        )
        folder = Path(tempfile.mkdtemp(prefix="equi_export-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


def publish(path: Path, content: bytes) -> None:
    """Write an entry so that other processes see all of it or none, and trim the cache to its size."""
    mark_used(path)
    enter(path)
    with replacing(path) as scratch:
        scratch.touch(mode=0o600)  # it is loaded as code, so the umask must not let others write to it
        scratch.write_bytes(content)
    trim(path.parent, size_limit())
