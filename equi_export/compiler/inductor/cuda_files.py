"""The headers and the driver library that the C++ of a CUDA package is built with.

Inductor expects a whole CUDA toolkit. Many machines have only the driver and torch's wheels, which hold nearly enough.
"""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import torch
from torch.utils import cpp_extension

from equi_export.kernels.cpp.compiler import compiler_command, on_search_path
from equi_export.package.errors import ExportError
from equi_export.torch_private.inductor import with_cuda_home

# What torch's headers for a package include.
_HEADERS = ("cuda.h", "cuda_runtime.h", "cuda_bf16.h", "cuda_fp16.h", "cuda_fp8.h")


def check_headers() -> None:
    """Raise now, and say what to install, if a compile would fail later for want of a header."""
    folders = _include_folders()
    source = "".join(f"#include <{name}>\n" for name in _HEADERS)
    command = [*compiler_command(), *(f"-I{folder}" for folder in folders), "-x", "c++", "-M", "-"]
    done = subprocess.run(command, input=source, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode or not folders:
        cause = next((line for line in done.stderr.splitlines() if "error" in line), "none were found")
        raise ExportError(
            f"an export for cuda needs CUDA's headers ({cause}). Run `pip install {_wheels_with_headers()}`, "
            "or set CUDA_HOME to a whole CUDA toolkit"
        )
    if not Path(sysconfig.get_path("include", "posix_prefix"), "Python.h").is_file():
        raise ExportError(
            "an export for cuda needs Python's headers, because Triton compiles its launcher. Install them "
            "(`apt install python3-dev` or `dnf install python3-devel`)"
        )


@contextlib.contextmanager
def standing_in_for_a_toolkit(link_folder: Path) -> Iterator[None]:
    """Within the block, Inductor finds CUDA's files without a toolkit. A link to the driver goes in `link_folder`."""
    with contextlib.ExitStack() as changes:
        if torch.version.cuda:
            _link_to_the_driver(link_folder)
            changes.enter_context(on_search_path("LIBRARY_PATH", [link_folder]))
            if not _has_toolkit() and (folders := _include_folders()):
                changes.enter_context(with_cuda_home(folders[0].parent))
                # Inductor takes one folder of CUDA's headers, and wheels may have put them in several.
                changes.enter_context(on_search_path("CPATH", folders[1:]))
        yield


def _link_to_the_driver(folder: Path) -> None:
    """The linker asks for libcuda.so, and a container or a driver's own package often has only libcuda.so.1."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:  # there is no GPU, so this export is for the CPU
        return
    if loaded := re.search(r"/.*/libcuda\.so[.\d]*$", Path("/proc/self/maps").read_text(errors="replace"), re.M):
        (folder / "libcuda.so").symlink_to(loaded[0])


def _has_toolkit() -> bool:
    home = cpp_extension.CUDA_HOME
    return bool(home) and all(Path(f"{home}/include/{name}").is_file() for name in (*_HEADERS, "crt/host_defines.h"))


def _include_folders() -> list[Path]:
    """Return the toolkit's folder of headers and, if that is incomplete, first those of NVIDIA's wheels."""
    toolkit = [Path(cpp_extension.CUDA_HOME, "include")] if cpp_extension.CUDA_HOME else []
    if _has_toolkit():
        return toolkit
    major, _ = _cuda_release()
    wheels = [f"cu{major}"] if major > 12 else ["cuda_runtime", "cuda_nvcc", "cuda_cccl"]
    folders = (Path(site, "nvidia", wheel, "include").absolute() for wheel in wheels for site in sys.path)
    return [folder for folder in dict.fromkeys([*folders, *toolkit]) if os.path.isdir(folder)]


def _wheels_with_headers() -> str:
    major, minor = _cuda_release()
    parts = ["runtime", "crt", "cccl"] if major > 12 else [f"{part}-cu{major}" for part in ("runtime", "nvcc", "cccl")]
    return " ".join(f"nvidia-cuda-{part}~={major}.{minor}.0" for part in parts)


def _cuda_release() -> tuple[int, int]:
    if not torch.version.cuda:
        raise ExportError("an export for cuda needs a build of torch for NVIDIA's CUDA, and this is another")
    major, minor = torch.version.cuda.split(".")[:2]
    return int(major), int(minor)
