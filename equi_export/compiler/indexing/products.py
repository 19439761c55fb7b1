"""Multiplying an atom's features before they are gathered, where a model joins them to an edge's first."""

import functools
from typing import Any

import torch
from torch import fx

from equi_export.compiler.analysis.op_table import arguments_of, is_call_of
from equi_export.compiler.graph import EnergyGraph
from equi_export.compiler.indexing.building import add
from equi_export.compiler.indexing.spellings import Indexed, as_gather, columns_of, rows_of

aten = torch.ops.aten


def multiply_before_gathering(graph: EnergyGraph) -> None:
    """`cat([radial, x[i], y[j]]) @ W` becomes `radial @ W0 + (x @ W1)[i] + (y @ W2)[j]`."""
    node: Any
    for node in graph.nodes:
        if node.target not in (aten.mm.default, aten.addmm.default) or node.kwargs or not rows_of(node):
            continue
        *bias, joined, weights = node.args
        matrix = graph.constant(weights)
        if matrix is None or not is_call_of(joined, aten.cat) or arguments_of(joined)["dim"] not in (1, -1):
            continue
        parts = joined.args[0]
        if not all(rows_of(x) and x.meta["val"].dtype == matrix.dtype for x in parts) or not any(map(as_gather, parts)):
            continue
        of_atoms, of_edges = list(bias), []
        for part, rows in zip(parts, matrix.split([columns_of(x)[0] for x in parts])):
            block = graph.add(node, rows.clone(memory_format=torch.contiguous_format))
            block.meta["val"] = graph.constant(block)
            if (gather := as_gather(part)) is None:
                of_edges.append(add(node, aten.mm.default, part, block))
            else:
                of_atoms.append(_gathered(node, add(node, aten.mm.default, gather.values, block), gather))
        node.replace_all_uses_with(functools.reduce(functools.partial(add, node, aten.add.Tensor), of_atoms + of_edges))
    graph.tidy()


def _gathered(before: fx.Node, values: fx.Node, like: Indexed) -> fx.Node:
    if like.wraps:
        return add(before, aten.index.Tensor, values, [like.picks])
    return add(before, aten.index_select.default, values, 0, like.picks)
