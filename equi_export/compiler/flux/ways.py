"""For an index of atoms, the vector from each of its atoms to the centre of the edge that it came from."""

import functools
import operator
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.dependence import Dependence, Pointee
from equi_export.compiler.analysis.op_table import MOVES, is_call_of, kind_of
from equi_export.compiler.graph import EnergyGraph
from equi_export.kernels.triton.grouping import with_preferences

aten = torch.ops.aten


def ways_to_centres(graph: EnergyGraph, before: fx.Node, index: Any) -> fx.Node | None:
    """Return a node with the index's shape and a last axis of x, y, z. None: the index holds no neighbour.

    An index may be any arrangement of the edges' ends, so the ops that arranged it run again, on the edges' numbers.
    """
    _, centres, neighbours, vectors, *_ = graph.inputs
    index = index.args[0] if index.target is with_preferences else index
    targets = index.meta.get("dependence", Dependence()).targets
    if targets and Pointee.NEIGHBOUR not in targets:
        return None
    if index is neighbours:
        return graph.add(before, _reversed, vectors)

    @functools.cache
    def holds(node: fx.Node, ends: fx.Node) -> bool:
        return node is ends or any(holds(one, ends) for one in _passed_on(node))

    @functools.cache
    def numbered(node: fx.Node) -> fx.Node:
        if node in (centres, neighbours):
            return graph.add(before, torch.zeros_like if node is centres else _counted, node)
        changed = {one: numbered(one) for one in _passed_on(node) if holds(one, centres) or holds(one, neighbours)}
        with graph.module.graph.inserting_before(before):
            return graph.module.graph.node_copy(node, lambda one: changed.get(one, one))

    return graph.add(before, _reversed, vectors, numbered(index)) if holds(index, neighbours) else None


def _passed_on(node: fx.Node) -> list[fx.Node]:
    """Return the operands whose entries a node takes over as they are."""
    if node.target is operator.getitem:
        return node.all_input_nodes[:1]
    if is_call_of(node, aten.where):  # as after a check of the index
        return node.all_input_nodes[1:]
    is_move = kind_of(node) in MOVES or is_call_of(node, aten._to_copy)
    return node.all_input_nodes if is_move else []


def _counted(edges: Tensor) -> Tensor:
    return torch.arange(1, edges.shape[0] + 1, device=edges.device)


def _reversed(vectors: Tensor, numbers: Tensor | None = None) -> Tensor:
    """`numbers` picks edges, counted from 1. A 0 stands for a centre, which has no way to go."""
    return -vectors.detach() if numbers is None else torch.cat([vectors.new_zeros(1, 3), -vectors.detach()])[numbers]
