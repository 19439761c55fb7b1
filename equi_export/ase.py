"""An ASE calculator for the package of a potential."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

try:
    import vesin
    from ase import Atoms
    from ase.calculators import calculator
    from ase.stress import full_3x3_to_voigt_6_stress
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"equi_export.ase needs {error.name}: pip install ase vesin") from error

from equi_export.package.inputs import check_elements
from equi_export.package.loader import Package, load

__all__ = ["Calculator"]


class Calculator(calculator.Calculator):
    """Energy, per-atom energies, forces and stress, in eV and Å.

    Args:
        package: A package from `export` or `load`, or its path.
        skin: The neighbour list reaches this far past the cutoff, in Å, and is kept until an atom
            has moved by half of it. It changes the speed, never the result.
        device: Where a package given by its path runs. None: the kind it was built for.
    """

    implemented_properties = ["energy", "free_energy", "energies", "forces", "stress"]  # noqa: RUF012

    def __init__(
        self,
        package: Package | str | os.PathLike[str],
        skin: float = 0.5,
        device: torch.device | str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.package = package if isinstance(package, Package) else load(package, device)
        if self.package.manifest["kind"] != "potential":
            raise ValueError(f"{self.package.path} is not a potential: export the model without example arguments")
        if not 0 <= skin < np.inf:
            raise ValueError(f"skin must be a distance of 0 or more, got {skin}")
        self._neighbours = _NeighbourList(self.package.manifest["cutoff"], skin)

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] = ("energy",),
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        super().calculate(atoms, properties, system_changes)
        atoms, manifest = self.atoms, self.package.manifest
        assert atoms is not None
        numbers = torch.tensor(atoms.numbers, dtype=torch.int64, device="cpu")
        check_elements(manifest["elements"], numbers)
        edge_index, vectors = self._neighbours.edges(atoms)
        inputs = (
            numbers,
            edge_index,
            vectors.to(getattr(torch, manifest["dtype"])),
            torch.ones_like(numbers, dtype=torch.bool),
        )
        outputs = self.package(*(x.to(self.package.device) for x in inputs))
        energies, forces, virials = (outputs[name].cpu().double().numpy() for name in ("energies", "forces", "virials"))
        energy = float(energies.sum())
        self.results = {"energy": energy, "free_energy": energy, "energies": energies, "forces": forces}
        if atoms.cell.rank == 3:
            self.results["stress"] = full_3x3_to_voigt_6_stress(-virials.sum(0) / atoms.get_volume())
        elif "stress" in properties:
            raise calculator.PropertyNotImplementedError("stress needs a cell with three lattice vectors")


class _NeighbourList:
    """The pairs within the cutoff, picked from a wider list that is rebuilt only when it may miss one."""

    def __init__(self, cutoff: float, skin: float) -> None:
        self.cutoff, self.skin = cutoff, skin
        self.built_for: Atoms | None = None

    def edges(self, atoms: Atoms) -> tuple[torch.Tensor, torch.Tensor]:
        if not np.isfinite(atoms.positions).all():
            raise ValueError(
                f"the positions of atoms {np.flatnonzero(~np.isfinite(atoms.positions).all(1))} are not finite"
            )
        if self._is_stale(atoms):
            self._build(atoms)
        positions = torch.from_numpy(atoms.positions)
        vectors = (
            positions.index_select(0, self.pairs[1]).sub_(positions.index_select(0, self.pairs[0])).add_(self.shifts)
        )
        squares = (vectors * vectors) @ vectors.new_ones(3)
        if len(squares) and squares.min() == 0:
            raise ValueError(
                "atoms {} and {} are at the same position".format(*self.pairs[:, squares.argmin()].tolist())
            )
        kept = (squares < self.cutoff**2).nonzero()[:, 0]
        return self.pairs[:, kept], vectors.index_select(0, kept)

    def _is_stale(self, atoms: Atoms) -> bool:
        old = self.built_for
        return (
            old is None
            or len(old) != len(atoms)
            or not np.array_equal(old.pbc, atoms.pbc)
            or not np.array_equal(old.cell.array, atoms.cell.array)
            or np.square(atoms.positions - old.positions).sum(1).max(initial=0) > (self.skin / 2) ** 2
        )

    def _build(self, atoms: Atoms) -> None:
        periodic_vectors = atoms.cell.array[atoms.pbc]
        if not np.isfinite(atoms.cell.array).all():
            raise ValueError("the cell is not finite")
        if len(periodic_vectors) and np.linalg.matrix_rank(periodic_vectors) < len(periodic_vectors):
            raise ValueError(f"pbc is {atoms.pbc.tolist()}, but the cell lacks a vector for each periodic direction")
        pairs, images = np.zeros((0, 2)), np.zeros((0, 3))
        if len(atoms):
            # Whatever the cell holds along an open direction is beside the point, and may be degenerate.
            box = Atoms(cell=atoms.cell.array * atoms.pbc[:, None]).cell.complete().array
            search = vesin.NeighborList(cutoff=self.cutoff + self.skin, full_list=True)
            pairs, images = search.compute(atoms.positions, box, atoms.pbc, "PS")
        self.pairs = torch.from_numpy(np.ascontiguousarray(pairs.T, dtype=np.int64))
        self.shifts = torch.from_numpy(images @ atoms.cell.array)
        self.built_for = Atoms(positions=atoms.positions, cell=atoms.cell, pbc=atoms.pbc)
