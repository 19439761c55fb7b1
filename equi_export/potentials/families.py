"""The model families that `export` knows."""

from __future__ import annotations

import torch

from equi_export.potentials.mace import MaceAdapter

_ADAPTERS = (MaceAdapter,)


def adapter_for(model: torch.nn.Module) -> type[MaceAdapter] | None:
    return next((adapter for adapter in _ADAPTERS if adapter.recognises(model)), None)
