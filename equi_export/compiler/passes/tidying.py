"""Exact simplifications of the traced energy, which let the analysis see more and Inductor write better code."""

import itertools
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.nn import Parameter

from equi_export.compiler.analysis.op_table import arguments_of, is_call_of
from equi_export.compiler.graph import EnergyGraph, tensors_of
from equi_export.compiler.tracing.rewrites import fold_constants, merge_repeats
from equi_export.kernels.selection import backend
from equi_export.torch_private.tracing import written_alike

aten = torch.ops.aten


def undo_joins(graph: EnergyGraph) -> None:
    """Where a model joins tensors only to take them apart again, use the parts. Each then keeps its own dependence."""
    for node in graph.nodes:
        if (part := _same_as(node)) is not None and part.meta["val"].dtype == node.meta["val"].dtype:
            node.replace_all_uses_with(part)


def _same_as(node: Any) -> fx.Node | None:
    if is_call_of(node, aten.expand) and written_alike(node.meta["val"].shape, node.args[0].meta["val"].shape):
        return node.args[0]
    picker = node.args[0] if node.target is operator.getitem else node
    if (
        not is_call_of(picker, aten.select, aten.unbind, aten.slice, aten.split_with_sizes)
        or len(tensors_of(node)) != 1
    ):
        return None
    given, joined = arguments_of(picker), picker.args[0]
    axis = given["dim"] % joined.meta["val"].ndim
    if (
        is_call_of(node, aten.slice)
        and (given["start"] or 0, given["step"]) == (0, 1)
        and written_alike(node.meta["val"].shape[axis], joined.meta["val"].shape[axis])
    ):
        return joined
    if not is_call_of(joined, aten.stack, aten.cat) or arguments_of(joined)["dim"] % joined.meta["val"].ndim != axis:
        return None
    parts = joined.args[0]
    if is_call_of(joined, aten.stack):
        position = given["index"] if is_call_of(node, aten.select) else node.args[-1]
        is_one = is_call_of(node, aten.select) or (node is not picker and is_call_of(picker, aten.unbind))
        return parts[position] if is_one and isinstance(position, int) else None
    total = joined.meta["val"].shape[axis]
    if not isinstance(total, int) or any(part.meta["val"].ndim != joined.meta["val"].ndim for part in parts):
        return None
    if is_call_of(node, aten.slice) and not any(isinstance(given[name], fx.Node) for name in ("start", "end", "step")):
        taken = range(total)[given["start"] : given["end"] : given["step"]]
    elif node is not picker and is_call_of(picker, aten.split_with_sizes):
        taken = _ranges(given["split_sizes"])[node.args[1]]
    else:
        return None
    spans = _ranges([part.meta["val"].shape[axis] for part in parts])
    return next((part for part, span in zip(parts, spans) if span == taken), None)


def _ranges(sizes: list[int]) -> list[range]:
    return list(itertools.starmap(range, itertools.pairwise([0, *itertools.accumulate(sizes)])))


def evaluate_constants(graph: EnergyGraph) -> None:
    """Compute now what depends on the weights alone, and compute equal things once."""
    for node in graph.module.graph.find_nodes(op="call_function", target=aten.new_zeros.default):
        if len(node.all_input_nodes) == 1:  # it has no free size, like an absent bias
            graph.replace(node, graph.add(node, torch.zeros(node.meta["val"].shape, dtype=node.meta["val"].dtype)))
    merge_repeats(graph.tidy().graph)
    with backend("aten"):
        fold_constants(graph.module)


def inline_exponents(graph: EnergyGraph) -> None:
    """Inductor turns a whole power into products only if it is a number. A general power is slow."""
    node: Any
    for node in graph.module.graph.find_nodes(op="call_function", target=aten.pow.Tensor_Tensor):
        exponent, base = graph.constant(node.args[1]), node.args[0].meta["val"]
        if exponent is not None and exponent.ndim == 0 and base.ndim and base.is_floating_point():
            node.target, node.args = aten.pow.Tensor_Scalar, (node.args[0], exponent.item())
    graph.tidy()


def spell_out_copies(graph: EnergyGraph) -> None:
    """ATen's `copy` has no derivative, so it is written in ops that have one."""
    for node in graph.module.graph.find_nodes(op="call_function", target=aten.copy.default):
        graph.replace(node, graph.add(node, _copied, *node.args[:2]))
    graph.tidy()


def _copied(like: Tensor, source: Tensor) -> Tensor:
    return source.to(like.dtype).expand_as(like).contiguous()


def flush_denormals(graph: EnergyGraph) -> None:
    """Weight decay leaves numbers below the type's normal range. Many CPUs take a hundred times as long over one."""
    for part in graph.module.modules():
        for name, x in [*part.named_buffers(recurse=False), *part.named_parameters(recurse=False)]:
            if x.is_floating_point() and (denormal := (x != 0) & (x.abs() < torch.finfo(x.dtype).tiny)).any():
                flushed = x.masked_fill(denormal, 0)
                setattr(part, name, Parameter(flushed, False) if isinstance(x, Parameter) else flushed)
