"""Giving a kernel on atoms only the terms and channels that are needed, as `liveness.py` has found them.

Channels that need few terms go to a second, smaller kernel. The linear layers on either side absorb the new order.
"""

import operator
from typing import Any

import numpy as np
import torch
from torch import fx

from equi_export.compiler.graph import EnergyGraph, Kernel, call_of
from equi_export.compiler.indexing.building import add
from equi_export.compiler.passes.linear_map import spread
from equi_export.package.manifest import Manifest
from equi_export.polynomial.form import PER_ROW, Polynomial

aten = torch.ops.aten
_WARP = 32  # the channels that a GPU takes at a time
_MOST_WORK_LEFT = 0.75  # a smaller gain may not pay for a second kernel and narrower products


def drop_idle_channels(graph: EnergyGraph) -> Manifest:
    shares = {}
    for node in filter(graph.needed_terms.__contains__, graph.nodes):
        polynomial, call, needed = graph.polynomial(node), call_of(node), graph.needed_terms[node]
        assert polynomial is not None
        has_one_output = call.addressing[len(call.inputs) :] == [PER_ROW]
        if len(call.indices) > 1 or not has_one_output or len(set(map(len, needed))) != 1:
            continue
        table: Any = np.array(needed)
        groups = _groups(table, graph.target.lanes(call.inputs[0].meta["val"].dtype) or _WARP)
        parts = [polynomial.on_channels(own.tolist(), table[:, own].any(1).tolist()) for own in groups]
        parts = [part for part in parts if part[0].terms]
        share, written = _work(table, groups) / table.size, [column for *_, [own] in parts for column in own]
        if parts and share <= _MOST_WORK_LEFT and len(set(written)) == len(written):
            shares[graph.layer_name(node)] = f"{1 - share:.0%} of its terms"
            joined = add(node, aten.cat.default, [_call(graph, node, *part[:2]) for part in parts], 1)
            result = graph.add(node, spread, joined, graph.add(node, torch.tensor(written)), *polynomial.output_sizes)
            for item in list(node.users):
                graph.replace(item, result)
    graph.tidy()
    return {"narrowed": shares}


def _work(needed: np.ndarray, groups: list[np.ndarray]) -> int:
    return sum(int(needed[:, own].any(1).sum()) * len(own) for own in groups)


def _groups(needed: np.ndarray, lanes: int) -> list[np.ndarray]:
    """Cut the channels in two, the busiest first, after a whole number of vectors. `needed` is [terms, channels]."""
    order = np.argsort(-needed.sum(0), kind="stable")
    cuts = ([np.sort(own) for own in np.split(order, [at]) if len(own)] for at in range(0, len(order), lanes))
    return min(cuts, key=lambda groups: _work(needed, groups))


def _call(graph: EnergyGraph, node: Any, polynomial: Polynomial, columns: list[list[int]]) -> fx.Node:
    call, inputs = call_of(node), []
    for operand, own in zip(call.inputs, columns):
        constant, picks = graph.constant(operand), torch.tensor(own, dtype=torch.int64)
        if constant is None:
            inputs.append(graph.add(node, aten.index_select.default, operand, 1, graph.add(node, picks)))
        else:
            inputs.append(graph.add(node, constant.cpu()[:, picks]))
        inputs[-1].meta["val"] = operand.meta["val"].new_empty(operand.meta["val"].shape[0], len(own))
    kernel = graph.add(node, Kernel(polynomial, graph.target), *call._replace(inputs=inputs))
    kernel.meta["val"] = [y.new_empty(y.shape[0], *polynomial.output_sizes) for y in node.meta["val"]]
    return add(node, operator.getitem, kernel, 0)
