"""A convolution and the linear layer on its messages as one op, which never holds the messages of all atoms."""

from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.call import Call
from equi_export.kernels.cpp import launch
from equi_export.kernels.problems import empty_outputs


@torch.library.custom_op("equi_export::cpp_polynomial_in_tiles", mutates_args=(), device_types="cpu")
def cpp_polynomial_in_tiles(
    name: str,
    addressing: list[int],
    inputs: list[Tensor],
    indices: list[Tensor],
    rows: int,
    output_rows: list[int],
    operand: int,
    product: list[Tensor],
    width: int,
) -> list[Tensor]:
    """`cpp_polynomial`, with one `operand` passed through `multiply_blocks`: an input before, or an output after.

    `product` has that op's classes, weights and plan, and `width` is the size of its output.
    """
    outputs = _empty_outputs(name, addressing, inputs, indices, rows, output_rows, operand, product, width)
    launch.launch(name, addressing, inputs, indices, rows, outputs, tiling=[operand, *product])
    return outputs


@cpp_polynomial_in_tiles.register_fake
def _empty_outputs(name: str, *arguments: Any) -> list[Tensor]:
    call, (operand, _, width) = Call(*arguments[:-3]), arguments[-3:]
    outputs = enumerate(empty_outputs(name, call), start=len(call.inputs))
    return [y.new_empty(y.shape[0], width) if i == operand else y for i, y in outputs]
