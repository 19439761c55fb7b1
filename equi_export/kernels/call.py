"""The tensors of one evaluation, and how their rows line up."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from equi_export.polynomial.form import PER_ROW, SHARED
from equi_export.torch_private.tracing import statically_known_true


class Call(NamedTuple):
    """The fields are in the order of the kernel ops' arguments."""

    addressing: list[int]  # of the inputs, then the outputs: PER_ROW, SHARED or a position in `indices`
    inputs: list[Tensor]
    indices: list[Tensor]
    rows: int
    output_rows: list[int]


def arrange(
    input_sizes: Sequence[int],
    num_outputs: int,
    inputs: Sequence[Tensor],
    input_indices: Mapping[int, Tensor],
    output_rows: Mapping[int, int],
    output_indices: Mapping[int, Tensor],
) -> Call:
    """Check the arguments and apply cuEquivariance's rule that a single row is shared by all."""
    _check(input_sizes, num_outputs, inputs, input_indices, output_rows, output_indices)
    indexed = {**input_indices, **{len(inputs) + i: index for i, index in output_indices.items()}}
    names = [f"input {i}" for i in range(len(inputs))] + [f"output {i}" for i in range(num_outputs)]
    lengths = {i: x.shape[0] for i, x in enumerate(inputs)}
    lengths.update({len(inputs) + i: count for i, count in output_rows.items()})
    lengths.update({operand: index.shape[0] for operand, index in indexed.items()})

    batched = [operand for operand, length in lengths.items() if not statically_known_true(length == 1)]
    rows = lengths[batched[0]] if batched else 1
    for operand in batched[1:]:
        if lengths[operand] != rows:
            first, other = [("the index of " if i in indexed else "") + names[i] for i in (batched[0], operand)]
            raise ValueError(f"{first} has {rows} rows but {other} has {lengths[operand]}")

    addressing: list[int] = []
    indices: list[Tensor] = []
    for operand in range(len(names)):
        if operand in indexed:
            addressing.append(len(indices))
            index = indexed[operand].long()
            indices.append(index if operand in batched else index.expand(rows))
        else:
            addressing.append(SHARED if batched and operand in lengths and operand not in batched else PER_ROW)
    return Call(addressing, list(inputs), indices, rows, [output_rows.get(i, rows) for i in range(num_outputs)])


def _check(
    input_sizes: Sequence[int],
    num_outputs: int,
    inputs: Sequence[Tensor],
    input_indices: Mapping[int, Tensor],
    output_rows: Mapping[int, int],
    output_indices: Mapping[int, Tensor],
) -> None:
    if len(inputs) != len(input_sizes):
        raise ValueError(f"expected {len(input_sizes)} inputs, got {len(inputs)}")
    for i, (x, size) in enumerate(zip(inputs, input_sizes)):
        if x.ndim != 2 or x.shape[1] != size:
            raise ValueError(f"input {i} must have shape (batch, {size}), got {tuple(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"input {i} must be floating point, got {x.dtype}")
        if x.device != inputs[0].device:
            raise ValueError(f"input {i} is on {x.device} but input 0 is on {inputs[0].device}")
    for side, count, indices in (("input", len(inputs), input_indices), ("output", num_outputs, output_indices)):
        for i, index in indices.items():
            if not 0 <= i < count:
                raise ValueError(f"an index was given for {side} {i}, but there are {count} {side}s")
            if index.ndim != 1 or index.dtype not in (torch.int32, torch.int64):
                raise ValueError(
                    f"the index of {side} {i} must be a 1-D int32 or int64 tensor, "
                    f"got {index.dtype} of shape {tuple(index.shape)}"
                )
            if inputs and index.device != inputs[0].device:
                raise ValueError(f"the index of {side} {i} is on {index.device}, the inputs on {inputs[0].device}")
    for i in output_rows:
        if not 0 <= i < num_outputs:
            raise ValueError(f"a shape was given for output {i}, but there are {num_outputs} outputs")
    for i in output_indices:
        if i not in output_rows:
            raise ValueError(f"output {i} has an index, so it needs an entry in output_shapes")
