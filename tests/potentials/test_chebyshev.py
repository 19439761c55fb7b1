"""MACE's Chebyshev basis has no derivative in torch, so MACE's own forces are not the gradient of its energy."""

import numpy as np
import pytest

import equi_export
from equi_export.compiler.verification.potentials import verify_potential
from tests.support import assert_matches, frozen_subject, graph, small_mace, water
from tests.workloads import mace_calculator


@pytest.fixture(scope="module")
def case():
    """A model, a molecule, and its forces by finite differences of MACE's own energy."""
    model = small_mace(hidden="4x0e", max_ell=1, correlation=2, radial_type="chebyshev", num_bessel=4)
    model.scale_shift.scale *= 3
    calculator, atoms, forces = mace_calculator(model), water(), np.zeros((3, 3))
    for coordinate in np.ndindex(3, 3):
        for step in (-1e-5, 1e-5):
            moved = atoms.copy()
            moved.positions[coordinate] += step
            forces[coordinate] -= calculator.get_potential_energy(moved) / (2 * step)
    assert np.abs(forces).max() > 0.5
    assert np.abs(calculator.get_forces(atoms) - forces).max() > 0.1
    return model, atoms, forces


def test_a_converted_model_has_the_forces_of_its_energy(case):
    model, atoms, forces = case
    assert_matches(mace_calculator(equi_export.convert(model)).get_forces(atoms), forces, 1e-6)


@pytest.mark.parametrize("tabulate", [False, True])
def test_so_has_a_frozen_one_also_with_tables(case, tabulate):
    model, atoms, forces = case
    subject, manifest = frozen_subject(model, tabulate, elements=["H", "O"])
    assert bool(manifest["tables"]) == tabulate
    assert_matches(subject.module(*graph(atoms, 6.7))["forces"], forces, 2e-5 if tabulate else 1e-6)
    assert verify_potential(lambda calls: [subject.module(*inputs) for inputs in calls], subject, manifest)
