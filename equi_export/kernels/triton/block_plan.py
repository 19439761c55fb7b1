"""A block matrix as block_kernel.py reads it: tiles of output columns, each a sum of steps."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor

from equi_export.kernels.block_matrix import Block, BlockMatrix, DistinctPanels

_DEPTH = 16
_RUN = 4  # a thread reads or writes so many columns in one instruction, if they are adjacent and aligned


class Tiles(NamedTuple):
    """A step multiplies some input columns by one panel of weights.

    Lists of columns are padded with -1. If all columns come in runs, only the first of each is listed.
    """

    weights: Tensor  # [panels, parts, width, depth]
    reads: Tensor  # [steps, depth or a quarter of it]
    writes: Tensor  # [tiles, width or a quarter of it]
    steps: Tensor  # [steps, 2]: the panel of class 0, and how many panels further that of each next class is
    spans: Tensor  # [tiles, 2]: the first step of each, and the end of its steps


def plan_tiles(matrix: BlockMatrix, dtype: torch.dtype) -> Tiles:
    """Equal panels, such as those of an irrep's components, are stored once."""
    blocks = [_in_order(block) for block in matrix.blocks]
    groups = _columns_by_writers(blocks, matrix.output_size)
    reads_runs = matrix.input_size % _RUN == 0 and all(_is_in_runs(block.reads) for block in blocks)
    writes_runs = all(map(_is_in_runs, groups.values()))
    # Triton's matrix product takes powers of two from 16. Larger tiles than these spill registers.
    most = 64 if reads_runs and writes_runs and dtype == torch.float32 else 32
    width = min(max(16, 1 << (max(len(block.writes) for block in blocks) - 1).bit_length()), most)
    distinct, offsets = DistinctPanels(), [0]
    steps: list[list[int]] = []
    reads, writes, spans = [], [], []
    for writers, columns in groups.items():
        for tile in columns.split(width):
            first = len(steps)
            for block in (blocks[i] for i in writers):
                values = block.values[:, :, torch.searchsorted(block.writes, tile)]
                for read, part in zip(block.reads.split(_DEPTH), values.split(_DEPTH, dim=1)):
                    padded = torch.nn.functional.pad(part, (0, width - len(tile), 0, _DEPTH - len(read))).contiguous()
                    if (number := distinct.number(padded)) + 1 == len(offsets):
                        offsets.append(offsets[-1] + len(padded))
                    reads.append(_padded(read, _DEPTH)[:: _RUN if reads_runs else 1])
                    steps.append([offsets[number], int(len(padded) > 1)])
            writes.append(_padded(tile, width)[:: _RUN if writes_runs else 1])
            spans.append([first, len(steps)])
    weights = _in_parts(torch.cat([padded.mT for padded in distinct.panels]), dtype)
    return Tiles(weights, torch.stack(reads), torch.stack(writes), torch.tensor(steps), torch.tensor(spans).int())


def _in_parts(panels: Tensor, dtype: torch.dtype) -> Tensor:
    """A float32 weight is kept as a high and a low part, each of the 11 bits that tensor cores take."""
    if dtype == torch.float64:
        return panels[:, None].contiguous()

    def rounded(x: Tensor) -> Tensor:
        return ((x.float().view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)

    return torch.stack([rounded(panels), rounded(panels - rounded(panels))], 1).contiguous()


def _is_in_runs(columns: Tensor) -> bool:
    starts = columns[::_RUN, None] // _RUN * _RUN
    return torch.equal((starts + torch.arange(_RUN)).flatten(), columns)


def _padded(columns: Tensor, size: int) -> Tensor:
    return torch.nn.functional.pad(columns, (0, size - len(columns)), value=-1).int()


def _in_order(block: Block) -> Block:
    """The same block with rising columns, each of which it writes once."""
    (reads, by_read), (writes, places) = block.reads.sort(stable=True), block.writes.unique(return_inverse=True)
    values = block.values.new_zeros(len(block.values), len(reads), len(writes))
    return Block(reads, writes, values.index_add_(2, places, block.values[:, by_read]))


def _columns_by_writers(blocks: list[Block], size: int) -> dict[tuple[int, ...], Tensor]:
    """Output columns, grouped by the blocks that add to them. Those with none still have to be set to zero."""
    writers: list[list[int]] = [[] for _ in range(size)]
    for i, block in enumerate(blocks):
        for column in block.writes.tolist():
            writers[column].append(i)
    groups = defaultdict(list)
    for column, own in enumerate(writers):
        groups[tuple(own)].append(column)
    return {own: torch.tensor(columns) for own, columns in groups.items()}
