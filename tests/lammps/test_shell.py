"""Packages without exchanges, for which each rank computes a shell of ghost atoms, and the stored packages."""

import gzip
import re

import numpy as np
import pytest
import torch

from equi_export.ase import Calculator
from tests.lammps.launch import write_data
from tests.lammps.scripts import (
    assert_recorded_matches,
    assert_systems_match,
    errors_of,
    needs_lammps,
    record,
    run,
    start,
    without_exchanges,
)
from tests.support import ROOT, assert_matches
from tests.workloads import mace_calculator, mace_of_shape, perovskite

pytestmark = [needs_lammps, pytest.mark.slow]
needs_their_torch = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="built with torch 2.13")


@pytest.fixture(scope="module")
def reference(mace):
    return mace_calculator(mace("three layers"))


@pytest.fixture
def shelled(three_layers, tmp_path):
    return without_exchanges(three_layers, tmp_path)


def stored(name, folder):
    (folder / name).write_bytes(gzip.decompress((ROOT / f"tests/stored/{name}.gz").read_bytes()))
    return folder / name


@pytest.mark.parametrize("ranks", [1, 2])
def test_three_layers_match_in_boxes_thinner_than_the_shell(ranks, plugin, shelled, reference, tmp_path):
    assert_systems_match(ranks, plugin, shelled, reference, 1e-8, tmp_path)


@needs_their_torch
@pytest.mark.parametrize("ranks", [1, 2])
def test_a_stored_package_from_before_exchanges_matches_its_source(ranks, plugin, tmp_path, float64):
    source = mace_calculator(mace_of_shape("mpa0", "toy"))
    assert_systems_match(ranks, plugin, stored("mace-1.pt2", tmp_path), source, 1e-8, tmp_path)


@needs_their_torch
def test_a_stored_package_takes_a_charge_with_its_exchanges_and_with_a_shell(plugin, tmp_path):
    write_data(tmp_path / "data", perovskite((8, 1, 1)))
    package = stored("omol-2.pt2", tmp_path)
    packages = {"exchanges": package, "shell": without_exchanges(package, tmp_path)}
    script = "".join(start(path, "data") + record(name) for name, path in packages.items())
    run(2, plugin, script.replace("style equi_export", "style equi_export total_charge -1 total_spin 2"), tmp_path)

    class Ion(Calculator):
        def get_property(self, name, atoms):
            atoms.info.update(charge=-1, spin=2)
            return super().get_property(name, atoms)

    for name in packages:
        assert_recorded_matches(tmp_path, name, Ion(package), 1e-8)


def test_a_long_box_has_the_same_atomic_stresses_as_with_exchanges(plugin, three_layers, shelled, reference, tmp_path):
    """It is so long that no rank's shell holds all atoms."""
    write_data(tmp_path / "data", perovskite((24, 1, 1)))
    script = start(three_layers, "data") + record("exchanges") + start(shelled, "data") + record("shell")
    log = run(2, plugin, script, tmp_path)
    atoms = assert_recorded_matches(tmp_path, "shell", reference, 1e-8)
    [depth] = re.findall(r"uses `comm_modify cutoff (\S+)`", log)
    assert float(depth) == 3 * reference.r_max + 2 < atoms.cell[0, 0] / 4
    assert_matches(*(np.loadtxt(tmp_path / f"{name}.dump", skiprows=9)[:, 9:] for name in ("shell", "exchanges")), 1e-8)


def test_the_shell_stays_right_through_what_scripts_do(plugin, shelled, reference, tmp_path):
    wire = perovskite((24, 1, 1))
    wire.cell = [wire.cell[0, 0], 22, 22]  # `comm_style tiled` refuses a box that is thinner than the shell
    write_data(tmp_path / "data", wire)
    stages = {
        "drifting": "neighbor 0.2 bin\ngroup oxygen type 1\nfix 1 oxygen move linear 70 30 20",
        "thinned": "unfix 1\ncomm_modify cutoff 3",
        "balanced": "neighbor 3 bin\ncomm_style tiled\nbalance 0.9 rcb",
    }
    script = start(shelled, "data") + "".join(f"{text}\n{record(name, steps=5)}" for name, text in stages.items())
    run(2, plugin, script, tmp_path)
    for name in stages:
        assert_recorded_matches(tmp_path, name, reference, 1e-8)


def test_a_shell_needs_no_atom_ids_and_leaves_out_a_null_type(plugin, shelled, reference, tmp_path):
    atoms = perovskite((4, 1, 1))
    atoms.wrap()
    types = {8: 1, 22: 2, 38: 3}
    script = "units metal\natom_modify id no\nregion box block 0 {} 0 {} 0 {}\n".format(*atoms.cell.lengths())
    script += "create_box 3 box\nmass * 1\n"
    script += "".join(f"create_atoms {types[one.number]} single {one.x} {one.y} {one.z}\n" for one in atoms)
    script += f"""pair_style hybrid equi_export zero 3\npair_coeff * * equi_export {shelled} O Ti NULL
pair_coeff * 3 zero\nrun 0\nprint "$(pe:%.17g)" file energy\n"""
    run(2, plugin, script, tmp_path)
    expected = reference.get_potential_energy(atoms[atoms.numbers != 38])
    assert np.loadtxt(tmp_path / "energy") == pytest.approx(expected, rel=1e-10)


def test_a_shell_that_could_be_too_thin_is_refused(plugin, shelled, tmp_path):
    write_data(tmp_path / "data", perovskite(1))
    scripts = ["neighbor 1 multi\ncomm_modify mode multi\nrun 0", "run 0\ncomm_modify cutoff 1\nrun 1 pre no"]
    multi, unprepared = errors_of(2, plugin, [start(shelled, "data") + script for script in scripts], tmp_path)
    assert "needs `comm_modify mode single`" in multi
    assert "needs a run without `pre no`" in unprepared
