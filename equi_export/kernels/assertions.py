"""Checks on tensor values that survive export."""

from __future__ import annotations

import torch
from torch import Tensor
from torch._C import _functorch


def require(condition: Tensor, message: str) -> Tensor:
    """Raise at run time, in eager mode and in an exported package, unless all of `condition` holds.

    Returns whether it held. Work that is unsafe otherwise must depend on that value, because a
    compiler is free to run the check last.
    """
    held = everywhere = condition.all()
    if not torch.compiler.is_compiling():
        # vmap has no rule for an assertion, so it is made on the whole batch.
        while _functorch.is_batchedtensor(everywhere) or _functorch.is_gradtrackingtensor(everywhere):
            everywhere = _functorch.get_unwrapped(everywhere)
    torch._assert_async(everywhere if everywhere is held else everywhere.all(), message)
    return held


def checked_index(index: Tensor, bound: int, name: str) -> Tensor:
    """`index`, safe to use: compiled ATen ops would wrap a negative entry and abort on a large one."""
    return torch.where(require((index >= 0) & (index < bound), f"{name} is out of range"), index, 0)
