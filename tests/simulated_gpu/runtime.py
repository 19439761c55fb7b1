"""Loads runtime.cpp ahead of the real CUDA libraries, and keeps count of what the device is asked to do."""

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import importlib.util
import os
import subprocess
from pathlib import Path

import filelock

from tests.simulated_gpu import VARIABLE

FOLDER = Path(os.environ[VARIABLE])
TORCH = Path(importlib.util.find_spec("torch").origin).parent
ASSERTION_FAILED = 710  # CUDA's code for it


def load_library(source, name, *flags):
    """Compile a C++ file of this folder, once, and make its symbols win over those of libraries loaded later."""
    source = Path(__file__).with_name(source)
    path = FOLDER / hashlib.sha256(source.read_bytes()).hexdigest()[:16] / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        if not path.exists():
            subprocess.run(["g++", "-std=c++20", "-shared", "-fPIC", source, "-o", path, *flags], check=True)
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


@functools.cache
def load():
    # torch's wheels hold CUDA's headers, so no toolkit is needed.
    home = os.environ["CUDA_HOME"] = str(TORCH.with_name("nvidia") / "cu13")
    library = load_library("runtime.cpp", "libcuda.so", f"-I{home}/include", "-O1", "-Wl,-soname,libcuda.so.1")
    library.is_allocated.argtypes, library.is_allocated.restype = [ctypes.c_uint64] * 2, ctypes.c_bool
    os.environ["LIBRARY_PATH"] = os.pathsep.join([str(Path(library._name).parent), os.environ.get("LIBRARY_PATH", "")])
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"  # so that the end of each tensor is known
    return library


def _waits():
    return ctypes.c_int64.in_dll(load(), "waits")


def _context_error():
    return ctypes.c_int.in_dll(load(), "context_error")


class DeviceAssertionError(RuntimeError):
    pass


def fail_assertion(message):
    _context_error().value = ASSERTION_FAILED
    raise DeviceAssertionError(f"CUDA error: device-side assert triggered: {message}")


def check_context():
    if _context_error().value:
        fail_assertion("an earlier assertion ended the context")


def gpus_used():
    """Those that a package has launched a kernel on."""
    return [gpu for gpu in range(2) if ctypes.c_int.in_dll(load(), "gpus_used").value >> gpu & 1]


def count_wait():
    _waits().value += 1


@dataclasses.dataclass
class Activity:
    triton_launches: list = dataclasses.field(default_factory=list)  # each a `ttir.Function` and its arguments
    aten_launches: list = dataclasses.field(default_factory=list)  # by name
    uploaded_bytes: int = 0
    waits: int = 0


RECORDINGS = []


@contextlib.contextmanager
def recording():
    """Yields the `Activity` of the device during the block."""
    RECORDINGS.append(activity := Activity())
    before = _waits().value
    try:
        yield activity
    finally:
        activity.waits = _waits().value - before
        RECORDINGS.pop()
