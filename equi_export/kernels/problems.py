"""From a kernel op's arguments to the problem it solves and the outputs it fills."""

from collections.abc import Sequence

import torch
from torch import Tensor

from equi_export.kernels.call import Call
from equi_export.kernels.registry import lookup
from equi_export.kernels.schedule import Problem
from equi_export.polynomial.form import PER_ROW, SHARED


def problem_of(name: str, addressing: Sequence[int], dtype: torch.dtype) -> Problem:
    return Problem(lookup(name), tuple(addressing), str(dtype).removeprefix("torch."))


def empty_outputs(name: str, call: Call) -> list[Tensor]:
    return [call.inputs[0].new_empty(shape) for shape in zip(call.output_rows, lookup(name).output_sizes)]


def check_operands(name: str, call: Call) -> None:
    """Layers check their arguments, but a traced graph can be run on others. Native code trusts these."""
    polynomial, first = lookup(name), call.inputs[0]
    shapes = [*(tuple(x.shape) for x in call.inputs), *zip(call.output_rows, polynomial.output_sizes)]
    sizes = (*polynomial.input_sizes, *polynomial.output_sizes)
    expected = [
        ({PER_ROW: call.rows, SHARED: 1}.get(k, shape[0]), size)
        for k, shape, size in zip(call.addressing, shapes, sizes, strict=True)
    ]
    if shapes != expected:
        raise ValueError(f"the operands have shapes {shapes}, but the kernel needs {expected}")
    if first.dtype not in (torch.float32, torch.float64) or any(x.dtype != first.dtype for x in call.inputs):
        raise TypeError(f"the inputs must be all float32 or all float64, got {[x.dtype for x in call.inputs]}")
    if max(call.addressing) >= len(call.indices) or any(
        index.shape != (call.rows,) or index.dtype != torch.int64 for index in call.indices
    ):
        raise ValueError(f"the kernel needs {max(call.addressing) + 1} int64 indices of {call.rows} entries")
