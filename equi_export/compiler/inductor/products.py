"""Keeping a CUDA package's float32 matrix products away from cuBLAS.

cuBLAS follows a setting of the process that runs the package, and with TF32 on it keeps only three digits.
"""

import operator
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.tracing.rewrites import drop_unused, graph_modules
from equi_export.kernels.block_matrix import Block, BlockMatrix
from equi_export.kernels.triton import launch  # noqa: F401  it defines the op below
from equi_export.kernels.triton.block_plan import plan_tiles

aten = torch.ops.aten
_PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default, aten.baddbmm.default)
_MULTIPLY_BLOCKS = torch.ops.equi_export.triton_multiply_blocks.default
_SMALLEST_TILE = 16


def keep_products_exact(module: fx.GraphModule) -> None:
    for one in graph_modules(module):
        for node in list(one.graph.nodes):
            if node.target in _PRODUCTS and node.meta["val"].dtype == torch.float32 and node.meta["val"].is_cuda:
                with one.graph.inserting_before(node):
                    result = _product(one, node)
                    if len(node.args) > 2:
                        result = one.graph.call_function(_with_addend, (result, node.args[0]), node.kwargs)
                result.meta["val"] = node.meta["val"]
                node.replace_all_uses_with(result)
        drop_unused(one)
        one.recompile()


def _product(module: fx.GraphModule, node: Any) -> fx.Node:
    left, right = node.args[-2:]
    graph, sizes = module.graph, (*left.meta["val"].shape[-2:], right.meta["val"].shape[-1])
    shortest = min((size for size in sizes if isinstance(size, int)), default=_SMALLEST_TILE)
    if isinstance(sizes[1], int) and shortest < (_SMALLEST_TILE if node.meta["val"].ndim > 2 else 2):
        return graph.call_function(_by_sums, (left, right))
    if right.op != "get_attr" or node.meta["val"].ndim > 2:
        return graph.call_function(_in_float64, (left, right))
    weights = operator.attrgetter(right.target)(module)
    with torch.device("cpu"):
        block = Block(*map(torch.arange, weights.shape), weights.detach().to("cpu", torch.float64)[None])  # type: ignore[call-arg]
        tiles = plan_tiles(BlockMatrix(*weights.shape, (block,)), weights.dtype)  # type: ignore[call-arg]
    names = [f"{node.name}_{field}" for field in tiles._fields]
    for name, table in zip(names, tiles):
        module.register_buffer(name, table.to(weights.device))
    return graph.call_function(_MULTIPLY_BLOCKS, (left, list(map(graph.get_attr, names)), [], 1, sizes[2]))


def _by_sums(left: Tensor, right: Tensor) -> Tensor:
    """Inductor fuses this with the ops around it, which suits matrices that are too small for tensor cores."""
    return (left[..., None] * right[..., None, :, :]).sum(-2).contiguous()


def _in_float64(left: Tensor, right: Tensor) -> Tensor:
    return (left.double() @ right.double()).float()


def _with_addend(product: Tensor, addend: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    return alpha * product + beta * addend if beta else alpha * product
