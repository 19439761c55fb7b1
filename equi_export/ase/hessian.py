"""Derivatives by the positions, from central differences: of the forces for a Hessian, and of a dipole for spectra."""

from collections.abc import Callable, Sequence

import numpy as np
from ase import Atoms

from equi_export.package.manifest import Manifest

# In Å. A longer step has the error of the differences, and a shorter one that of the forces' rounding.
_STEPS = {"float64": 1e-5, "float32": 3e-3}
_BATCH_ATOMS = 500


def step_for(manifest: Manifest) -> float:
    """A float64 package may have a float32 network inside."""
    return _STEPS[manifest["known_answer"]["precision"] if "known_answer" in manifest else manifest["dtype"]]


def hessian(forces_of: Callable[[Sequence[Atoms]], np.ndarray], atoms: Atoms, step: float) -> np.ndarray:
    """Return MACE's shape, [3 * atoms, atoms, 3]. `forces_of` takes a batch of structures."""
    return -slopes(forces_of, atoms, step, (len(atoms), 3))


def slopes(
    values_of: Callable[[Sequence[Atoms]], np.ndarray], atoms: Atoms, step: float, shape: tuple[int, ...]
) -> np.ndarray:
    """Return the derivative of a result of this `shape` by each coordinate, as [3 * atoms, *shape]."""
    result = np.empty((3 * len(atoms), *shape))
    at_a_time = max(1, _BATCH_ATOMS // max(2 * len(atoms), 1))
    for first in range(0, len(result), at_a_time):
        rows = range(first, min(first + at_a_time, len(result)))
        values = values_of([_moved(atoms, row, shift) for row in rows for shift in (-step, step)])
        result[first : rows.stop] = (values[1::2] - values[::2]) / (2 * step)
    return result


def _moved(atoms: Atoms, coordinate: int, shift: float) -> Atoms:
    moved = atoms.copy()
    moved.positions[divmod(coordinate, 3)] += shift
    return moved
