"""The user's model as it is, which a package is compared with."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.swap import copy_model
from equi_export.kernels.selection import backend
from equi_export.package.machine import full_precision
from equi_export.potentials.contract import Potential
from equi_export.torch_private.core import pytree


@dataclass
class SourceModel:
    """Runs a copy of the model, in its own type and on its own device. `call` takes that copy, and then the inputs."""

    model: torch.nn.Module
    device: torch.device
    dtype: torch.dtype
    call: Callable[..., Any] = torch.nn.Module.__call__
    casts_inputs: bool = True  # if not, they keep their own float types

    @functools.cached_property
    def _copy(self) -> torch.nn.Module:
        return copy_model(self.model).eval().to(self.device)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self._copy
        args, kwargs = moved((args, kwargs), self.device, self.dtype if self.casts_inputs else None)
        # Any drop-ins of ours in it must not run the very kernels that are being checked.
        # TorchScript would optimise e3nn's layers after a first call, and some MACE models fail from then on.
        with backend("aten"), torch.enable_grad(), full_precision(), torch.jit.optimized_execution(False):
            return self.call(model, *args, **kwargs)


def placed(graph: Sequence[Tensor], potential: Potential, dtype: torch.dtype, variant: int = 0) -> list[Tensor]:
    """Return a potential's arguments for a made-up graph. `variant` chooses the values of any extra inputs."""
    extras = [one.made_up(len(graph[0]), variant) for one in potential.extra_inputs]
    return moved([*graph, *extras], potential.species.device, dtype)


def moved(tree: Any, device: torch.device, dtype: torch.dtype | None) -> Any:
    """Return a copy of each tensor in `tree` on `device`, and of each float tensor in `dtype`."""

    def move(x: Tensor) -> Tensor:
        copy = x.detach().to(device, dtype if x.is_floating_point() else None, copy=True)
        return copy.requires_grad_(x.requires_grad)

    return pytree.tree_map_only(Tensor, move, tree)
