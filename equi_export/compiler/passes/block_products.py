"""Putting block products into a graph, with one in the place of several that read the same wide operand.

A gate cuts the result of a linear layer into pieces. As separate products, each would write a gradient as wide as the
operand, and the convolution before them could not run in tiles.
"""

import itertools
import operator
from collections import defaultdict

import torch
from torch import fx

from equi_export.compiler.graph import EnergyGraph
from equi_export.kernels.block_matrix import BlockMatrix
from equi_export.kernels.block_product import BlockProduct

aten = torch.ops.aten
_Planned = tuple[fx.Node, BlockMatrix]  # a stand-in for the product's result, and its matrix


class BlockProducts:
    def __init__(self, graph: EnergyGraph) -> None:
        self.graph = graph
        self.planned: dict[tuple[fx.Node, torch.dtype], list[_Planned]] = defaultdict(list)

    def add(self, before: fx.Node, operand: fx.Node, matrix: BlockMatrix, dtype: torch.dtype) -> fx.Node:
        """Return a node that stands for the product until `finish`."""
        stand_in = self.graph.add(before, aten.alias.default, operand)
        self.planned[operand, dtype].append((stand_in, matrix))
        return stand_in

    def finish(self) -> None:
        for (_, dtype), planned in self.planned.items():
            # A joint result has to be cut up, and the gradients of its pieces joined.
            saved = (len(planned) - 1) * planned[0][1].input_size
            is_joint = saved > 2 * sum(matrix.output_size for _, matrix in planned)
            for members in [planned] if is_joint else [[one] for one in planned]:
                self._multiply(members, dtype)

    def _multiply(self, members: list[_Planned], dtype: torch.dtype) -> None:
        graph, first = self.graph, min(stand_in for stand_in, _ in members)
        widths, input_size = [matrix.output_size for _, matrix in members], members[0][1].input_size
        starts = itertools.accumulate(widths, initial=0)
        blocks = [one._replace(writes=one.writes + at) for (_, own), at in zip(members, starts) for one in own.blocks]
        matrix, operand = BlockMatrix(input_size, sum(widths), tuple(blocks)), first.args[0]
        rows = graph.add(
            first, aten.reshape.default, operand, [graph.add(first, aten.sym_size.int, operand, 0), input_size]
        )
        product = BlockProduct(matrix, dtype, graph.target.vector_bytes)
        results = [graph.add(first, product, rows, graph.species if matrix.classes > 1 else None)]
        if len(members) > 1:
            pieces = graph.add(first, aten.split_with_sizes.default, results[0], widths, 1)
            results = [graph.add(first, operator.getitem, pieces, i) for i in range(len(members))]
        for (stand_in, _), result in zip(members, results):
            stand_in.replace_all_uses_with(result)
