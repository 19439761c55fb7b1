"""A frozen linear layer, as dense blocks between any columns of its input and its output."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor


class Block(NamedTuple):
    """output[:, writes] += input[:, reads] @ values[the row's class]"""

    reads: Tensor
    writes: Tensor
    values: Tensor  # float64, [classes or 1, reads, writes]


class BlockMatrix(NamedTuple):
    input_size: int
    output_size: int
    blocks: tuple[Block, ...]

    @property
    def classes(self) -> int:
        return max(len(block.values) for block in self.blocks)

    @property
    def is_whole(self) -> bool:
        """Whether it is one matrix for all rows, with every input and output column in it once."""
        if len(self.blocks) > 1 or self.classes > 1:
            return False
        sides = zip(self.blocks[0], (self.input_size, self.output_size))
        return all(sorted(columns.tolist()) == list(range(size)) for columns, size in sides)

    def transposed(self) -> BlockMatrix:
        blocks = tuple(Block(block.writes, block.reads, block.values.mT) for block in self.blocks)
        return BlockMatrix(self.output_size, self.input_size, blocks)


class DistinctPanels:
    """Numbers the pieces of a matrix, so that equal ones, such as those of an irrep's components, are stored once.

    Their last bits may differ, since each has been multiplied by a coefficient of its own.
    """

    def __init__(self) -> None:
        self.panels: list[Tensor] = []
        self._by_sketch: dict[object, list[int]] = defaultdict(list)

    def number(self, panel: Tensor) -> int:
        """`panel` is in float64."""
        alike = self._by_sketch[panel.shape, f"{float(panel.abs().sum()):.5e}"]
        for i in alike:
            if torch.allclose(panel, self.panels[i], rtol=1e-13, atol=1e-15 * float(panel.abs().max())):
                return i
        alike.append(len(self.panels))
        self.panels.append(panel)
        return alike[-1]
