"""The last layer of a radial network: a constant matrix, which makes many weights from a few hidden values."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.op_table import Kind, is_call_of, kind_of
from equi_export.compiler.graph import EnergyGraph, row_shape

aten = torch.ops.aten


class LastLayer(NamedTuple):
    """A function's value is `hidden` times `matrix`, multiplied or divided by numbers that all its columns share."""

    hidden: fx.Node
    matrix: Tensor  # on the CPU; a row beyond the width of `hidden` is a bias
    factors: tuple[tuple[Any, Any], ...] = ()  # an op, and its second operand


def last_layer_of(graph: EnergyGraph, node: Any) -> LastLayer | None:
    shape = row_shape(getattr(node, "meta", {}).get("val"))
    if shape is None or len(shape) != 1:
        return None
    if is_call_of(node, aten.mm, aten.addmm):
        constants: list[Any] = [graph.constant(x) for x in (node.args[-1], *node.args[:-2])]
        if node.kwargs or any(x is None for x in constants):
            return None
        rows = [x.cpu().expand(*x.shape[:-1], shape[0]).reshape(-1, shape[0]) for x in constants]
        return LastLayer(node.args[-2], torch.cat(rows))
    factors: tuple[tuple[Any, Any], ...] = ()
    if node.target in (aten.mul.Tensor, aten.div.Tensor):  # by an envelope or a normalisation
        source, factor = node.args[:: -1 if node.target is aten.mul.Tensor and not _has_columns(node.args[0]) else 1]
        if _has_columns(factor):
            return None
        factors = ((node.target, factor),)
    elif kind_of(node) is Kind.VIEW or is_call_of(node, aten.clone, aten._to_copy):
        source = node.args[0]
    else:
        return None
    found = last_layer_of(graph, source)
    return found._replace(factors=found.factors + factors) if found and found.matrix.shape[1:] == shape else None


def _has_columns(operand: Any) -> bool:
    value = operand.meta.get("val") if isinstance(operand, fx.Node) else None
    return isinstance(value, Tensor) and value.ndim > 0 and value.shape[-1] != 1


def without_last_layers(part: EnergyGraph) -> tuple[fx.GraphModule, list[Tensor | None]]:
    """Return a graph of narrower functions, and the float64 matrix that makes each of `part`'s from them, or None."""
    [output] = part.module.graph.find_nodes(op="output")
    graph = part.extract(output.args[0])  # type: ignore[arg-type]
    [output] = graph.module.graph.find_nodes(op="output")
    functions: list[Any] = list(output.args[0])  # type: ignore[arg-type]
    matrices: list[Tensor | None] = [None] * len(functions)
    for i, function in enumerate(functions):
        if (layer := last_layer_of(graph, function)) and len(layer.matrix) < layer.matrix.shape[1]:
            biases = len(layer.matrix) - layer.hidden.meta["val"].shape[1]
            hidden = (
                graph.add(output, aten.constant_pad_nd.default, layer.hidden, [0, 1], 1) if biases else layer.hidden
            )
            for op, factor in layer.factors:
                hidden = graph.add(output, op, hidden, factor)
            functions[i], matrices[i] = hidden, layer.matrix.double()
    output.args = (functions,)
    return graph.tidy(), matrices
