"""Building for a level of the x86-64 instruction set, not for this machine's CPU."""

import platform
import shlex
from pathlib import Path
from typing import Any

from equi_export.kernels.cpp.compiler import compiler_command, vector_bytes
from equi_export.package.errors import ExportError
from equi_export.package.machine import CPU_LEVELS, cpu_features
from equi_export.torch_private.inductor import HAS_MARCH_OPTION


def check_cpu_arch(arch: str) -> None:
    if arch == "native":
        return
    known = ["native", *(CPU_LEVELS if platform.machine() == "x86_64" else ())]
    if arch not in known:
        raise ValueError(f"cpu_arch must be one of {', '.join(known)}, got {arch!r}")
    if missing := sorted(set(CPU_LEVELS[arch]) - set(cpu_features())):
        raise ExportError(
            f"a package for {arch} has to be built where it can run, and this CPU lacks {', '.join(missing)}"
        )


def inductor_options(arch: str, folder: Path) -> dict[str, Any]:
    if arch == "native":
        return {}
    # Inductor has vector code for 256 and 512 bits, and takes any other width to mean none.
    options: dict[str, Any] = {"cpp.simdlen": 8 * vector_bytes(arch)}
    if HAS_MARCH_OPTION:
        return {**options, "cpp.march": arch}
    # torch 2.11 always passes -march=native, and the last such flag wins.
    wrapper = folder / Path(compiler_command()[0]).name
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(compiler_command())} "$@" -march={arch}\n')
    wrapper.chmod(0o700)
    # Each export has its own wrapper, and would get its own precompiled headers.
    return {**options, "cpp.cxx": (None, str(wrapper)), "aot_inductor.precompile_headers": False}
