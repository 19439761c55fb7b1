"""Dropping the paths of a convolution whose weights training has switched off, or whose results it discards."""

import operator
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from equi_export.compiler.graph import EnergyGraph, Kernel, Use, call_of
from equi_export.compiler.passes.linear_map import spread
from equi_export.compiler.passes.liveness import counts
from equi_export.compiler.radial.last_layer import last_layer_of
from equi_export.package.manifest import Manifest
from equi_export.polynomial.form import Polynomial
from equi_export.polynomial.weights import ColumnOrder, laid_out

aten = torch.ops.aten


def drop_idle_paths(graph: EnergyGraph, keeps_weights: bool) -> Manifest:
    """With `keeps_weights`, the layers go on reading their functions' values, and no table will take their place."""
    dropped = {}
    for i, use in enumerate(graph.radial_uses):
        graph.radial_uses[i], idle, paths = _without_idle_paths(graph, use, keeps_weights)
        if idle and use.layer is not None:
            dropped[graph.layer_name(use.layer)] = f"{idle} of {paths} paths"
    graph.module.graph.eliminate_dead_code()
    return {"dropped": dropped}


def _without_idle_paths(graph: EnergyGraph, use: Use, keeps_weights: bool) -> tuple[Use, int, int]:
    """Return the use by a layer that computes only its live paths, and how many paths were dropped, of how many."""
    paths = {(m.channels, slot) for m, _ in use.polynomial.terms for slot in m.factors if slot.operand == use.operand}
    if use.layer is None:
        return use, 0, len(paths)
    live = _live_columns(graph, use.function)
    silent = {path for path in paths if live is not None and not live[list(map(path[1].column, range(path[0])))].any()}
    needed = graph.needed_terms.get(use.layer) or [np.True_] * len(use.polynomial.terms)
    terms = [
        (m, c)
        for (m, c), channels in zip(use.polynomial.terms, needed)
        if channels.any() and not any((m.channels, slot) in silent for slot in m.factors)
    ]
    idle = paths - {(m.channels, slot) for m, _ in terms for slot in m.factors}
    if not idle or not terms:
        return use, 0, len(paths)
    polynomial, written = Polynomial(use.polynomial.input_sizes, use.polynomial.output_sizes, tuple(terms)).compacted()
    layer, call = use.layer, call_of(use.layer)
    if keeps_weights:
        order = ColumnOrder(polynomial, use.operand, 0)
        picked = graph.add(
            layer, aten.index_select.default, use.function, 1, graph.add(layer, torch.tensor(order.columns))
        )
        picked.meta["val"] = _with_width(use.function.meta["val"], len(order.columns))
        polynomial = laid_out(polynomial, use.operand, order)
        call = call._replace(inputs=[picked if i == use.operand else x for i, x in enumerate(call.inputs)])
    narrow = graph.add(layer, Kernel(polynomial, graph.target), *call)
    narrow.meta["val"] = list(map(_with_width, layer.meta["val"], polynomial.output_sizes))
    item: Any
    for item in list(layer.users):
        output = graph.add(layer, operator.getitem, narrow, number := item.args[1])
        output.meta["val"] = narrow.meta["val"][number]
        columns = graph.add(layer, torch.tensor(written[number], dtype=torch.int64))
        graph.replace(item, graph.add(layer, spread, output, columns, use.polynomial.output_sizes[number]))
    return use._replace(layer=narrow, polynomial=polynomial), len(idle), len(paths)


def _with_width(value: Tensor, width: int) -> Tensor:
    return value.new_empty(value.shape[0], width)


def _live_columns(graph: EnergyGraph, function: fx.Node) -> Tensor | None:
    """Say which columns of a radial function can matter, if it ends in a product with a constant matrix."""
    if (layer := last_layer_of(graph, function)) is None:
        return None
    return counts(layer.matrix, layer.matrix.abs().max(), layer.matrix.dtype).any(0)
