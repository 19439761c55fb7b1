"""Successive states of one structure on a GPU, which keeps its elements and its neighbour list."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from equi_export.package import fields
from equi_export.package.inputs import check_elements, check_shortest_edge, shortest_allowed_edge
from equi_export.package.loader import Package
from equi_export.structures.evaluation import results_of
from equi_export.structures.extras import extras_of
from equi_export.structures.neighbours import NeighbourList


class GpuStepper:
    """Between rebuilds of the list, a step sends only positions and cell, and waits for the device once."""

    def __init__(self, package: Package, neighbours: NeighbourList, keys: Mapping[str, str]) -> None:
        self.package, self.neighbours, self.keys = package, neighbours, keys
        self.sent_build = 0
        self.sent_for_atoms: list[np.ndarray] = []

    def __call__(self, atoms: Atoms) -> dict[str, Any]:
        manifest, count = self.package.manifest, len(atoms)
        self._send_for_atoms([atoms.numbers.astype(np.int64), *extras_of(atoms, manifest, self.keys)])
        box = self.neighbours.update(atoms)
        if self.sent_build != self.neighbours.builds:
            self.pairs = self._send(self.neighbours.pairs).long()
            self.images = self._send(self.neighbours.images).double()
            self.sent_build = self.neighbours.builds
        positions, cell = self._send(np.concatenate([atoms.positions, box])).split([count, 3])

        # Edges in the skin stay in the list: the package ignores them, and removing them would wait for the GPU.
        centres, neighbours = positions[self.pairs]
        vectors = torch.addmm(neighbours - centres, self.images, cell).to(getattr(torch, manifest["dtype"]))
        lengths = torch.linalg.vector_norm(vectors, dim=1, keepdim=True)
        # The package's own assertion would end the CUDA context, so a short edge is hidden from it and refused below.
        harmless = vectors.masked_fill(lengths.double() < shortest_allowed_edge(manifest), manifest["cutoff"])
        inputs = fields.inputs_from(
            *self.extras, atomic_numbers=self.numbers, edge_index=self.pairs, edge_vectors=harmless, owned=self.owned
        )
        outputs = self.package(*inputs)

        shortest = lengths.min() if len(lengths) else lengths.new_full((), torch.inf)
        wanted = (outputs["energies"], outputs["forces"], outputs["virials"].sum(0, dtype=torch.float64), shortest)
        received = torch.cat([y.flatten() for y in wanted]).cpu().numpy()
        energies, forces, virial, [shortest_length] = np.split(received, np.cumsum([count, 3 * count, 9]))
        if shortest_length == 0:
            self.neighbours.edges(atoms)  # which names the two atoms
        check_shortest_edge(manifest, shortest_length)
        return results_of(atoms, energies, forces.reshape(count, 3), virial.reshape(3, 3))

    def _send_for_atoms(self, arrays: list[np.ndarray]) -> None:
        """Send the atomic numbers and the extra inputs, if they have changed."""
        if not self.sent_for_atoms or not all(map(np.array_equal, arrays, self.sent_for_atoms)):
            check_elements(self.package.manifest["elements"], torch.from_numpy(arrays[0]))
            self.numbers, *self.extras = map(self._send, arrays)
            self.owned, self.sent_for_atoms = torch.ones_like(self.numbers, dtype=torch.bool), arrays

    def _send(self, x: np.ndarray) -> Tensor:
        # CUDA has staged pageable memory by the time the call returns, so the source may be freed at once.
        return torch.from_numpy(x).to(self.package.device, non_blocking=True)
