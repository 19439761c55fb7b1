"""The user's cache of generated kernels."""

import atexit
import functools
import os
import shutil
import tempfile
import warnings
from pathlib import Path

from equi_export.files import replacing


def cache_directory() -> Path:
    """`$EQUI_EXPORT_CACHE`, or `equi_export` in the user's cache folder."""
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
    """Write an entry so that other processes see all of it or none."""
    with replacing(path) as scratch:
        scratch.touch(mode=0o600)  # it is loaded as code, so the umask must not let others write to it
        scratch.write_bytes(content)
