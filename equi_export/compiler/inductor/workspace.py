"""The state of the process during an export, and the temporary folders in which it compiles."""

import contextlib
import functools
import os
import shlex
import shutil
import tempfile
import threading
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import torch

from equi_export.compiler.inductor.cpu_arch import check_cpu_arch
from equi_export.compiler.inductor.cuda_files import standing_in_for_a_toolkit
from equi_export.kernels.cpp.compiler import missing_compiler
from equi_export.package.errors import ExportError
from equi_export.package.machine import forbids_running, full_precision
from equi_export.potentials.model_files import without_script_warnings
from equi_export.torch_private.inductor import cache_dir, config

_FULL = ("No space left on device", "Disk quota exceeded")
_NEARLY_FULL_BYTES = 2**24
# Tracing and Inductor both keep state in the process.
_ONE_AT_A_TIME = threading.Lock()


@contextlib.contextmanager
def workspace(cpu_arch: str = "native") -> Iterator[Path]:
    """Yield a scratch folder. The block keeps the caller's random state, and ignores their grad mode and precision."""
    if complaint := missing_compiler():
        raise ExportError(f"an export needs a compiler, but {complaint}")
    check_cpu_arch(cpu_arch)
    with (
        _ONE_AT_A_TIME,
        torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []),
        torch.inference_mode(False),
        torch.no_grad(),
        full_precision(),
        without_script_warnings(),
        _scratch_folder() as scratch,
    ):
        yield scratch


@contextlib.contextmanager
def _scratch_folder() -> Iterator[Path]:
    """A failure that comes from a folder names it, and the variable that chooses another."""
    folders = {"TMPDIR": tempfile.gettempdir(), "TORCHINDUCTOR_CACHE_DIR": cache_dir()}
    for variable, folder in folders.items():
        if forbids_running(folder):
            raise ExportError(f"an export runs code in {folder}, which is mounted noexec. Set {variable} to another")
    try:
        with (
            _under_plain_names(folders),
            tempfile.TemporaryDirectory(prefix="equi_export-") as scratch,
            standing_in_for_a_toolkit(Path(scratch)),
        ):
            yield Path(scratch)
    except Exception as error:
        free = {variable: shutil.disk_usage(folder).free for variable, folder in folders.items()}
        fullest = min(free, key=free.__getitem__)
        if free[fullest] < _NEARLY_FULL_BYTES or any(words in str(error) for words in _FULL):
            raise ExportError(
                f"an export needs some hundred MB in {folders[fullest]}, which is full. Free some, or set {fullest} to "
                "another folder"
            ) from error
        raise


@contextlib.contextmanager
def _under_plain_names(folders: dict[str, str]) -> Iterator[None]:
    """Inductor puts paths into its commands unquoted, so it cannot take one with a space or a quote in it."""
    if all(shlex.quote(folder) == folder for folder in folders.values()):
        yield
        return
    names = {variable: _plain_name(folder) for variable, folder in folders.items()}
    # Inductor chose the folder for its precompiled headers when it was imported.
    without_headers = config.patch({"aot_inductor.precompile_headers": False})
    with mock.patch.dict(os.environ, names), mock.patch.object(tempfile, "tempdir", names["TMPDIR"]), without_headers:
        yield


@functools.cache
def _plain_name(folder: str) -> str:
    """Return another path to `folder`. It stays valid, since Inductor remembers paths from one compile to the next."""
    return f"/proc/{os.getpid()}/fd/{os.open(folder, os.O_RDONLY)}"
