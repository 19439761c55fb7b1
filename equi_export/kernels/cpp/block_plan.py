"""A block matrix as blocks.cpp reads it: a plan of strided steps, and weights packed in panels."""

import hashlib
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from equi_export.kernels.block_matrix import BlockMatrix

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


def pack(matrix: BlockMatrix, dtype: torch.dtype, vector_bytes: int) -> tuple[Tensor, Tensor]:
    """The packed weights and the plan. Equal blocks, such as the components of an irrep, share their weights."""
    panel = 2 * vector_bytes // dtype.itemsize
    packed: dict[bytes, tuple[int, Tensor]] = {}
    steps, size = [], 0
    for block in matrix.blocks:
        (reads, by_read), (writes, by_write) = block.reads.sort(), block.writes.sort()
        values = block.values.to(dtype)[:, by_read][:, :, by_write]
        for columns, write, write_stride in _runs(writes.tolist()):
            for rows, read, read_stride in _runs(reads.tolist()):
                part = values[:, rows, columns]
                classes, depth, width = part.shape
                panels = torch.nn.functional.pad(part, (0, -width % panel)).unflatten(2, (-1, panel))
                panels = panels.transpose(1, 2).contiguous()
                key = hashlib.sha256(panels.numpy().data).digest()
                if key not in packed:
                    packed[key] = size, panels.flatten()
                    size += panels.numel()
                class_stride = panels[0].numel() if classes > 1 else 0
                steps.append([read, read_stride, depth, write, write_stride, width, packed[key][0], class_stride])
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
    return torch.cat([panels for _, panels in packed.values()]), torch.tensor(plan, dtype=torch.int64)
