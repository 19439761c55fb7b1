"""Checking and sorting an index once, for all the kernels of a step. Nothing here waits for the GPU."""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from equi_export.kernels.assertions import declared_in_range, is_declared_in_range, require
from equi_export.torch_private.core import version_of
from equi_export.torch_private.tracing import statically_known_true

RECORD = 4  # how many 32-bit numbers a kernel reads in one instruction
_LIMIT = 2**31  # of what such a number can hold


class _Preferences(NamedTuple):
    needed: Tensor
    ranks: Tensor | int
    kinds: Tensor


_PREFERENCES = WeakIdKeyDictionary()


def with_preferences(index: Tensor, needed: Tensor, ranks: Tensor | int, kinds: Tensor) -> Tensor:
    """Return a view of `index`, with advice for the kernels that group their rows by it.

    Args:
        index: Its entries are known to be positions in `kinds`.
        needed: False for the rows that add nothing to any result. They are skipped, and their gradients are zero.
        ranks: Each group's rows are visited in the order of these numbers.
        kinds: The groups are taken in the order of these.
    """
    view = declared_in_range(index.view_as(index), kinds.shape[0])
    _PREFERENCES[view] = _Preferences(needed, ranks, kinds)
    return view


class RowIndex:
    """An index whose entries are asserted to be in range."""

    def __init__(self, index: Tensor, bound: int, name: str) -> None:
        if statically_known_true(bound >= _LIMIT) or statically_known_true(index.shape[0] >= _LIMIT):
            raise ValueError(f"{name} has {index.shape[0]} entries below {bound}, and a GPU takes fewer than 2**31")
        self.is_trusted = is_declared_in_range(index, bound)
        if not self.is_trusted:
            require((index >= 0) & (index < bound), f"{name} is out of range")
        self.source = index  # keeps its memory, by whose address it is known, from being reused
        self.index, self.bound = index.contiguous(), bound
        self.preferences: _Preferences | None = None if torch.compiler.is_compiling() else _PREFERENCES.get(index)
        self.layers: set[int] = set()
        self.current = True
        self._sorted: tuple[Tensor, Tensor] | None = None
        self._spans: Tensor | None = None
        self._visits: list[tuple[list[Tensor], Tensor]] = []

    def order(self) -> Tensor:
        """The rows, in the order of their entries."""
        return self._keys_and_order()[1]

    def visits(self, others: Sequence[RowIndex]) -> Tensor:
        """For each row in `order`: its number, and its entries of the `others`, padded to whole records.

        A bad entry becomes 0, since on a GPU a failed assertion does not stop the kernels that follow.
        """
        indices = [other.index for other in others]
        for earlier, visits in self._visits:
            if len(earlier) == len(indices) and all(a is b for a, b in zip(earlier, indices)):
                return visits
        order = self.order()[:, None]
        column = torch.arange(-(-(1 + len(others)) // RECORD) * RECORD, device=order.device)
        visits = torch.where(column == 0, order, 0)
        for i, other in enumerate(others, start=1):
            entries = other.index[order]
            if not other.is_trusted:
                entries = torch.where((entries >= 0) & (entries < other.bound), entries, 0)
            visits = torch.where(column == i, entries, visits)
        self._visits.append((indices, visits.int()))
        return self._visits[-1][1]

    def spans(self) -> Tensor:
        """For each group: its entry, and where in `order` its rows begin, its needed rows end, and all its rows end."""
        if self._spans is None:
            keys, column = self._keys_and_order()[0], torch.arange(RECORD, device=self.index.device)
            groups, step = torch.arange(self.bound, device=keys.device), 1
            ends = (column > 1).long()
            if self.preferences:
                ends, step = ends * _LIMIT - (column == 2).long(), _LIMIT
                if statically_known_true(self.preferences.kinds.shape[0] == self.bound):
                    groups = torch.sort(self.preferences.kinds, stable=True)[1]
            found = torch.searchsorted(keys, groups[:, None] * step + ends)
            self._spans = torch.where(column == 0, groups[:, None], found).int()
        return self._spans

    def _keys_and_order(self) -> tuple[Tensor, Tensor]:
        if self._sorted is None:
            keys = self.index
            if self.preferences:
                keys = keys * _LIMIT + torch.where(self.preferences.needed, self.preferences.ranks, _LIMIT - 1)
            keys, order = torch.sort(keys, stable=True)
            self._sorted = keys, order
        return self._sorted


# An entry lives as long as an autograd graph holds it, which carries it from one layer to the next.
_IN_USE: weakref.WeakValueDictionary[Any, RowIndex] = weakref.WeakValueDictionary()


def shared_row_index(index: Tensor, bound: int, name: str, layer: int) -> RowIndex:
    """The `RowIndex` that an earlier layer of this step made, or a new one.

    A step ends when a backward pass begins or a layer runs again. Traced graphs are merged
    afterwards instead, and a captured CUDA graph must not depend on work done outside it.
    """
    if (
        torch.compiler.is_compiling()
        or type(index) is not Tensor
        or index.is_inference()
        or index in _PREFERENCES
        or (index.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return RowIndex(index, bound, name)
    key = (index.device, index.data_ptr(), index.shape, index.stride(), version_of(index), bound)
    known = _IN_USE.get(key)
    if known is None or not known.current or layer in known.layers:
        known = _IN_USE[key] = RowIndex(index, bound, name)
    known.layers.add(layer)
    return known
