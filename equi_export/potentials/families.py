"""Finding the adapter for a model."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from equi_export.potentials.adapter import Adapter
from equi_export.potentials.mace import MaceAdapter
from equi_export.potentials.mace_dipoles import DipoleAdapter
from equi_export.potentials.mace_magnetic import MagneticAdapter, SelfConsistentAdapter
from equi_export.potentials.mace_polar import PolarAdapter
from equi_export.potentials.nequip import NequipAdapter
from equi_export.potentials.sevennet import SevenNetAdapter

# `MaceAdapter` takes any MACE, and refuses one that it does not know. So it follows those for other kinds.
_BUILT_IN = (
    DipoleAdapter,
    MagneticAdapter,
    SelfConsistentAdapter,
    PolarAdapter,
    MaceAdapter,
    SevenNetAdapter,
    NequipAdapter,
)


def _descendants(kind: Any) -> Iterator[Any]:
    for child in reversed(kind.__subclasses__()):
        yield from _descendants(child)
        yield child


def adapter_for(model: torch.nn.Module) -> Any:
    """The adapter class for `model`, or None. Users' own come first, the latest before the others."""
    candidates = [*(kind for kind in _descendants(Adapter) if kind not in _BUILT_IN), *_BUILT_IN]
    return next((kind for kind in candidates if not inspect.isabstract(kind) and kind.recognises(model)), None)
