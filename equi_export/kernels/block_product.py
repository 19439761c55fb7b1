"""Rows times a `BlockMatrix`: C++ on the CPU, and Triton on a GPU."""

from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.block_matrix import BlockMatrix
from equi_export.kernels.cpp import launch
from equi_export.kernels.cpp.block_plan import pack
from equi_export.kernels.triton.block_plan import Tiles, plan_tiles
from equi_export.kernels.triton.launch import triton_multiply_blocks


@torch.library.custom_op("equi_export::multiply_blocks", mutates_args=(), device_types="cpu")
def multiply_blocks(x: Tensor, classes: Tensor, weights: Tensor, plan: Tensor, output_size: int) -> Tensor:
    """`classes` is read only if the plan has more than one."""
    output = x.new_empty(len(x), output_size)
    launch.multiply_blocks(x, classes, weights, plan, output)
    return output


@multiply_blocks.register_fake
def _(x: Tensor, classes: Tensor, weights: Tensor, plan: Tensor, output_size: int) -> Tensor:
    return x.new_empty(x.shape[0], output_size)


class _CppProduct(torch.nn.Module):
    def __init__(self, matrix: BlockMatrix, dtype: torch.dtype, vector_bytes: int) -> None:
        super().__init__()
        self.output_size = matrix.output_size
        self.weights, self.plan = map(torch.nn.Buffer, pack(matrix, dtype, vector_bytes))

    def forward(self, x: Tensor, classes: Tensor | None) -> Tensor:
        return multiply_blocks(x, self.plan if classes is None else classes, self.weights, self.plan, self.output_size)


class _TritonProduct(torch.nn.Module):
    def __init__(self, matrix: BlockMatrix, dtype: torch.dtype) -> None:
        super().__init__()
        self.output_size, self.classes = matrix.output_size, matrix.classes
        for name, table in plan_tiles(matrix, dtype)._asdict().items():
            self.register_buffer(name, table)

    def forward(self, x: Tensor, classes: Tensor | None) -> Tensor:
        # Every product of a traced graph sorts the same classes, and those sorts are merged into one.
        grouping = torch.sort(classes, stable=True) if classes is not None and self.classes > 1 else ()
        tiles = [self.get_buffer(name) for name in Tiles._fields]
        return triton_multiply_blocks(x, tiles, list(grouping), self.classes, self.output_size)


class _WholeProduct(torch.nn.Module):
    """A matrix that is one block over all columns. An export picks the way to multiply it, as for any product."""

    def __init__(self, matrix: BlockMatrix, dtype: torch.dtype) -> None:
        super().__init__()
        [(reads, writes, values)] = matrix.blocks
        self.weights = torch.nn.Buffer(values[0][reads.argsort()][:, writes.argsort()].to(dtype).contiguous())

    def forward(self, x: Tensor, classes: Tensor | None) -> Tensor:
        return x @ self.weights


def _product(matrix: BlockMatrix, dtype: torch.dtype, vector_bytes: int) -> torch.nn.Module:
    if vector_bytes:
        return _CppProduct(matrix, dtype, vector_bytes)
    return (_WholeProduct if matrix.is_whole else _TritonProduct)(matrix, dtype)


class BlockProduct(torch.nn.Module):
    """Has a first derivative. `vector_bytes` is that of the CPU to pack weights for, or 0 for a GPU."""

    def __init__(self, matrix: BlockMatrix, dtype: torch.dtype, vector_bytes: int) -> None:
        super().__init__()
        self.product, self.transposed = (_product(one, dtype, vector_bytes) for one in (matrix, matrix.transposed()))

    def forward(self, x: Tensor, classes: Tensor | None) -> Tensor:
        return _Multiplication.apply(self, x, classes)


class _Multiplication(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: BlockProduct, x: Tensor, classes: Tensor | None) -> Tensor:
        ctx.layer, ctx.classes = layer, classes
        return layer.product(x, classes)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.layer.transposed(cotangent, ctx.classes), None
