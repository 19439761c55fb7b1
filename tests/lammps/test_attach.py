"""A two-layer MACE in LAMMPS, through `attach`, against MACECalculator."""

import json
import re

import numpy as np
import pytest
from ase import Atoms
from ase.calculators.lammps import Prism

from equi_export.package.archive import write_package
from tests.lammps.launch import launch, missing_lammps, write_data
from tests.support import ROOT, assert_matches, run_lammps, structures
from tests.workloads import mace_calculator, perovskite

pytestmark = pytest.mark.skipif(bool(missing_lammps()), reason=str(missing_lammps()))
BAR = 1 / 1.6021765e6  # in eV/Å^3, as LAMMPS has it


def systems():
    triclinic = structures()["triclinic"]
    triclinic.set_cell(Prism(triclinic.cell).cell, scale_atoms=True)
    # The long one has ranks whose shells hold only a part of it, and the cluster leaves ranks without atoms.
    cluster = perovskite((2, 1, 1))
    cluster.translate([1, 1, 1])
    cluster.cell = [80, 20, 20]
    return {"long": perovskite((12, 1, 1)), "triclinic": triclinic, "cluster": cluster}


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_energy_forces_and_pressure_on_any_number_of_ranks(ranks, package, mace, tmp_path):
    for name, atoms in systems().items():
        write_data(tmp_path / name, atoms)
    outcomes = run_lammps(ranks, package.path, [{"data": name} for name in systems()], tmp_path)
    reference = mace_calculator(mace("mp0"))
    for atoms, found in zip(systems().values(), outcomes, strict=True):
        assert isinstance(found, dict), found
        expected = [reference.get_property(name, atoms) for name in ("energy", "energies", "forces", "stress")]
        ours = [found["energy"], np.array(found["energies"]), np.reshape(found["forces"], (-1, 3))]
        assert_matches([*ours, -BAR * np.array(found["pressure"])], expected, 1e-8)
    assert outcomes[-1]["owned"] == [10] + [0] * (ranks - 1)


def test_a_bad_setup_is_named(package, tmp_path):
    write_data(tmp_path / "data", perovskite(2))
    jobs = {
        "units metal.*units real": {"before": ["units real"]},
        "lacks Fe": {"elements": "O Fe Sr"},
        "'Qq' is not a chemical symbol": {"elements": "O Qq Sr"},
        "2 entries, but the box has 3": {"elements": "O Ti"},
        "exceeds ghost atom range": {"after": ["comm_modify cutoff 12.5"]},
        "compute_forces failure": {"after": ["pair_modify nofdotr"]},
        "plus skin 14.* comm_modify cutoff": {"after": ["neighbor 2.0 bin"]},
    }
    outcomes = run_lammps(2, package.path, [{"data": "data", **job} for job in jobs.values()], tmp_path)
    for message, outcome in zip(jobs, outcomes, strict=True):
        assert re.search(message, outcome)


def test_a_script_that_would_give_wrong_numbers_is_refused(package, tmp_path):
    write_data(tmp_path / "data", perovskite(1))
    drift = ["group oxygen type 1", "fix 1 oxygen move linear 100 0 0"]
    jobs = {
        "elements Sr Ti O in another order": {"elements": "Sr Ti O"},
        "cannot serve fix gcmc": {"after": ["group gas type 1", "fix 1 gas gcmc 1 9 0 1 7 300 0 0 max 0"], "steps": 10},
        "has not picked new ghost atoms": {"after": [*drift, "neigh_modify once yes"], "steps": 10},
    }
    fine = {"after": [*drift, "mass 1 18"], "steps": 10}
    (tmp_path / "jobs.json").write_text(json.dumps([{"data": "data", **job} for job in [*jobs.values(), fine]]))
    done = launch(1, "python", ROOT / "tests/lammps/driver.py", package.path, "jobs.json", folder=tmp_path)
    assert [isinstance(x, str) for x in json.loads((tmp_path / "jobs.json").read_text())] == [True, True, True, False]
    assert [cause for cause in jobs if cause not in done.stderr] == []


def test_a_model_that_is_not_local_is_refused(package, tmp_path):
    write_data(tmp_path / "data", perovskite(2))
    write_package(package.path, {**package.manifest, "local": False}, tmp_path / "global.pt2")
    assert "is not local" in run_lammps(1, tmp_path / "global.pt2", [{"data": "data"}], tmp_path)[0]


def test_the_example_input_script(package, mace, tmp_path):
    write_data(tmp_path / "structure.data", atoms := perovskite(2))
    done = launch(2, "lmp", "-in", ROOT / "examples/in.attach", "-var", "package", package.path, folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    first = re.search(r"Step +Temp +PotEng.*\n +0 +\S+ +(\S+)", done.stdout)[1]
    assert float(first) == pytest.approx(mace_calculator(mace("mp0")).get_potential_energy(atoms), rel=1e-7)


@pytest.mark.slow
def test_a_failure_on_one_rank_stops_them_all(package_file, tmp_path):
    close = Atoms("OTi", positions=[(1, 1, 1), (1.1, 1, 1)], cell=[80, 20, 20], pbc=True)
    write_data(tmp_path / "structure.data", close)
    done = launch(
        2, "lmp", "-in", ROOT / "examples/in.attach", "-var", "package", package_file("multi-head"), folder=tmp_path
    )
    assert done.returncode != 0
    assert "tables end at" in done.stderr
