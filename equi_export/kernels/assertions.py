"""Checks on tensor values that survive export."""

from __future__ import annotations

import torch
from torch import Tensor


def require(condition: Tensor, message: str) -> None:
    """Raise at run time, in eager mode and in an exported package, unless all of `condition` holds.

    A compiler may move the check after other work, so callers also keep that work within bounds.
    """
    torch._assert_async(condition.all(), message)


def checked_index(index: Tensor, bound: int, name: str) -> Tensor:
    """`index`, safe to use: compiled ATen ops would wrap a negative entry and abort on a large one."""
    valid = (index >= 0) & (index < bound)
    require(valid, f"{name} is out of range")
    return torch.where(valid, index, 0)
