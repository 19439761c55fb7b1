"""Checks on tensor values that survive export."""

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from equi_export.torch_private.core import assert_async, real_tensors, whole_batch
from equi_export.torch_private.tracing import get_proxy_mode, statically_known_true


def require(condition: Tensor, message: str) -> Tensor:
    """Raise at run time, in eager mode and in an exported package, unless all of `condition` holds.

    Returns whether it held. Work that is unsafe otherwise must depend on that value, because a
    compiler is free to run the check last.
    """
    held = condition.all()
    # vmap has no rule for an assertion, so it is made on the whole batch.
    everywhere = held if torch.compiler.is_compiling() else whole_batch(held)
    everywhere = everywhere if everywhere is held else everywhere.all()
    if held.is_cuda and _is_being_exported():
        everywhere = everywhere.int() >= _one_or_made_up_zero(held.device)
    assert_async(everywhere, message)
    return held


def _is_being_exported() -> bool:
    return torch.compiler.is_exporting() or (not torch.compiler.is_compiling() and get_proxy_mode() is not None)


@torch.compiler.assume_constant_result
def _one_or_made_up_zero(device: torch.device) -> Tensor | int:
    """As it compiles, AOTInductor launches each GPU kernel on made-up data, where a failed assertion ends the export.

    It makes up integers as zeros, those of constants too. So a condition that is compared with this constant holds
    there, whatever it is. Inductor would write a constant of rank 0 or 1 into the kernel.
    """
    with real_tensors():
        return torch.ones(1, 1, dtype=torch.int32, device=device) if torch.cuda.is_available() else 1


_KNOWN_BOUNDS = WeakIdKeyDictionary()


def declared_in_range(index: Tensor, bound: int) -> Tensor:
    """Return `index`, which is below `bound` by construction and will not change. No kernel checks it again."""
    _KNOWN_BOUNDS[index] = bound
    return index


def is_declared_in_range(index: Tensor, bound: int) -> bool:
    if torch.compiler.is_compiling() or index not in _KNOWN_BOUNDS:
        return False
    return statically_known_true(_KNOWN_BOUNDS[index] <= bound)


def checked_index(index: Tensor, bound: int | Tensor, name: str) -> Tensor:
    """`index`, safe to use: compiled ATen ops would wrap a negative entry and abort on a large one."""
    return torch.where(require((index >= 0) & (index < bound), f"{name} is out of range"), index, 0)
