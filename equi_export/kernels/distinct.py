"""The distinct values among a graph's edges. Their number is data."""

import torch
from torch import Tensor

from equi_export.kernels.cpp import launch
from equi_export.torch_private.core import check_sizes

_FEWEST_DISTINCT = 2  # as in kernel.h


@torch.library.custom_op("equi_export::find_distinct", mutates_args=(), device_types="cpu")
def find_distinct(lengths: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct lengths, their pairs, and which of them each edge has. CPU only."""
    kept_lengths, kept_pairs = (x.new_empty(max(len(x), _FEWEST_DISTINCT)) for x in (lengths, pairs))
    which = pairs.new_empty(len(pairs))
    count = launch.find_distinct(lengths, pairs, kept_lengths, kept_pairs, which)
    return kept_lengths[:count], kept_pairs[:count], which


@find_distinct.register_fake
def _(lengths: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size(min=_FEWEST_DISTINCT)
    return lengths.new_empty(count), pairs.new_empty(count), pairs.new_empty(pairs.shape[0])


def distinct_rows(index: Tensor, bound: int) -> tuple[Tensor, Tensor]:
    """Return the rows below `bound` that `index` names, perhaps with row 0 or 1, and which of them each entry names."""
    if not index.is_cuda:
        return find_distinct(torch.zeros_like(index, dtype=torch.float32), index)[1:]
    # The size of this result makes the host wait for the GPU.
    used = (torch.arange(bound, device=index.device) < _FEWEST_DISTINCT).index_fill(0, index, True)
    rows = used.nonzero()[:, 0]
    check_sizes(rows.shape[0] >= _FEWEST_DISTINCT)
    return rows, torch.searchsorted(rows.contiguous(), index)
