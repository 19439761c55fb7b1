"""The heat flux by its definition, from finite differences of each atom's energy."""

import numpy as np
import torch
from ase import units

from tests.lammps.scripts import run, start
from tests.support import assert_matches, graph, snippets
from tests.workloads import perovskite

ELEMENTS = ["O", "Ti", "Sr"]
_STEP = 3e-4


def moving(atoms):
    atoms.set_velocities(0.05 * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    return atoms


def flux_systems():
    """The box is thinner than any model's reach, and than its cutoff in two directions."""
    cluster, box = perovskite((2, 1, 1)), perovskite((2, 1, 1))
    cluster.pbc = False
    cluster.translate([12, 12, 12])  # so that two ranks share it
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


def exact_fluxes(energies_of, reach):
    """For each of the systems, its convective flux and the rest."""
    fluxes = {}
    for name, atoms in flux_systems().items():
        velocities = atoms.get_velocities()
        convective = (energies_of(atoms) + atoms.get_masses() * np.square(velocities).sum(1) / 2) @ velocities
        fluxes[name] = [convective, potential_flux(energies_of, atoms, reach)]
        assert np.abs(fluxes[name][1]).max() > 0.01
    return fluxes


def assert_ase_has_the_flux(calculator, expected, tolerance=1e-6):
    for name, atoms in flux_systems().items():
        whole, convective = (calculator.get_property(key, atoms) for key in ("heat_flux", "convective_heat_flux"))
        assert_matches([convective, whole - convective], expected[name], tolerance)


def assert_lammps_has_the_flux(ranks, plugin, package, expected, folder, style="metal"):
    script, values = "", " ".join(f"$(c_j[{i}]:%.17g)" for i in range(1, 7))
    for name, atoms in flux_systems().items():
        atoms.write(folder / name, format="lammps-data", specorder=ELEMENTS, masses=True, velocities=True, units=style)
        script += start(package, name).replace("units metal", f"units {style}") + snippets(
            "docs/heat-flux.md", "lammps"
        )
        script += f'thermo_style custom step c_j[*]\nrun 0\nprint "{values}" file {name}.flux\n'
    assert f"on {ranks} procs" in run(ranks, plugin, script, folder)
    unit = {"metal": 1 / 1000, "real": units.kcal / units.mol}[style] / units.fs
    for name in expected:
        whole, convective = unit * np.loadtxt(folder / f"{name}.flux").reshape(2, 3)
        assert_matches([convective, whole - convective], expected[name], 1e-6)


def flux_of_outputs(outputs, atoms):
    return torch.einsum("nab,nb->a", outputs["centroid_virials"].cpu().double(), torch.tensor(atoms.get_velocities()))
