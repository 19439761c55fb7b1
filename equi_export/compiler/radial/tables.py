"""Radial functions as tables, with a row of coefficients for each pair of elements and interval of distance.

Small tables are stored in the package. Of larger ones only the intervals are, and each call computes the rows that its
edges fall in, from the radial networks in float64. Nothing is kept, so no result depends on an earlier call.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.probe import run_widened, widened_copy
from equi_export.compiler.graph import EnergyGraph, Target
from equi_export.compiler.log import Progress
from equi_export.compiler.radial.feeding import column_orders, connect
from equi_export.compiler.radial.knots import TOLERANCE, ZONE, Intervals, Knots
from equi_export.compiler.radial.last_layer import without_last_layers
from equi_export.compiler.radial.packing import packed
from equi_export.compiler.radial.pairs import Pairs
from equi_export.compiler.radial.sharing import traced_with_slopes
from equi_export.kernels.assertions import declared_in_range, require
from equi_export.kernels.block_matrix import Block, BlockMatrix
from equi_export.kernels.block_product import BlockProduct
from equi_export.kernels.distinct import distinct_rows
from equi_export.package.manifest import Manifest, TableFacts
from equi_export.polynomial.weights import ColumnOrder

MAX_STORED_BYTES = 2**26


def tabulate_radial_functions(graph: EnergyGraph, progress: Progress) -> Manifest:
    layouts = column_orders(graph, tabulate=True)
    tables = Tables(graph.radial_part, layouts, [use.dtype for use in graph.radial_uses], progress)
    graph.table_rows = connect(graph, layouts, tables)
    return {"tables": tables.facts}


class Tables(torch.nn.Module):
    def __init__(
        self, part: EnergyGraph, layouts: Sequence[ColumnOrder], dtypes: Sequence[torch.dtype], progress: Progress
    ) -> None:
        super().__init__()
        pairs, target = Pairs(part), part.target
        hidden, last_layers = without_last_layers(part)
        matrices = [None if x is None else x[:, layout.columns] for x, layout in zip(last_layers, layouts)]
        functions = functools.partial(pairs.with_slopes, functools.partial(run_widened, hidden))
        is_packed = any(layout.is_packed for layout in layouts)
        knots = Knots(functions, matrices, pairs.ends.shape[1], pairs.cutoff, is_packed, progress)
        intervals = knots.intervals
        self.pairs, self.zones, self.shortest = pairs, knots.zones, knots.shortest
        self.starts, self.counts, self.middles = map(torch.nn.Buffer, (knots.starts, knots.counts, intervals.middles))
        self.rates = torch.nn.Buffer(torch.where(intervals.radii > 0, 1 / intervals.radii, 0))

        size = len(intervals.pairs) * sum(layout.size * dtype.itemsize for layout, dtype in zip(layouts, dtypes))
        self.rows: torch.nn.Module
        # Packed tables have more rows, and on a GPU computing them adds a wait to each call.
        is_stored = size <= MAX_STORED_BYTES * (2 if is_packed else 1)
        if is_stored:
            self.rows = _StoredRows(intervals.quintics(functions), matrices, layouts, dtypes)
        else:
            in_float64 = traced_with_slopes(widened_copy(hidden), pairs, None, torch.float64, target)
            self.rows = _ComputedRows(in_float64, intervals, matrices, layouts, dtypes, target)
        value_error, slope_error = knots.errors.tolist()
        self.facts: TableFacts = {
            "shortest": self.shortest,
            "pairs": pairs.ends.shape[1],
            "intervals": int((intervals.radii > 0).sum()),
            "bytes": size,
            "stored": is_stored,
            "tolerance": TOLERANCE,
            "value_error": value_error,
            "slope_error": slope_error,
        }

    def forward(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor
    ) -> list[Tensor]:
        lengths = torch.linalg.vector_norm(vectors, dim=1)
        with torch.no_grad():
            reached = require(
                ~(lengths < self.shortest),
                f"edge_vectors holds an edge shorter than {self.shortest:g} A, where the tables end",
            )
            zones = (lengths - self.shortest) / ZONE
            zone = torch.where(inside, zones.long().clamp(0, self.zones - 1), self.zones)
            entry = self.pairs(species, centres, neighbours) * (self.zones + 1) + zone
            count = self.counts[entry]
            part = torch.minimum(((zones - zone) * count).long(), count - 1).clamp(min=0)
            intervals = torch.where(reached, self.starts[entry] + part, 0)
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
        quintics = Intervals(self.pairs[used], self.middles[used], self.radii[used]).quintics(self._in_pairs)
        return rows, [layer(x.to(dtype)) for x, layer, dtype in zip(quintics, self.last_layers, self.dtypes)]

    def _in_pairs(self, pairs: Tensor, lengths: Tensor) -> list[tuple[Tensor, Tensor]]:
        outputs = self.functions(pairs, lengths)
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
