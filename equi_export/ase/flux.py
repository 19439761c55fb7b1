"""The heat flux of the calculator, and the packages that give it."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms

from equi_export.opening.cache import Options, Progress
from equi_export.opening.model import open_model
from equi_export.package.fields import CENTROID_VIRIALS
from equi_export.package.loader import Package, load_flux_model

FLUXES = ["heat_flux", "convective_heat_flux"]
PROPERTIES = [*FLUXES, CENTROID_VIRIALS]


def fluxes(atoms: Atoms, energies: np.ndarray, centroid_virials: np.ndarray) -> dict[str, np.ndarray]:
    """Return the flux times the volume, as LAMMPS does, so that a structure needs no cell."""
    if not atoms.has("momenta"):
        raise ValueError("the heat flux needs momenta, and these atoms have none: set their velocities")
    velocities = atoms.get_velocities()
    convective = (energies + (atoms.get_momenta() * velocities).sum(1) / 2) @ velocities
    return dict(zip(FLUXES, [convective + np.einsum("nab,nb->a", centroid_virials, velocities), convective]))


class FluxOpener:
    """Finds the flux models of a calculator's packages. If a package has none, its source is exported again."""

    def __init__(self, sources: Sequence[Any] = (), options: Options | None = None, progress: Progress = True) -> None:
        self.sources, self.options, self.progress = list(sources), options, progress

    def __call__(self, packages: Sequence[Package]) -> list[Package]:
        return [
            load_flux_model(package if package.manifest.get("heat_flux") else self._exported_again(i, package))
            for i, package in enumerate(packages)
        ]

    def _exported_again(self, member: int, package: Package) -> Package:
        source = self.sources[member] if self.sources else None
        if source is None or self.options is None:
            raise ValueError("this copy of a calculator has no model to export. Make one with compute_heat_flux=True")
        options = self.options._replace(head=package.manifest["head"], device=package.device, heat_flux=True)
        [again] = open_model(source, options, None, self.progress).packages
        if not isinstance(again, Package) or again.manifest["source"] != package.manifest["source"]:
            raise ValueError("the model has changed since this calculator was made. Make a new one for the heat flux")
        return again

    def __reduce__(self) -> tuple[Any, ...]:
        """A model in memory may be large, or impossible to pickle, so a copy keeps only files and packages."""
        kept = [source if isinstance(source, Path | Package) else None for source in self.sources]
        return FluxOpener, (kept, self.options)
