"""Gathers and scatters in the subset of Python that `torch.jit.script` compiles and `torch.jit.trace` records.

Nothing here branches on a number of rows, so a trace holds for any batch. ATen's eager ops check the indices.
"""

import torch
from torch import Tensor


def gather(
    input_sizes: list[int], inputs: list[Tensor], indices: dict[int, Tensor], dtype: torch.dtype
) -> list[Tensor]:
    """The inputs, each with one row or with one row for each of the batch."""
    if len(inputs) != len(input_sizes):
        raise ValueError(f"expected {len(input_sizes)} inputs, got {len(inputs)}")
    _check_numbers(list(indices.keys()), len(inputs), "input")
    gathered: list[Tensor] = []
    for i, x in enumerate(inputs):
        if x.dim() != 2 or (not torch.jit.is_tracing() and x.shape[1] != input_sizes[i]):
            raise ValueError(f"input {i} must have shape (batch, {input_sizes[i]}), got {list(x.shape)}")
        if not x.is_floating_point():
            raise TypeError(f"input {i} must be floating point")
        # A trace keeps no `if`, but it keeps this reshape, which refuses another width.
        x = x.reshape(x.shape[0], input_sizes[i]).to(dtype)
        gathered.append(x.index_select(0, indices[i]) if i in indices else x)
    return gathered


def count_rows(inputs: list[Tensor], output_rows: dict[int, int], indices: dict[int, Tensor], like: Tensor) -> int:
    """The size of the batch. Broadcasting applies the rule that a single row is shared, and refuses a mismatch."""
    batch = like.new_empty([1, 0])
    for x in inputs:
        batch = batch + like.new_empty([x.shape[0], 0])
    for i, rows in output_rows.items():
        batch = batch + like.new_empty([indices[i].shape[0] if i in indices else rows, 0])
    return batch.shape[0]


def scatter(values: list[Tensor], rows: int, output_rows: dict[int, int], indices: dict[int, Tensor]) -> list[Tensor]:
    _check_numbers(list(output_rows.keys()), len(values), "output")
    for i in indices:
        if i not in output_rows:
            raise ValueError(f"output {i} has an index, so it needs an entry in output_shapes")
    outputs: list[Tensor] = []
    for i, value in enumerate(values):
        value = value.expand([rows, -1])
        if i in indices:
            value = value.new_zeros([output_rows[i], value.shape[1]]).index_add(0, indices[i].expand([rows]), value)
        elif i in output_rows:
            value = value.sum_to_size([output_rows[i], value.shape[1]])
        outputs.append(value.contiguous())
    return outputs


def _check_numbers(numbers: list[int], count: int, side: str) -> None:
    for i in numbers:
        if i < 0 or i >= count:
            raise ValueError(f"an index or a shape was given for {side} {i}, but there are {count} {side}s")
