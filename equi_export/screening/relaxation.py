"""One structure's relaxation by ASE's optimiser, which is handed its forces so that many can share a call."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms
from ase.filters import UnitCellFilter
from ase.optimize import LBFGS
from ase.stress import full_3x3_to_voigt_6_stress, voigt_6_to_full_3x3_stress

from equi_export.screening.writers import KnownResults

# A structure has blown up if it is past one of these limits, and twice as far as at its start. Without them it would
# go on to its last step, with many times the edges of the others.
_MOST_ATOMS_PER_A3, _LARGEST_FORCE = 0.5, 1e3


@dataclass(frozen=True)
class Relax:
    """The flags of `equi-export run --relax`."""

    fmax: float = 0.05
    steps: int = 500
    cell: bool = False

    def __post_init__(self) -> None:
        if not 0 < self.fmax < np.inf:
            raise ValueError(f"--fmax must be a force above 0, in eV/Å, got {self.fmax}")
        if self.steps < 0:
            raise ValueError(f"--steps must be 0 or more, got {self.steps}")


class Relaxation:
    """`atoms` is the geometry whose results `advance` needs next. `state` is the result so far."""

    def __init__(self, atoms: Atoms, options: Relax) -> None:
        self.atoms, self.options = atoms.copy(), options
        self.state: dict[str, Any] = {}
        self._moves_cell = options.cell and atoms.pbc.any()
        # A sheet may have no third vector, and ASE's filter needs one.
        self._absent = ~atoms.cell.any(1) & ~atoms.pbc & self._moves_cell
        self.atoms.cell[self._absent] = atoms.cell.complete()[self._absent] if self._absent.any() else 0
        self._optimiser: Any = None
        self._calmest = (np.inf, self.state)  # the smallest force so far, with its state

    def advance(self, results: dict[str, Any] | str) -> bool:
        """Take a step, or return False if the relaxation has ended. Raises ValueError if it cannot even begin."""
        try:
            if isinstance(results, str):
                raise ValueError(results)
            return self._step(results)
        except Exception as error:  # ASE's constraints raise all kinds
            if isinstance(error, MemoryError):
                raise
            if not self.state:
                raise ValueError(str(error)) from error
            self.state = self._calmest[1]  # the last steps before a collapse have energies that are far too low
            self.state["labels"]["relax_error"] = str(error)
            return False

    def _step(self, results: dict[str, Any]) -> bool:
        atoms, given = self.atoms, {name: results[name] for name in ("energy", "free_energy", "forces")}
        if self._moves_cell:
            along = np.linalg.pinv(atoms.cell[atoms.pbc]) @ atoms.cell[atoms.pbc]  # a slab's vacuum is not strained
            given["stress"] = full_3x3_to_voigt_6_stress(along @ voigt_6_to_full_3x3_stress(results["stress"]) @ along)
        atoms.calc = KnownResults(atoms, **given)
        largest = _longest_row(atoms.get_forces())
        self._check_limits(largest)
        if self._moves_cell:
            on_cell = atoms.get_stress(voigt=False) * atoms.get_volume() / max(len(atoms), 1)
            largest = max(largest, _longest_row(on_cell))

        steps = self.state["labels"]["relax_steps"] + 1 if self.state else 0
        self.state = {
            "positions": atoms.get_positions(),
            "cell": atoms.cell.array * ~self._absent[:, None],
            "results": {name: x for name, x in results.items() if not (self._absent.any() and "stress" in name)},
            "labels": {"relax_steps": steps, "relax_converged": largest < self.options.fmax},
        }
        self._calmest = min(self._calmest, (largest, self.state), key=lambda pair: pair[0])
        if largest < self.options.fmax or steps == self.options.steps:
            return False
        self._move()
        return True

    def _move(self) -> None:
        if self._optimiser is None:
            # FrechetCellFilter saves few steps, and its matrix logarithms take longer than a small crystal's forces.
            self._moved = UnitCellFilter(self.atoms) if self._moves_cell else self.atoms
            self._optimiser = LBFGS(self._moved, logfile=None)
        before, forces = self._moved.get_positions(), self._moved.get_forces()
        self._optimiser.step()
        # Where the energy curves down, as in a stretched crystal, L-BFGS heads for the maximum. ASE's BFGS turns round
        # there too, but its step takes time as the cube of the atoms.
        if np.vdot(step := self._moved.get_positions() - before, forces) < 0:
            self._moved.set_positions(before - step)

    def _check_limits(self, force: float) -> None:
        density = len(self.atoms) / self.atoms.get_volume() if self._moves_cell else 0.0
        if not self.state:
            self._limits = max(_LARGEST_FORCE, 2 * force), max(_MOST_ATOMS_PER_A3, 2 * density)
        if force > self._limits[0]:
            raise ValueError(f"a force has grown to {force:.3g} eV/Å")
        if density > self._limits[1]:
            raise ValueError(f"the cell has collapsed to {density:.3g} atoms in each Å³")


def _longest_row(rows: np.ndarray) -> float:
    return float(np.sqrt(np.square(rows).sum(1).max(initial=0)))
