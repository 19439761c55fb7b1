"""Radial functions as tables, with a row of coefficients for each pair of elements and interval of distance.

Small tables are stored in the package. Of larger ones only the intervals are, and each call computes the rows that its
edges fall in, from the radial networks in float64. Nothing is kept, so no result depends on an earlier call.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.probe import run_widened, widened_copy
from equi_export.compiler.graph import EnergyGraph, Target, call_of
from equi_export.compiler.log import Progress, warn
from equi_export.compiler.radial.feeding import column_orders, connect
from equi_export.compiler.radial.knots import PAIRS_AT_A_TIME, Demands, Functions, Intervals, Knots, NotSmooth, Zones
from equi_export.compiler.radial.last_layer import without_last_layers
from equi_export.compiler.radial.packing import packed
from equi_export.compiler.radial.pairs import Pairs
from equi_export.compiler.radial.sharing import traced_with_slopes, with_block_products
from equi_export.compiler.radial.unfit import UnfitForTables
from equi_export.compiler.radial_form import TOLERANCES, RadialForm
from equi_export.kernels.assertions import declared_in_range, require
from equi_export.kernels.block_matrix import Block, BlockMatrix
from equi_export.kernels.block_product import BlockProduct
from equi_export.kernels.distinct import distinct_rows
from equi_export.kernels.selection import backend
from equi_export.package.manifest import Manifest, TableFacts
from equi_export.polynomial.weights import ColumnOrder

MAX_STORED_BYTES = 2**26
# In Å. Many radial functions divide by the length, so the first knot cannot be at 0. Its quintic serves down to there.
_FIRST_KNOT = 1e-5
# Where the tables end if a function has a pole at 0.
_SHORTEST_WITH_A_POLE = 0.2


def tabulate_radial_functions(graph: EnergyGraph, form: RadialForm, progress: Progress) -> Manifest:
    """Tables that were asked for may end short of a length of 0, where a function cannot be followed that far."""
    if not graph.radial_uses:
        raise UnfitForTables("the model has no learned function of an edge's length and elements alone")
    for name in _untabulated_convolutions(graph):
        (warn if form.was_asked_for else progress)(
            f"left the weights of {name} untabulated: they depend on more than an edge's length and elements"
        )
    layouts = column_orders(graph, tabulate=True)
    dtypes = [use.dtype for use in graph.radial_uses]
    fit = functools.partial(Tables, graph.radial_part, layouts, dtypes, form.table_precision, progress)
    try:
        tables = fit(shortest=0.0)
    except NotSmooth as failure:
        if not form.was_asked_for or failure.start >= _SHORTEST_WITH_A_POLE:
            raise
        warn(f"found that {failure}. The package refuses edges under {_SHORTEST_WITH_A_POLE} Å.")
        tables = fit(shortest=_SHORTEST_WITH_A_POLE)
    graph.table_rows = connect(graph, layouts, tables)
    return {"tables": tables.facts}


def _untabulated_convolutions(graph: EnergyGraph) -> list[str]:
    served = {use.layer for use in graph.radial_uses}
    kernels = [node for node in graph.nodes if (layer := graph.layer(node)) is not None and layer.has_kernel]
    return [graph.layer_name(node) for node in kernels if node not in served and len(call_of(node).indices) > 1]


class Tables(torch.nn.Module):
    def __init__(
        self,
        part: EnergyGraph,
        layouts: Sequence[ColumnOrder],
        dtypes: Sequence[torch.dtype],
        precision: Any,
        progress: Progress,
        shortest: float,
    ) -> None:
        super().__init__()
        pairs, target = Pairs(part), part.target
        hidden, last_layers = without_last_layers(part)
        matrices = [None if x is None else x[:, layout.columns] for x, layout in zip(last_layers, layouts)]

        @functools.cache
        def in_float64(device: torch.device) -> fx.GraphModule:
            with backend("aten"):
                return traced_with_slopes(widened_copy(hidden, device), pairs, None, torch.float64, device)

        is_packed, is_tight = any(layout.is_packed for layout in layouts), precision == torch.float64
        row_bytes = sum(layout.size * dtype.itemsize for layout, dtype in zip(layouts, dtypes))
        # Packed and tight tables have more rows. Computing those in each call makes a GPU wait, or gains nothing.
        most_stored = MAX_STORED_BYTES * (2 if is_packed or is_tight else 1) / row_bytes
        demands = Demands(TOLERANCES[precision], is_packed, most_stored if is_tight else math.inf)
        self.pairs, self.shortest, self.zones = pairs, shortest, Zones.between(shortest or _FIRST_KNOT, pairs.cutoff)
        demands.check_size(pairs.ends.shape[1] * self.zones.fewest_intervals)
        functions: Functions = functools.partial(pairs.with_slopes, functools.partial(run_widened, hidden))
        if pairs.ends.shape[1] > PAIRS_AT_A_TIME:  # tracing takes a second, and then halves the work
            functions = functools.partial(_in_pairs, in_float64(torch.device("cpu")))
        knots = Knots(functions, matrices, pairs.ends.shape[1], self.zones, demands, progress)
        count = len(knots.intervals.pairs)
        is_stored = count <= most_stored
        # The number of rows is compiled in. Rounded up, it is likely to be the same for another set of weights.
        spare = pairs.ends.shape[1] * 2 ** math.ceil(math.log2(count / pairs.ends.shape[1])) - count
        intervals = Intervals(*(torch.cat([x, x[-1:].expand(spare)]) for x in knots.intervals))
        self.starts, self.counts, self.middles = map(torch.nn.Buffer, (knots.starts, knots.counts, intervals.middles))
        self.rates = torch.nn.Buffer(torch.where(intervals.radii > 0, 1 / intervals.radii, 0))

        self.rows: torch.nn.Module
        if is_stored:
            self.rows = _StoredRows(intervals.quintics(functions), matrices, layouts, dtypes)
        else:
            of_each_call = with_block_products(in_float64(target.device), part)
            self.rows = _ComputedRows(of_each_call, intervals, matrices, layouts, dtypes, target)
        value_error, slope_error = knots.errors.tolist()
        self.facts: TableFacts = {
            "shortest": self.shortest,
            "pairs": pairs.ends.shape[1],
            "intervals": int((intervals.radii > 0).sum()),
            "bytes": count * row_bytes,
            "stored": is_stored,
            "tolerance": demands.tolerance,
            "value_error": value_error,
            "slope_error": slope_error,
        }

    def forward(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor
    ) -> list[Tensor]:
        lengths = torch.linalg.vector_norm(vectors, dim=1)
        with torch.no_grad():
            positions, zones = self.zones.positions(lengths), self.zones.total
            zone = torch.where(inside, positions.long().clamp(0, zones - 1), zones)
            entry = self.pairs(species, centres, neighbours) * (zones + 1) + zone
            count = self.counts[entry]
            intervals = self.starts[entry] + torch.minimum(((positions - zone) * count).long(), count - 1).clamp(min=0)
            if self.shortest:
                message = f"edge_vectors holds an edge shorter than {self.shortest:g} A, where the tables end"
                intervals = torch.where(require(~(lengths < self.shortest), message), intervals, 0)
            rows, tables = self.rows(intervals)
        places = (lengths - self.middles.to(lengths.dtype)[intervals]) * self.rates.to(lengths.dtype)[intervals]
        operands = [x for table in tables for x in (table, places.detach().to(table.dtype)[:, None])]
        return [places, declared_in_range(rows, tables[0].shape[0]), *operands]


class _StoredRows(torch.nn.Module):
    def __init__(
        self,
        quintics: Sequence[Tensor],
        matrices: Sequence[Tensor | None],
        layouts: Sequence[ColumnOrder],
        dtypes: Sequence[torch.dtype],
    ) -> None:
        super().__init__()
        self.tables = torch.nn.ParameterList(
            _Plain(matrix, layout, torch.float64)(x).to(dtype)
            for x, matrix, layout, dtype in zip(quintics, matrices, layouts, dtypes)
        ).requires_grad_(False)

    def forward(self, intervals: Tensor) -> tuple[Tensor, list[Tensor]]:
        return intervals, list(self.tables)


class _ComputedRows(torch.nn.Module):
    def __init__(
        self,
        functions: fx.GraphModule,
        intervals: Intervals,
        matrices: Sequence[Tensor | None],
        layouts: Sequence[ColumnOrder],
        dtypes: Sequence[torch.dtype],
        target: Target,
    ) -> None:
        super().__init__()
        self.functions, self.dtypes = functions, dtypes
        self.pairs, self.middles, self.radii = map(torch.nn.Buffer, intervals)
        self.last_layers = torch.nn.ModuleList(
            _Product(matrix, layout, dtype, target)
            if matrix is not None and target.lanes(dtype)
            else _Plain(matrix, layout, dtype)
            for matrix, layout, dtype in zip(matrices, layouts, dtypes)
        )

    def forward(self, intervals: Tensor) -> tuple[Tensor, list[Tensor]]:
        used, rows = distinct_rows(intervals, len(self.pairs))
        intervals_used = Intervals(self.pairs[used], self.middles[used], self.radii[used])
        quintics = intervals_used.quintics(functools.partial(_in_pairs, self.functions))
        return rows, [layer(x.to(dtype)) for x, layer, dtype in zip(quintics, self.last_layers, self.dtypes)]


def _in_pairs(functions: fx.GraphModule, pairs: Tensor, lengths: Tensor) -> list[tuple[Tensor, Tensor]]:
    outputs = functions(pairs, lengths)
    return list(zip(outputs[::2], outputs[1::2]))


def _order(layout: ColumnOrder) -> Tensor:
    return torch.tensor(layout.places).flatten().argsort()


class _Product(torch.nn.Module):
    """Makes a table's rows from the quintics of a network's hidden values."""

    def __init__(self, matrix: Tensor, layout: ColumnOrder, dtype: torch.dtype, target: Target) -> None:
        super().__init__()
        reads = torch.arange(len(layout.places) * len(matrix)).view(len(layout.places), -1)
        blocks = tuple(Block(*columns, matrix[None]) for columns in zip(reads, torch.tensor(layout.places)))  # type: ignore[call-arg]
        self.product = BlockProduct(BlockMatrix(reads.numel(), layout.size, blocks), dtype, target.vector_bytes).product

    def forward(self, quintics: Tensor) -> Tensor:
        return self.product(quintics.flatten(1), None)


class _Plain(torch.nn.Module):
    """Makes a table's rows in plain ops, from the quintics of hidden values or, with no matrix, of the function."""

    def __init__(self, matrix: Tensor | None, layout: ColumnOrder, dtype: torch.dtype) -> None:
        super().__init__()
        self.matrix = None if matrix is None else torch.nn.Buffer(matrix.to(dtype))
        self.columns, self.order = torch.nn.Buffer(torch.tensor(layout.columns)), torch.nn.Buffer(_order(layout))
        self.is_packed = layout.is_packed

    def forward(self, quintics: Tensor) -> Tensor:
        wide = quintics.index_select(2, self.columns) if self.matrix is None else quintics @ self.matrix
        return (packed(wide) if self.is_packed else wide).flatten(1).index_select(1, self.order)
