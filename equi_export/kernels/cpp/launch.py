"""Running C++ in eager mode. The structures here mirror those of kernel.h.

Callers have checked shapes and types; the runtime checks index values.
"""

import ctypes
import functools
import mmap
from collections.abc import Sequence
from ctypes import c_int64, c_void_p
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.cpp.compiler import compile_library, compile_object
from equi_export.kernels.cpp.program import FLAGS, Program
from equi_export.kernels.cpp.render import RUNTIME_SOURCES, read_sources, render, symbol
from equi_export.kernels.problems import problem_of
from equi_export.torch_private.core import address_of_c_function

_BAD_INDEX = -1
# From this size on, glibc's malloc never reuses freed memory.
_FRESH_BYTES = 2**25


def _runtime_source() -> str:
    return read_sources(*RUNTIME_SOURCES, "eager.cpp")


@functools.cache
def _runtime() -> ctypes.CDLL:
    return ctypes.CDLL(str(compile_library(_runtime_source())))


def _threads() -> tuple[int, int | None]:
    return torch.get_num_threads(), address_of_c_function("torch_parallel_for")


def _words(*fields: Any) -> Any:
    """A structure or an array whose fields are all 8 bytes wide. Tensors and arrays go by address."""
    addresses = [
        f.data_ptr() if isinstance(f, Tensor) else ctypes.addressof(f) if isinstance(f, ctypes.Array) else f
        for f in fields
    ]
    return (c_int64 * len(fields))(*addresses)


def _call(name: str, *arguments: Any) -> int:
    entry = getattr(_runtime(), f"equi_export_{name}")
    entry.restype = c_int64
    message = ctypes.create_string_buffer(256)
    result = entry(message, ctypes.c_size_t(len(message)), *arguments)
    if result < 0:
        raise (IndexError if result == _BAD_INDEX else RuntimeError)(message.value.decode())
    return result


@functools.cache
def _kernel(name: str, addressing: tuple[int, ...], dtype: torch.dtype) -> c_void_p:
    problem = problem_of(name, addressing, dtype)
    return _address(compile_library(render(problem)), symbol(problem))


@functools.cache
def _program(program: Program) -> c_void_p:
    objects = map(compile_object, [_runtime_source(), *map(render, program.problems.values())])
    return _address(compile_library(program.source, FLAGS, objects), program.symbol)


def _address(library: Path, name: str) -> c_void_p:
    return c_void_p(ctypes.addressof(ctypes.c_char.in_dll(ctypes.CDLL(str(library)), name)))


def _ask_for_huge_pages(output: Tensor) -> None:
    """A large tensor is fresh memory each time, and a fault for each 4 kB of it costs more than the kernel."""
    if output.nbytes >= _FRESH_BYTES and hasattr(mmap, "MADV_HUGEPAGE"):
        skipped = -output.data_ptr() % mmap.PAGESIZE
        start, length = output.data_ptr() + skipped, (output.nbytes - skipped) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.CDLL(None).madvise(c_void_p(start), ctypes.c_size_t(length), mmap.MADV_HUGEPAGE)  # it may refuse


def launch(
    name: str,
    addressing: Sequence[int],
    inputs: Sequence[Tensor],
    indices: Sequence[Tensor],
    rows: int,
    outputs: Sequence[Tensor],
) -> None:
    """Fill `outputs`."""
    for output in outputs:
        _ask_for_huge_pages(output)
    operands = [*(x.contiguous() for x in inputs), *outputs]
    indices = [index.contiguous() for index in indices]
    arrays = (_words(*operands), _words(*(x.shape[0] for x in operands)), _words(*indices))
    _call("launch", _kernel(name, tuple(addressing), inputs[0].dtype), _words(rows, *arrays, *_threads()))


def launch_program(program: Program, edges: int, atoms: int, tensors: Sequence[Tensor]) -> None:
    tensors = [x.contiguous() for x in tensors]
    arrays = (_words(*tensors), _words(*(x.nbytes for x in tensors)))
    _call("launch_program", _program(program), _words(edges, atoms, *arrays, *_threads()))


def multiply_blocks(x: Tensor, classes: Tensor, weights: Tensor, plan: Tensor, output: Tensor) -> None:
    x, classes = x.contiguous(), classes.contiguous()
    _call("multiply_blocks", _words(x.element_size(), len(x), x, classes, weights, plan, output, *_threads()))


def find_distinct(lengths: Tensor, pairs: Tensor, kept_lengths: Tensor, kept_pairs: Tensor, which: Tensor) -> int:
    lengths, pairs = lengths.contiguous(), pairs.contiguous()
    call = _words(lengths.element_size(), len(lengths), lengths, pairs, kept_lengths, kept_pairs, which)
    return _call("find_distinct", call)
