"""Rows times a `BlockMatrix`: C++ on the CPU, and matrix products of ATen elsewhere."""

from __future__ import annotations

import hashlib
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.block_matrix import Block, BlockMatrix
from equi_export.kernels.cpp import launch
from equi_export.kernels.cpp.block_plan import pack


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


class _AtenProduct(torch.nn.Module):
    """One matrix product for each set of equal blocks."""

    def __init__(self, matrix: BlockMatrix, dtype: torch.dtype) -> None:
        super().__init__()
        alike: dict[object, list[Block]] = defaultdict(list)
        for block in _joined(matrix):
            alike[block.values.shape, hashlib.sha256(block.values.contiguous().numpy().data).digest()].append(block)
        self.groups = torch.nn.ModuleList()
        for blocks in alike.values():
            group = torch.nn.Module()
            group.register_buffer("reads", torch.stack([block.reads for block in blocks]))
            group.register_buffer("matrices", blocks[0].values.to(dtype).contiguous())
            self.groups.append(group)
        writes = torch.cat([block.writes for blocks in alike.values() for block in blocks])
        self.output_size = matrix.output_size
        # A gather has no atomics, and a compiler fuses it with what follows.
        self.gathers = torch.equal(writes.sort().values, torch.arange(matrix.output_size))
        self.columns = torch.nn.Buffer(writes.argsort() if self.gathers else writes)

    def forward(self, x: Tensor, classes: Tensor | None) -> Tensor:
        parts = []
        group: Any
        for group in self.groups:
            read = x.index_select(1, group.reads.flatten()).unflatten(1, group.reads.shape)
            if len(group.matrices) == 1:
                parts.append((read @ group.matrices[0]).flatten(1))
            else:  # compiled to one reduction, which never stores a matrix for each row
                parts.append((read[..., None] * group.matrices[classes][:, None]).sum(2).flatten(1))
        products = torch.cat(parts, dim=1)
        if self.gathers:
            return products.index_select(1, self.columns)
        return x.new_zeros(x.shape[0], self.output_size).index_add(1, self.columns, products)


def _joined(matrix: BlockMatrix) -> list[Block]:
    """Blocks that write the same columns, as one."""
    together: dict[object, list[Block]] = defaultdict(list)
    for block in matrix.blocks:
        together[len(block.values), tuple(block.writes.tolist())].append(block)
    return [
        Block(torch.cat([b.reads for b in blocks]), blocks[0].writes, torch.cat([b.values for b in blocks], dim=1))
        for blocks in together.values()
    ]


class BlockProduct(torch.nn.Module):
    """Has a first derivative. `vector_bytes` is that of the CPU to pack weights for, or 0 for ATen."""

    def __init__(self, matrix: BlockMatrix, dtype: torch.dtype, vector_bytes: int) -> None:
        super().__init__()
        self.product, self.transposed = (
            _CppProduct(one, dtype, vector_bytes) if vector_bytes else _AtenProduct(one, dtype)
            for one in (matrix, matrix.transposed())
        )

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
