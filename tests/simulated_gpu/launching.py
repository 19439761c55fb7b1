"""Sends each launch of a Triton kernel to the evaluator, whether Python makes it or a package's C++."""

import ctypes
import functools
import hashlib
import json
import math
import os
import threading
import traceback
import types
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import triton
from torch._inductor import config
from torch._inductor.codegen.wrapper import PythonWrapperCodegen
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.nvidia import driver
from triton.runtime.cache import get_cache_manager

from tests.simulated_gpu import evaluator, runtime, sass, ttir

_LAUNCH_FAILED = 719  # CUDA's code for it
_LARGEST_GRID = (2**31 - 1, 65535, 65535)
_REAL_TUNER = {name: getattr(CachingAutotuner, name) for name in ("__init__", "autotune_to_one_config")}


def _kept_file(cubin):
    """Where Triton's record of a compiled kernel is kept, for any process that loads a package with that cubin."""
    return runtime.FOLDER / "kernels" / f"{hashlib.sha256(cubin).hexdigest()}.json"


@functools.cache
def kernel_of(cubin):
    kept = json.loads(_kept_file(cubin).read_text())
    kernel = ttir.parse(kept["ir"])
    kernel.cubin, kernel.warps, kernel.shared_bytes = cubin, kept["warps"], kept["shared_bytes"]
    return kernel


def _launch(kernel, grid, arguments):
    runtime.check_context()
    if any(size > most for size, most in zip(grid, _LARGEST_GRID)):
        raise RuntimeError(f"CUDA error: invalid argument: {kernel.name} has a grid of {grid}")
    for activity in runtime.RECORDINGS:
        activity.triton_launches.append((kernel, arguments))
    evaluator.run(kernel, grid, arguments)


class _Launcher:
    def __init__(self, source, metadata):
        files = get_cache_manager(metadata.hash).get_group(f"{source.name[:150]}.json")
        cubin, code = (
            next(Path(path).read_bytes() for name, path in files.items() if name.endswith(suffix))
            for suffix in (".cubin", ".ttir")
        )
        kept = {"ir": code.decode(), "warps": metadata.num_warps, "shared_bytes": metadata.shared}
        (partial := runtime.FOLDER / f"{threading.get_native_id()}.partial").write_text(json.dumps(kept))
        partial.replace(_kept_file(cubin))
        self.kernel, self.kinds = kernel_of(cubin), list(source.signature.values())

    def __call__(self, x, y, z, _stream, _function, _packed, _metadata, _enter_hook, _exit_hook, *arguments):
        passed = [value for value, kind in zip(arguments, self.kinds, strict=True) if kind != "constexpr"]
        if any(torch.is_tensor(value) and not value.is_cuda for value in passed):
            raise ValueError(f"{self.kernel.name} was given a tensor on the CPU")
        _launch(self.kernel, (x, y, z), [value.data_ptr() if torch.is_tensor(value) else value for value in passed])


@ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, *[ctypes.c_uint] * 3, ctypes.POINTER(ctypes.c_void_p))
def _launch_from_package(path, x, y, z, pointers):
    try:
        kernel = kernel_of(Path(os.fsdecode(path)).read_bytes())
        arguments = [
            np.frombuffer(ctypes.string_at(pointers[i], kind.dtype.itemsize), kind.dtype).item()
            for i, kind in enumerate(kernel.types)
        ]
        _launch(kernel, (x, y, z), arguments)
    except Exception as error:
        traceback.print_exc()
        return runtime.ASSERTION_FAILED if isinstance(error, runtime.DeviceAssertionError) else _LAUNCH_FAILED
    return 0


def _load_binary(_name, cubin, *_):
    """Return a module, a function, its registers, its words of stack, and the most threads that it can have."""
    usage = sass.usage_of(cubin)
    return 1, 1, usage["registers"], usage["spilled_bytes"] // 4, 1024


class _Driver(driver.CudaDriver):
    def __init__(self):
        driver.GPUDriver.__init__(self)
        self.launcher_cls = _Launcher
        self.utils = types.SimpleNamespace(
            load_binary=_load_binary,
            unload_module=lambda _: None,
            get_device_properties=lambda _: {"max_shared_mem": 227 << 10, "multiprocessor_count": 132},
        )


def _keep_first_configuration(autotuner, *_, **__):
    autotuner.launchers = autotuner.launchers[:1]


def _with_lightest_configuration(initialise):
    """Of those that a real GPU would time for a pointwise kernel, keep the one with the least work a thread."""

    def entries(one):
        return math.prod(size for name, size in one.kwargs.items() if name.endswith("BLOCK")) / one.num_warps

    def lighter(autotuner, *args, configs, heuristic_type, **kwargs):
        kept = [min(configs, key=entries)] if heuristic_type.name == "POINTWISE" else configs
        initialise(autotuner, *args, configs=kept, heuristic_type=heuristic_type, **kwargs)

    return lighter


def _with_short_loops(run):
    """In the data that Inductor makes up, one atom has all the edges, and its loop over them would take minutes."""

    def shortened(*args, **kwargs):
        with mock.patch.object(evaluator, "most_trips", 2):
            return run(*args, **kwargs)

    return shortened


def as_on_a_real_gpu():
    """Within the block, Inductor compiles every configuration of a kernel and times them."""
    return mock.patch.multiple(CachingAutotuner, **_REAL_TUNER)


def take_over_launches():
    (runtime.FOLDER / "kernels").mkdir(exist_ok=True)
    triton.runtime.driver.set_active(_Driver())
    hook = ctypes.c_void_p.in_dll(runtime.load(), "run_kernel")
    hook.value = ctypes.cast(_launch_from_package, ctypes.c_void_p).value
    # Inductor's choices by timing would mean nothing here, and its own launcher would go round Triton's driver.
    CachingAutotuner.autotune_to_one_config = _keep_first_configuration
    CachingAutotuner.__init__ = _with_lightest_configuration(CachingAutotuner.__init__)
    os.environ.setdefault("EQUI_EXPORT_TUNING_SECONDS", "0")
    config.use_static_cuda_launcher = False
    config.force_shape_pad = True  # a real GPU pads a product if that is faster, so here every one is padded
    config.compile_threads = 1
    launch_all = PythonWrapperCodegen.generate_and_run_autotune_block
    PythonWrapperCodegen.generate_and_run_autotune_block = _with_short_loops(launch_all)
