"""What a package needs of the machine, and whether this one has it."""

import contextlib
import os
import platform
import re
import shlex
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from equi_export.package.errors import PackageError
from equi_export.package.manifest import Manifest, extra_outputs_of

# The instruction sets that -march=native lets a compiler use, by their names in /proc/cpuinfo.
_INSTRUCTION_SETS = re.compile(r"avx.*|s?sse.*|fma4?|f16c|bmi\d|abm|popcnt|movbe|gfni|asimd.*|sve.*|bf16|i8mm|atomics")

_V2 = ("popcnt", "sse", "sse2", "sse4_1", "sse4_2", "ssse3")
_V3 = (*_V2, "abm", "avx", "avx2", "bmi1", "bmi2", "f16c", "fma", "movbe")
CPU_LEVELS = {
    "x86-64-v2": _V2,
    "x86-64-v3": _V3,
    "x86-64-v4": (*_V3, "avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"),
}


def cpu_features() -> list[str]:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"^(?:flags|Features)\s*:(.*)$", cpuinfo.read_text() if cpuinfo.exists() else "", re.MULTILINE)
    return sorted(filter(_INSTRUCTION_SETS.fullmatch, found[1].split())) if found else []


def on_device(device: torch.device) -> contextlib.AbstractContextManager[object]:
    """Make a GPU the current one for a block."""
    return torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext()


@contextlib.contextmanager
def full_precision() -> Iterator[None]:
    """Multiply float32 matrices in float32, even if the process has allowed TF32 or bfloat16.

    torch has an old setting for all backends and a new one for each, and refuses to read them where they disagree.
    """
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    of_each = [one.fp32_precision for one in backends]
    for one in backends:
        one.fp32_precision = "ieee"
    of_all = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(of_all)
        for one, precision in zip(backends, of_each):
            one.fp32_precision = "none"  # "none" inherits torch's global setting, as the backend may have done
            if one.fp32_precision != precision:
                one.fp32_precision = precision


def forbids_running(folder: str) -> bool:
    return bool(os.statvfs(folder).f_flag & os.ST_NOEXEC)


def requirements(device: torch.device, cpu_arch: str = "native") -> Manifest:
    capability = torch.cuda.get_device_capability(device) if device.type == "cuda" else None
    return {
        "torch": str(torch.__version__),
        "platform": f"{platform.system()}-{platform.machine()}",
        "cpu_arch": cpu_arch,
        "cpu_features": sorted(CPU_LEVELS.get(cpu_arch) or cpu_features()),
        "device": device.type,
        "gpu_architecture": "sm_{}{}".format(*capability) if capability else None,
    }


def _release(version: str) -> list[int]:
    return list(map(int, version.split(".")[:2]))


def is_from_another_torch(manifest: Manifest) -> bool:
    return _release(manifest["torch"]) != _release(torch.__version__)


def refusal(path: Path, manifest: Manifest, device: torch.device, cause: str) -> PackageError:
    """Return the error for a package that cannot run here, with the command that builds it again."""
    words = ["equi-export", "compile", "MODEL", "-o", path.name, "--device", device.type, "--dtype", manifest["dtype"]]
    if head := manifest.get("head"):
        words += ["--head", head]
    if outputs := extra_outputs_of(manifest):
        words += ["--outputs", ",".join(outputs)]
    if tables := manifest.get("tables"):
        words += ["--tabulate", *(["--elements", ",".join(map(str, manifest["elements"]))] * (tables["pairs"] > 1))]
    elif manifest["kind"] == "potential":
        words += ["--no-tabulate"]
    return PackageError(f"{path} {cause}. Build it again on this machine: {shlex.join(words)}")


def mismatch(manifest: Manifest, device: torch.device) -> str | None:
    """Say what this machine lacks, in words that complete "the package ...". None: it lacks nothing."""
    if manifest["device"] != device.type:
        return f"was built for {manifest['device']}, not {device.type}"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "needs a CUDA GPU, and torch finds none"
    here = requirements(device)
    # A newer torch keeps the C interface that a package calls, and a known answer shows whether that is enough.
    may_be_tried = "known_answer" in manifest and _release(manifest["torch"]) < _release(here["torch"])
    if is_from_another_torch(manifest) and not may_be_tried:
        return f"was built with torch {manifest['torch']}, and this is torch {here['torch']}"
    platforms, gpus = (manifest["platform"], here["platform"]), (manifest["gpu_architecture"], here["gpu_architecture"])
    for needed, found in (platforms, gpus):
        if needed != found:
            return f"was built for {needed}, and this is {found}"
    if missing := sorted(set(manifest["cpu_features"]) - set(here["cpu_features"])):
        return f"needs CPU features that this machine lacks ({', '.join(missing)})"
    return None
