"""A block matrix as blocks.cpp reads it: a plan of strided steps, and weights packed in panels."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from equi_export.kernels.block_matrix import BlockMatrix, DistinctPanels

# A step's weights stay in the cache while a batch of rows passes over them.
_STEP_COLUMNS = 256


def _runs(columns: Sequence[int]) -> Iterator[tuple[slice, int, int]]:
    """Stretches of evenly rising columns, as (positions, first column, stride)."""
    begin = 0
    while begin < len(columns):
        end = begin + 1
        stride = max(columns[end] - columns[begin], 1) if end < len(columns) else 1
        while end < min(len(columns), begin + _STEP_COLUMNS) and columns[end] - columns[end - 1] == stride:
            end += 1
        yield slice(begin, end), columns[begin], stride
        begin = end


def _taken(values: Tensor, axis: int, positions: Tensor) -> Tensor:
    """`index_select`, without a copy where the positions are adjacent."""
    is_adjacent = torch.equal(positions, positions[0] + torch.arange(len(positions)))
    return (
        values.narrow(axis, int(positions[0]), len(positions)) if is_adjacent else values.index_select(axis, positions)
    )


def pack(matrix: BlockMatrix, dtype: torch.dtype, vector_bytes: int) -> tuple[Tensor, Tensor]:
    """The packed weights and the plan. Equal blocks, such as the components of an irrep, share their weights."""
    panel = 2 * vector_bytes // dtype.itemsize
    packed: list[Tensor] = []
    distinct, offsets, steps = DistinctPanels(), [0], []
    for block in matrix.blocks:
        (reads, by_read), (writes, by_write) = block.reads.sort(), block.writes.sort()
        for columns, write, write_stride in _runs(writes.tolist()):
            for rows, read, read_stride in _runs(reads.tolist()):
                part = _taken(_taken(block.values, 1, by_read[rows]), 2, by_write[columns])
                classes, depth, width = part.shape
                if (number := distinct.number(part)) == len(packed):
                    panels = torch.nn.functional.pad(part.to(dtype), (0, -width % panel)).unflatten(2, (-1, panel))
                    packed.append(panels.transpose(1, 2).flatten())
                    offsets.append(offsets[-1] + len(packed[-1]))
                class_stride = len(packed[number]) // classes if classes > 1 else 0
                steps.append([read, read_stride, depth, write, write_stride, width, offsets[number], class_stride])
    steps.sort(key=lambda step: step[6])

    written = torch.zeros(matrix.output_size, dtype=torch.bool)
    clear, accumulates = False, []
    for _, _, _, write, write_stride, width, _, _ in steps:
        own = written[write : write + write_stride * width : write_stride]
        accumulates.append(bool(own.any()))
        clear |= accumulates[-1] and not own.all()
        own.fill_(True)
    clear |= not written.all()
    work = sum(step[2] * step[5] for step in steps)
    plan = [2 * vector_bytes, matrix.input_size, matrix.output_size, matrix.classes, clear, work, len(steps)]
    plan += [field for step, accumulate in zip(steps, accumulates) for field in (*step, accumulate)]
    return torch.cat(packed), torch.tensor(plan, dtype=torch.int64)
