"""Finding the adapter for a model."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from equi_export.potentials.adapter import Adapter
from equi_export.potentials.mace import MaceAdapter
from equi_export.potentials.nequip import NequipAdapter
from equi_export.potentials.sevennet import SevenNetAdapter

_BUILT_IN = (MaceAdapter, SevenNetAdapter, NequipAdapter)


def _descendants(kind: Any) -> Iterator[Any]:
    for child in reversed(kind.__subclasses__()):
        yield from _descendants(child)
        yield child


def adapter_for(model: torch.nn.Module) -> Any:
    """The adapter class for `model`, or None. Users' own come first, the latest before the others."""
    candidates = sorted(_descendants(Adapter), key=_BUILT_IN.__contains__)
    return next((kind for kind in candidates if not inspect.isabstract(kind) and kind.recognises(model)), None)
