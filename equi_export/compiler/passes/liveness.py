"""Finding the terms of each kernel that a model's zero weights have made idle.

Zeros are followed forward through the linear layers and the kernels, and the columns that something reads are followed
backward. Only the weights decide, and no input is tried.
"""

import functools
import math
import operator
from collections import defaultdict
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.op_table import Kind, is_call_of, kind_of
from equi_export.compiler.graph import EnergyGraph, call_of
from equi_export.compiler.passes.linear import Folder
from equi_export.compiler.passes.linear_map import LinearMap
from equi_export.polynomial.form import Polynomial, Slot


def counts(weights: Tensor, largest: Tensor, dtype: torch.dtype) -> Tensor:
    """Say which weights matter. Under eps² of the largest, a later factor of 1 / eps leaves a term under rounding."""
    return ~(weights.abs() <= torch.finfo(dtype).eps ** 2 * largest)


def find_needed_terms(graph: EnergyGraph) -> None:
    """Fill in `graph.needed_terms`."""
    if not any(map(functools.partial(_has_idle_weights, graph), graph.nodes)):
        return
    survey = _Survey(graph)
    others = survey.walk()
    kernels = {node: polynomial for node in others if (polynomial := graph.polynomial(node)) is not None}
    for node in graph.nodes:
        if node in survey.links:
            survey.pass_zeros_through_map(node)
        elif node in kernels:
            graph.needed_terms[node] = survey.pass_zeros_through_kernel(node, kernels[node])
    for node in set(others) - kernels.keys():
        is_output_of_kernel = node.target is operator.getitem and node.args[0] in kernels
        if not is_output_of_kernel and not is_call_of(node, torch.ops.aten.sym_size):
            survey.whole.update(node.all_input_nodes)
    for node in reversed(graph.nodes):
        if node in survey.links:
            survey.pass_reads_through_map(node)
        elif node in kernels:
            survey.pass_reads_through_kernel(node, kernels[node], graph.needed_terms[node])


def _has_idle_weights(graph: EnergyGraph, node: fx.Node) -> bool:
    layer = graph.layer(node)
    if kind_of(node) is not Kind.PRODUCT and not (layer is not None and layer.dense):
        return False
    constants = (x for x in map(graph.constant, node.all_input_nodes) if x is not None and x.is_floating_point())
    return any(x.numel() and not counts(x, x.abs().max(), x.dtype).all() for x in constants)


def _width(node: fx.Node) -> int:
    return math.prod(node.meta["val"].shape[1:])


def _columns(slot: Slot, channels: int) -> np.ndarray:
    return slot.offset + slot.stride * np.arange(channels)


class _Survey(Folder):
    """Notes each linear map where `Folder` would compute it. The sets of columns are arrays of booleans."""

    def __init__(self, graph: EnergyGraph) -> None:
        super().__init__(graph)
        # For each block of a map: its source, the columns that it reads and writes, and which pairs of those it joins.
        self.links: dict[fx.Node, list[tuple[fx.Node, np.ndarray, np.ndarray, np.ndarray]]] = {}
        self.nonzero: dict[fx.Node, np.ndarray] = {}  # where absent, any column may be
        self.whole: set[fx.Node] = set()  # some op reads all their columns
        self.wanted: dict[fx.Node, list[np.ndarray]] = defaultdict(list)  # the columns that maps and kernels read

    def compute(self, node: fx.Node) -> fx.Node:
        if (found := self.pending.get(node)) is not None:
            self.links[node] = self._links_of(found.map, node.meta["val"].dtype)
            bias = found.map.bias
            self.nonzero[node] = np.zeros(found.map.width, bool) if bias is None else (bias != 0).any(0).numpy()
            self.whole.update(factor for _, factor in found.row_factors)
            if found.map.dense:
                del self.pending[node]
        return node

    @staticmethod
    def _links_of(linear: LinearMap, dtype: torch.dtype) -> list[Any]:
        sizes = [block.values.abs().amax(0) if linear.dense else block.values.abs() for _, block in linear.parts]
        links = []
        for (source, block), own in zip(linear.parts, sizes):
            largest = torch.stack([x.max() for (other, _), x in zip(linear.parts, sizes) if other is source]).max()
            joined = counts(own, largest, dtype) if linear.dense else own != 0
            links.append((source, block.reads.numpy(), block.writes.numpy(), joined.numpy()))
        return links

    def nonzero_columns(self, node: fx.Node) -> np.ndarray:
        return self.nonzero[node] if node in self.nonzero else np.ones(_width(node), bool)

    def live_columns(self, node: fx.Node) -> np.ndarray:
        live = np.full(_width(node), node in self.whole)
        for columns in self.wanted[node]:
            live[columns] = True
        return live

    def pass_zeros_through_map(self, node: fx.Node) -> None:
        for source, reads, writes, joined in self.links[node]:
            given = self.nonzero_columns(source)[reads]
            self.nonzero[node][writes[joined[given].any(0) if joined.ndim == 2 else joined & given]] = True

    def pass_reads_through_map(self, node: fx.Node) -> None:
        live = self.live_columns(node)
        for source, reads, writes, joined in self.links[node]:
            needed = live[writes]
            self.wanted[source].append(reads[joined[:, needed].any(1) if joined.ndim == 2 else joined & needed])

    def pass_zeros_through_kernel(self, node: fx.Node, polynomial: Polynomial) -> list[np.ndarray]:
        """Return, for each term, the channels in which it need not be zero."""
        given = list(map(self.nonzero_columns, call_of(node).inputs))
        results, terms = [np.zeros(size, bool) for size in polynomial.output_sizes], []
        for (channels, output, factors), _ in polynomial.terms:
            own = (given[slot.operand][_columns(slot, channels)] for slot in factors)
            terms.append(functools.reduce(operator.and_, own, np.ones(channels, bool)))
            results[output.operand][_columns(output, channels)[terms[-1]]] = True
        self.nonzero.update({item: results[item.args[1]] for item in node.users})  # type: ignore[index]
        return terms

    def pass_reads_through_kernel(self, node: fx.Node, polynomial: Polynomial, terms: list[np.ndarray]) -> None:
        """Also takes from `terms` the channels whose results nothing reads."""
        inputs, live = call_of(node).inputs, [np.zeros(size, bool) for size in polynomial.output_sizes]
        item: Any
        for item in node.users:
            live[item.args[1]] |= self.live_columns(item)
        for ((channels, output, factors), _), needed in zip(polynomial.terms, terms):
            needed &= live[output.operand][_columns(output, channels)]
            for slot in factors:
                self.wanted[inputs[slot.operand]].append(_columns(slot, channels)[needed])
