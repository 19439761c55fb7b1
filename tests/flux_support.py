"""The heat flux by its definition, from finite differences of each atom's energy."""

import numpy as np
import torch

from tests.support import graph
from tests.workloads import perovskite

_STEP = 3e-5


def moving(atoms):
    atoms.set_velocities(0.05 * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    return atoms


def flux_systems():
    """The box is thinner than any model's reach, and than its cutoff in two directions."""
    cluster, box = perovskite((2, 1, 1)), perovskite((2, 1, 1))
    cluster.pbc = False
    cluster.translate([1, 1, 1])
    cluster.cell = [30, 30, 30]
    box.set_cell(box.cell @ [[1, 0, 0], [0.2, 0.95, 0], [-0.1, 0.15, 1.05]], scale_atoms=True)
    return {"cluster": moving(cluster), "box": moving(box)}


def energies_by(subject):
    """A function that gives the atomic energies of a subject's source model."""
    return lambda atoms: subject.reference(*subject.placed(graph(atoms, subject.module.cutoff)))["energies"].numpy()


def potential_flux(energies_of, atoms, reach):
    """The sum of (r_i - r_j) dE_i/dr_j v_j, over the atoms j of one cell and all atoms i.

    A component along a reciprocal vector needs images only along its own lattice vector: the others do not change it.
    """
    directions, components = atoms.cell.reciprocal()[:], []
    for axis, direction in enumerate(directions):
        each_way = int(np.ceil(reach * np.linalg.norm(direction))) + 1 if atoms.pbc[axis] else 0
        row = atoms.repeat([2 * each_way + 1 if other == axis else 1 for other in range(3)])
        velocities = row.get_velocities() * (np.arange(len(row)) // len(atoms) == each_way)[:, None]
        places = row.positions @ direction - each_way
        rates, weighted = (_rates(energies_of, row, v) for v in (velocities, places[:, None] * velocities))
        components.append(places @ rates - weighted.sum())
    return np.linalg.solve(directions, components)


def _rates(energies_of, atoms, velocities):
    after, before = atoms.copy(), atoms.copy()
    after.positions += _STEP * velocities
    before.positions -= _STEP * velocities
    return (energies_of(after) - energies_of(before)) / (2 * _STEP)


def convective_flux(energies_of, atoms):
    velocities = atoms.get_velocities()
    return (energies_of(atoms) + atoms.get_masses() * np.square(velocities).sum(1) / 2) @ velocities


def flux_of_outputs(outputs, atoms):
    return torch.einsum("nab,nb->a", outputs["centroid_virials"].cpu().double(), torch.tensor(atoms.get_velocities()))
