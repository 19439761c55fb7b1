"""A converted model that stands in the place of a package, because no package can hold it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from ase import Atoms

from equi_export.package import fields
from equi_export.package.loader import Package
from equi_export.package.machine import full_precision
from equi_export.package.manifest import Manifest

if TYPE_CHECKING:  # a front that opens a cached package starts sooner without the adapters
    from equi_export.potentials.eager import EagerAdapter, Structure


class EagerModel:
    """It has those fields of a manifest that the fronts read, and no file."""

    path = None

    def __init__(self, adapter: EagerAdapter, manifest: Manifest, device: torch.device) -> None:
        self.adapter, self.manifest, self.device = adapter, manifest, device

    def results(self, atoms: Atoms, inputs: fields.Inputs, extras: Sequence[str]) -> dict[str, np.ndarray]:
        """Return `energy`, `energies`, `forces`, `virial` and the `extras`."""
        with torch.enable_grad(), full_precision():
            found = self.adapter.results(self._structure(atoms, inputs), "virials" in extras)
        return {name: _array(found[name]) for name in ("energy", "energies", "forces", "virial", *extras)}

    def polarizability(self, atoms: Atoms, inputs: fields.Inputs, method: str) -> np.ndarray:
        with torch.enable_grad(), full_precision():
            return _array(self.adapter.polarizability(self._structure(atoms, inputs), method))

    def _structure(self, atoms: Atoms, inputs: fields.Inputs) -> Structure:
        from equi_export.potentials.eager import Structure

        if not len(atoms):
            raise ValueError("the structure has no atoms, and this model needs at least one")
        inputs = tuple(x.to(self.device) for x in inputs)
        given = fields.by_name(inputs)
        species = given["atomic_numbers"].new_tensor(list(map(self.adapter.atomic_numbers.index, atoms.numbers)))
        named = {one.name: x for one, x in zip(self.adapter.extra_inputs, fields.extras_of(inputs), strict=True)}
        (centres, neighbours), whole = (
            given["edge_index"],
            (atoms.positions, atoms.cell.array, tuple(atoms.pbc.tolist())),
        )
        return Structure(species, centres, neighbours, given["edge_vectors"], named, *whole)

    def __deepcopy__(self, memo: Any) -> EagerModel:
        return self  # no call's result depends on an earlier one

    def __repr__(self) -> str:
        return f"{self.manifest['source']['name'].rpartition('.')[2]} in eager mode"


Runner = Package | EagerModel


def _array(x: torch.Tensor) -> np.ndarray:
    return x.detach().to("cpu", torch.float64).numpy()
