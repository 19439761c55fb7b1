"""One package of a calculator, with its neighbour list."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from ase import Atoms

from equi_export.package.errors import explain_lack_of_memory
from equi_export.package.fields import CENTROID_VIRIALS
from equi_export.package.loader import Package
from equi_export.package.manifest import extra_outputs_of, has_energy
from equi_export.structures.eager import EagerModel, Runner
from equi_export.structures.evaluation import evaluate, graph_of
from equi_export.structures.neighbours import NeighbourList
from equi_export.structures.stepping import GpuStepper


class Member:
    def __init__(self, package: Runner, skin: float, keys: Mapping[str, str]) -> None:
        self.package, self.keys = package, keys
        self.neighbours = NeighbourList(package.manifest["cutoff"], skin)
        self.flux_model: Package | None = None  # the calculator opens it when it is first needed
        self.gpu_step = None
        if isinstance(package, Package) and package.device.type == "cuda" and has_energy(package.manifest):
            self.gpu_step = GpuStepper(package, self.neighbours, keys)

    def results(self, atoms: Atoms, extras: Sequence[str] = ()) -> dict[str, Any]:
        try:
            if self.gpu_step and not extras:
                return self.gpu_step(atoms)
            package = self.flux_model if self.flux_model and CENTROID_VIRIALS in extras else self.package
            return evaluate(package, [graph_of(atoms, package, self.neighbours, self.keys)], extras)[0]
        except (MemoryError, RuntimeError) as error:  # the neighbour list may be the first thing that does not fit
            explain_lack_of_memory(error, len(atoms))
            raise

    def forces(self, batch: Sequence[Atoms]) -> np.ndarray:
        graphs = [graph_of(atoms, self.package, keys=self.keys) for atoms in batch]
        return np.array([results["forces"] for results in evaluate(self.package, graphs)])

    def totals(self, names: Sequence[str], batch: Sequence[Atoms]) -> np.ndarray:
        """Return a row for each structure, with the entries of these outputs side by side."""
        found = evaluate(self.package, [graph_of(atoms, self.package, keys=self.keys) for atoms in batch], names)
        return np.array([np.concatenate([results[name] for name in names], axis=None) for results in found])

    def polarizability(self, atoms: Atoms, method: str) -> np.ndarray:
        if not isinstance(self.package, EagerModel):
            raise NotImplementedError('the model takes no field. It may predict get_property("polarizability", atoms)')
        return self.package.polarizability(*graph_of(atoms, self.package, keys=self.keys), method)

    def descriptors(self, atoms: Atoms, invariants_only: bool, num_layers: int) -> np.ndarray:
        manifest = self.package.manifest
        if "descriptors" not in extra_outputs_of(manifest):
            advice = 'export a MACE or a SevenNet with outputs=["descriptors"]'
            raise ValueError(f"{self.package.path or self.package} has no descriptors: {advice}")
        features = self.results(atoms, ["descriptors"])["descriptors"]
        layers = manifest["descriptor_layers"] or [[features.shape[1]] * 2]
        if num_layers != -1 and not 1 <= num_layers <= len(layers):
            raise ValueError(f"num_layers must be -1, or from 1 to {len(layers)}, got {num_layers}")
        parts = np.split(features, np.cumsum([width for width, _ in layers[:-1]], dtype=int), axis=1)
        kept = [part[:, :invariants] if invariants_only else part for part, (_, invariants) in zip(parts, layers)]
        return np.concatenate(kept if num_layers == -1 else kept[:num_layers], axis=1)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy makes its own neighbour list."""
        return Member, (self.package, self.neighbours.skin, self.keys)
