"""The user's model as it is: what a package is compared with, and what its manifest names."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.swap import copy_model
from equi_export.kernels.selection import backend
from equi_export.package.machine import full_precision
from equi_export.package.manifest import Source
from equi_export.torch_private.core import pytree


class SourceModel:
    """Runs a copy of the model, in its own type and on its own device."""

    def __init__(self, model: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
        self.original, self.device, self.dtype = model, device, dtype
        self.copy: torch.nn.Module | None = None

    def run(
        self, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], cast: bool = True
    ) -> Any:
        if self.copy is None:
            self.copy = copy_model(self.original).eval().to(self.device)
        args, kwargs = moved((args, kwargs), self.device, self.dtype if cast else None)
        # Any drop-ins of ours in it must not run the very kernels that are being checked.
        # TorchScript would optimise e3nn's layers after a first call, and some MACE models fail from then on.
        with backend("aten"), torch.enable_grad(), full_precision(), torch.jit.optimized_execution(False):
            return function(self.copy, *args, **kwargs)

    def identity(self) -> Source:
        """Return the model's class, and a hash of its state dict that is the same on every device."""
        digest = hashlib.sha256()
        for name, x in sorted(self.original.state_dict().items()):
            if isinstance(x, Tensor):
                digest.update(f"\0{name} {x.dtype} {list(x.shape)}\0".encode())
                digest.update(x.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy().data)
        kind = type(self.original)
        return {"name": f"{kind.__module__}.{kind.__qualname__}", "sha256": digest.hexdigest()}


def moved(tree: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Return a copy of each tensor in `tree` on `device`, and of each float tensor in `dtype`."""

    def move(x: Tensor) -> Tensor:
        copy = x.detach().to(device, dtype if x.is_floating_point() else None, copy=True)
        return copy.requires_grad_(x.requires_grad)

    return pytree.tree_map_only(Tensor, move, tree)
