"""The distinct (length, pair of elements) among a graph's edges. CPU only: their number is data."""

from __future__ import annotations

import torch
from torch import Tensor

from equi_export.kernels.cpp import launch

_FEWEST_DISTINCT = 2  # as in kernel.h


@torch.library.custom_op("equi_export::find_distinct", mutates_args=(), device_types="cpu")
def find_distinct(lengths: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct lengths, their pairs, and which of them each edge has."""
    kept_lengths, kept_pairs = (x.new_empty(max(len(x), _FEWEST_DISTINCT)) for x in (lengths, pairs))
    which = pairs.new_empty(len(pairs))
    count = launch.find_distinct(lengths, pairs, kept_lengths, kept_pairs, which)
    return kept_lengths[:count], kept_pairs[:count], which


@find_distinct.register_fake
def _(lengths: Tensor, pairs: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    count = torch.library.get_ctx().new_dynamic_size(min=_FEWEST_DISTINCT)
    return lengths.new_empty(count), pairs.new_empty(count), pairs.new_empty(pairs.shape[0])
