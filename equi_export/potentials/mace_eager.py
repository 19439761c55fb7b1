"""Running a converted MACE through its own `forward`."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from equi_export.potentials.eager import EagerAdapter, Structure
from equi_export.potentials.global_state import default_dtype
from equi_export.potentials.mace_blocks import MaceBlocks


class EagerMace(EagerAdapter, MaceBlocks):
    def call(self, structure: Structure, inputs: dict[str, Tensor], **options: Any) -> dict[str, Tensor]:
        """Return what the model gives for one structure. `inputs` are further entries of its batch."""
        species, centres, neighbours, vectors, _, positions, cell, pbc = structure
        if not all(pbc):  # MACE makes up the lattice vectors that it lacks, and sums in reciprocal space over those
            from mace.data.neighborhood import get_neighborhood

            cell = get_neighborhood(positions, self.cutoff, pbc, cell.copy())[3]
        exact, box = (torch.tensor(x, dtype=torch.float64, device=vectors.device) for x in (positions, cell))
        images = ((exact[neighbours] - exact[centres] - vectors) @ torch.linalg.inv(box)).round()
        geometry = {
            "positions": exact,
            "unit_shifts": images,
            "shifts": images @ box,
            "cell": box,
            "rcell": 2 * np.pi * torch.linalg.inv(box.T),
            "volume": torch.linalg.det(box).abs()[None],
        }
        batch = {
            **{name: x.to(vectors.dtype) for name, x in geometry.items()},
            "edge_index": torch.stack([neighbours, centres]),
            "node_attrs": self.one_hot(species, vectors.dtype),
            "pbc": torch.tensor([pbc], device=species.device),
            "batch": torch.zeros_like(species),
            "ptr": species.new_tensor([0, len(species)]),
            "head": species.new_tensor([self.head_index]),
            **inputs,
        }
        with default_dtype(vectors.dtype):
            return self.model(batch, **options)


def usual_results(given: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return MACE's energies, forces and virial under the names of `EagerAdapter.results`."""
    totals = {"energy": given["energy"][0], "virial": given["virials"][0]}
    return {**totals, "energies": given["node_energy"], "forces": given["forces"]}
