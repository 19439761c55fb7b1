"""Running a C++ kernel in eager mode."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.cpp.compiler import compile_library
from equi_export.kernels.cpp.render import read_sources, render, symbol
from equi_export.kernels.problems import problem_of

_BAD_INDEX = 1


class _Arguments(ctypes.Structure):
    """`equi_export::Arguments` of kernel.h."""

    _fields_ = (
        ("rows", ctypes.c_int64),
        ("operands", ctypes.POINTER(ctypes.c_void_p)),
        ("operand_rows", ctypes.POINTER(ctypes.c_int64)),
        ("indices", ctypes.POINTER(ctypes.c_void_p)),
        ("threads", ctypes.c_int64),
        ("parallel_for", ctypes.c_void_p),
    )


@functools.cache
def _runtime() -> tuple[Any, ctypes.c_void_p]:
    """The runtime's entry point, and torch's own thread pool for it to use."""
    library = ctypes.CDLL(str(compile_library(read_sources("kernel.h", "runtime.cpp"), ["-DEQUI_EAGER"])))
    entry = library.equi_export_launch
    entry.argtypes = [ctypes.c_void_p, ctypes.POINTER(_Arguments), ctypes.c_char_p, ctypes.c_size_t]
    return entry, ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p)


@functools.cache
def _kernel(name: str, addressing: tuple[int, ...], dtype: torch.dtype) -> int:
    problem = problem_of(name, addressing, dtype)
    library = ctypes.CDLL(str(compile_library(render(problem))))
    return ctypes.addressof(ctypes.c_char.in_dll(library, symbol(problem)))


def launch(
    name: str,
    addressing: Sequence[int],
    inputs: Sequence[Tensor],
    indices: Sequence[Tensor],
    rows: int,
    outputs: Sequence[Tensor],
) -> None:
    """Fill `outputs`. The caller has checked shapes and types; the runtime checks index values."""
    operands = [*(x.contiguous() for x in inputs), *outputs]
    indices = [index.contiguous() for index in indices]
    entry, parallel_for = _runtime()
    arguments = _Arguments(
        rows,
        (ctypes.c_void_p * len(operands))(*(x.data_ptr() for x in operands)),
        (ctypes.c_int64 * len(operands))(*(x.shape[0] for x in operands)),
        (ctypes.c_void_p * len(indices))(*(index.data_ptr() for index in indices)),
        torch.get_num_threads(),
        parallel_for,
    )
    message = ctypes.create_string_buffer(256)
    status = entry(_kernel(name, tuple(addressing), inputs[0].dtype), arguments, message, len(message))
    if status:
        raise (IndexError if status == _BAD_INDEX else RuntimeError)(message.value.decode())
