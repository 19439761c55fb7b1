"""Exact radial functions, computed once for the edges that share a length, as i->j and j->i do.

Their slopes are computed with them. So the backward pass needs no gradient of the weights, and
still gives each of the two edges its own.
"""

from collections.abc import Sequence

import torch
from torch import Tensor, fx

from equi_export.compiler.graph import EnergyGraph
from equi_export.compiler.passes.linear import fold_linear_maps
from equi_export.compiler.radial.feeding import column_orders, connect
from equi_export.compiler.radial.pairs import Pairs
from equi_export.compiler.tracing.rewrites import simplify
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.compiler.tracing.trace import trace
from equi_export.kernels.distinct import find_distinct
from equi_export.polynomial.weights import ColumnOrder

_EXAMPLE_EDGES = 1009


def share_radial_functions(graph: EnergyGraph) -> None:
    if graph.radial_uses:
        layouts, vectors = column_orders(graph, tabulate=False), graph.inputs[3]
        connect(graph, layouts, SharedFunctions(graph.radial_part, layouts, vectors.meta["val"].dtype))


class _WithSlopes(torch.nn.Module):
    def __init__(self, part: fx.GraphModule, pairs: Pairs, layouts: Sequence[ColumnOrder] | None) -> None:
        super().__init__()
        self.part, self.pairs = part, pairs
        self.columns = [torch.tensor(layout.columns) for layout in layouts or ()]

    def forward(self, pairs: Tensor, lengths: Tensor) -> list[Tensor]:
        functions = enumerate(self.pairs.with_slopes(self.part, pairs, lengths))
        return [y.index_select(1, self.columns[i]) if self.columns else y for i, both in functions for y in both]


def traced_with_slopes(
    part: fx.GraphModule, pairs: Pairs, layouts: Sequence[ColumnOrder] | None, dtype: torch.dtype, device: torch.device
) -> fx.GraphModule:
    """Return a graph from the pairs and lengths of some edges to each function's values and slopes, in turn."""
    module = _WithSlopes(part, pairs, layouts).to(device)
    example = [torch.ones(_EXAMPLE_EDGES, dtype=kind, device=device) for kind in (torch.int64, dtype)]
    traced = trace(module, Signature(module, example, {}), [{0: Axis(required=True, name="U")}] * 2)
    simplify(traced.graph)
    return traced.graph


def with_block_products(functions: fx.GraphModule, part: EnergyGraph) -> fx.GraphModule:
    graph = EnergyGraph(functions, part.target, part.count, part.cutoff)
    if part.target.backend == "cpp":
        fold_linear_maps(graph)
    return graph.tidy()


class SharedFunctions(torch.nn.Module):
    def __init__(self, part: EnergyGraph, layouts: Sequence[ColumnOrder], dtype: torch.dtype) -> None:
        super().__init__()
        self.pairs = Pairs(part)
        functions = traced_with_slopes(part.module, self.pairs, layouts, dtype, part.target.device)
        self.functions = with_block_products(functions, part)

    def forward(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor
    ) -> list[Tensor]:
        lengths = torch.linalg.vector_norm(vectors, dim=1)
        with torch.no_grad():
            kept_lengths, kept_pairs, which = find_distinct(lengths, self.pairs(species, centres, neighbours))
            return [lengths, which, *self.functions(kept_pairs, kept_lengths)]
