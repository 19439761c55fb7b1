"""Which backend evaluates a polynomial."""

import contextlib
import functools
import threading
import warnings
from collections.abc import Iterator

import torch

from equi_export.kernels.cpp.compiler import CompilerError, missing_compiler
from equi_export.kernels.triton.source import missing_triton
from equi_export.torch_private.tracing import get_proxy_mode

BACKENDS = ("aten", "cpp", "triton")


class _Choice(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None


_choice = _Choice()


@contextlib.contextmanager
def backend(name: str) -> Iterator[None]:
    """Choose the kernels of the layers that this thread calls in the block, and of their backward passes.

    Args:
        name: "cpp", the default on a CPU, "triton", the default on a GPU, or "aten" for plain torch ops.

    Example:
        >>> with equi_export.backend("aten"):
        ...     harmonics = equi_export.SphericalHarmonics([0, 1])(torch.ones(1, 3))
    """
    if name not in BACKENDS:
        raise ValueError(f"unknown backend {name!r}: choose from {', '.join(BACKENDS)}")
    previous, _choice.name = _choice.name, name
    try:
        yield
    finally:
        _choice.name = previous


def chosen_backend() -> str | None:
    """The name given to the innermost `backend` block, if there is one."""
    return _choice.name


def default_backend(device_type: str) -> str:
    return {"cpu": "cpp", "cuda": "triton"}.get(device_type, "aten")


def select(device_type: str) -> str:
    if _choice.name is not None:
        if _choice.name != "aten":
            require_backend(_choice.name, device_type)
        return _choice.name
    name = default_backend(device_type)
    if name == "cpp" and _traced_by_others():
        return "aten"
    return name if _available(name, device_type) else "aten"


def _traced_by_others() -> bool:
    """Whether the graph being recorded may leave this process, where the C++ op would be missing."""
    if torch.compiler.is_exporting():
        return True
    return not torch.compiler.is_compiling() and get_proxy_mode() is not None


@torch.compiler.assume_constant_result
def require_backend(name: str, device_type: str) -> None:
    if name == "cpp":
        if device_type != "cpu":
            raise ValueError(f'the "cpp" backend runs on the CPU, but the tensors are on {device_type}')
        if complaint := missing_compiler():
            raise CompilerError(complaint)
    elif name == "triton" and (complaint := missing_triton(device_type)):
        raise CompilerError(complaint)


@torch.compiler.assume_constant_result
def _available(name: str, device_type: str) -> bool:
    try:
        require_backend(name, device_type)
    except CompilerError as error:
        _warn_once(f"equi_export is running without its fused kernels, many times slower: {error}.")
        return False
    return True


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
