"""The tutorials' own code blocks, against the models that they start from.

tests/training/test_command.py runs the third, because it has compiled the same kernels for training.
"""

import shlex
import shutil

import ase.io
import numpy as np
import pytest
import torch
from ase import units
from ase.md.verlet import VelocityVerlet

from equi_export import cli
from equi_export.ase import Calculator
from tests.lammps.launch import run_lmp
from tests.lammps.scripts import needs_lammps
from tests.mace_fixtures import MD_TUTORIAL
from tests.support import assert_matches, graph, snippets
from tests.workloads import liquid_water, mace_calculator

pytestmark = pytest.mark.slow


@needs_lammps
def test_md_in_ase_and_then_in_lammps_follows_maces_own_trajectory(
    three_layers, plugin, model_file, mace, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    shutil.copy(model_file("three layers"), "mace.model")
    for made in (three_layers, plugin):  # these fixtures ran the two commands that compile
        shutil.copy(made, tmp_path)
    _, inspect, _, _, launch = map(shlex.split, snippets(MD_TUTORIAL, "sh").splitlines())
    assert cli.main(inspect[1:]) == 0
    assert {"cutoff", "elements", "verified"} <= set(capsys.readouterr().out.split())

    exec(snippets(MD_TUTORIAL), tutorial := {})
    assert tutorial["difference"] < 1e-9

    (tmp_path / launch[-1]).write_text(snippets(MD_TUTORIAL, "text"))
    assert launch[:4] == ["mpiexec", "-n", "2", "lmp"]
    done = run_lmp(2, *launch[4:], folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr

    expected = ase.io.read("start.extxyz")
    expected.calc = mace_calculator(mace("three layers"))
    dynamics = VelocityVerlet(expected, timestep=0.5 * units.fs)
    dynamics.run(20)
    halfway = expected.get_positions()
    np.testing.assert_allclose(tutorial["atoms"].positions, halfway, rtol=0, atol=1e-6)  # the file has 8 decimals
    dynamics.run(20)
    assert abs(expected.positions - halfway).max() > 0.05
    # LAMMPS's constant for the unit of mass has fewer digits than ASE's.
    end = np.loadtxt("end.dump", skiprows=9)
    np.testing.assert_allclose(end[:, 2:5], expected.positions, rtol=0, atol=1e-6)
    assert_matches(end[:, 5:], expected.get_forces(), 1e-5)


def test_a_users_own_potential_in_cuequivariance_becomes_a_package(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(snippets("docs/tutorials/2-your-own-model.md"), tutorial := {})
    manifest = tutorial["package"].manifest
    assert "cpp" in manifest["backends"].values()
    assert (manifest["layers"], manifest["radial_form"]) == (1, "tables")

    liquid = liquid_water(10)
    liquid.calc = Calculator("potential.pt2")
    for atoms in (tutorial["atoms"], liquid):
        numbers, (centres, neighbours), vectors, _ = graph(atoms, 4.0, torch.float32)
        energies = tutorial["model"]((numbers == 8).long(), centres, neighbours, vectors.requires_grad_())
        [pulls] = torch.autograd.grad(energies.sum(), vectors)
        forces = torch.zeros(len(atoms), 3).index_add(0, centres, pulls).index_add(0, neighbours, -pulls)
        assert forces.abs().max() > 0.01
        assert_matches([atoms.get_potential_energies(), atoms.get_forces()], [energies, forces], 2e-5)
