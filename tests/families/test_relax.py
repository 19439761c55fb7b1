"""`equi-export run --relax` with the trained 7net-0, against SevenNet's own calculator and ASE's optimiser."""

import re
import subprocess
import time
from signal import SIGINT, SIGKILL

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk, fcc111, graphene
from ase.calculators.mixing import SumCalculator
from ase.constraints import FixAtoms, FixCartesian
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from sevenn.calculator import SevenNetCalculator

import equi_export
from benchmarks.dispersion import torch_dftd
from benchmarks.relaxing import rattled_crystals
from equi_export.dispersion.parameters import DEFAULTS
from equi_export.screening import batches, relaxing
from tests.families.test_sevennet import package_file
from tests.screening.running import COMMAND, run
from tests.support import ROOT, water

__all__ = ["package_file", "run"]


@pytest.fixture(scope="module")
def package(package_file):
    return equi_export.load(package_file("7net-0"))


@pytest.fixture(scope="module")
def sevennet():
    return SevenNetCalculator("7net-0", device="cpu")


@pytest.fixture
def relax(run, tmp_path):
    def relax(frames, *flags, **keywords):
        ase.io.write(tmp_path / "in.extxyz", frames)
        return run(tmp_path / "in.extxyz", "--relax", *flags, **keywords)

    return relax


def largest(forces):
    return np.linalg.norm(forces, axis=1).max()


def test_crystals_with_d3_reach_the_minimum_that_ase_finds_with_sevennet(relax, sevennet, tmp_path):
    starts = rattled_crystals(20)[::3]
    flags = ["--cell", "--dispersion", "--dispersion-cutoff", 9, "--fmax", 0.01, "--batch-atoms", 20]
    found = relax(starts, *flags, output="out.db")
    rows = list(ase.db.connect(tmp_path / "out.db").select(relax_converged=True))
    assert [row.source_index for row in rows] == list(range(7))
    assert min(row.relax_steps for row in rows) > 5
    reference = SumCalculator([sevennet, torch_dftd(DEFAULTS | {"dispersion_cutoff": 9.0})])
    for atoms in found:
        assert atoms.get_potential_energy() == pytest.approx(reference.get_potential_energy(atoms), abs=1e-4)
        assert largest(reference.get_forces(atoms)) < 0.01 + 5e-5
        assert np.abs(reference.get_stress(atoms)).max() * atoms.get_volume() / len(atoms) < 0.01 + 5e-5
    starts[0].calc = reference
    assert BFGS(FrechetCellFilter(starts[0]), logfile=None).run(fmax=0.01)
    assert found[0].get_potential_energy() == pytest.approx(starts[0].get_potential_energy(), abs=1e-3)


def test_a_stretched_bond_or_crystal_goes_down_to_its_minimum_and_not_up(relax):
    nitrogen, copper = relax([Atoms("N2", [(0, 0, 0), (0, 0, 1.8)]), bulk("Cu", a=4.6)], "--cell")
    assert nitrogen.get_distance(0, 1) == pytest.approx(1.11, abs=0.02)
    assert copper.get_volume() == pytest.approx(3.62**3 / 4, rel=0.03)


def test_fixed_atoms_and_directions_stay_and_the_others_relax(relax, sevennet):
    slab = fcc111("Cu", (2, 1, 3), vacuum=6.0)
    slab.rattle(0.1, seed=1)
    slab.constraints = [FixAtoms([0, 1]), FixCartesian([2], (False, False, True))]
    [found] = relax([slab])
    moves = found.positions - slab.positions
    assert max(np.abs(moves[:2]).max(), abs(moves[2, 2]), np.abs(found.cell - slab.cell).max()) < 1e-8
    assert found.info["relax_converged"]
    found.calc = sevennet
    assert largest(found.get_forces()) < 0.05 < largest(found.get_forces(apply_constraint=False))


def test_the_cell_changes_only_along_periodic_directions(relax):
    slab, sheet, boxed = fcc111("Cu", (1, 1, 3), a=3.9, vacuum=6.0), graphene(a=2.6), water()
    slab.rotate(30, "x", rotate_cell=True)
    slab.constraints = FixAtoms([0])
    boxed.center(vacuum=4.0)
    new_slab, new_sheet, new_boxed = found = relax([slab, sheet, boxed], "--cell", "--fmax", 0.01)
    assert all(atoms.info["relax_converged"] for atoms in found)
    assert new_slab.cell[2] == pytest.approx(slab.cell[2], abs=1e-6)
    assert new_slab.cell.lengths()[0] < 0.95 * slab.cell.lengths()[0]
    assert new_slab.get_scaled_positions(False)[0] == pytest.approx(slab.get_scaled_positions(False)[0], abs=1e-6)
    assert new_sheet.cell.lengths() == pytest.approx([2.47, 2.47, 0], abs=0.01)
    assert "stress" not in new_sheet.calc.results
    assert new_boxed.cell.array == pytest.approx(boxed.cell.array)


@pytest.mark.parametrize("suffix", ["extxyz", "traj"])
def test_a_structure_that_runs_out_of_steps_says_so(suffix, relax, run, sevennet, tmp_path):
    for _ in range(2):  # the second run must know the file for its own
        found = relax([water(), bulk("Cu"), Atoms()], "--steps", 2, output=f"out.{suffix}")
    assert [(x.info["relax_steps"], x.info["relax_converged"]) for x in found] == [(2, False), (0, True), (0, True)]
    assert "1 of 3 structures did not converge" in run.messages
    assert found[0].get_forces() == pytest.approx(sevennet.get_forces(found[0]), abs=1e-4)
    again = run(tmp_path / f"out.{suffix}", "--relax", output="again.extxyz")[0]
    assert (again.info["relax_converged"], again.info["input_relax_converged"]) == (True, False)


@pytest.mark.parametrize(
    ("force", "virial", "cause"),
    [(np.nan, 0, "not finite"), (1e4, 0, "force has grown"), (0, 100, "cell has collapsed")],
)
def test_a_structure_that_blows_up_costs_no_other(force, virial, cause, relax, run, monkeypatch):
    frames = rattled_crystals(3)
    expected, evaluate = relax(frames, "--cell"), batches.evaluate

    def with_a_hole(package, graphs, extras):
        """Copper gets bad results once it has moved."""
        found = evaluate(package, graphs, extras)
        for (atoms, _), results in zip(graphs, found):
            if "Cu" in atoms.symbols and np.abs(atoms.positions - frames[1].positions).max() > 0.02:
                results["forces"] = np.full((len(atoms), 3), force)
                results["stress"] = np.repeat([virial / atoms.get_volume(), 0], 3)
        return found

    monkeypatch.setattr(batches, "evaluate", with_a_hole)
    found = relax(frames, "--cell")
    assert re.search(f"frame 2 blew up.*{cause}", run.messages)
    assert [atoms.info["relax_converged"] for atoms in found] == [True, False, True]
    assert cause in found[1].info["relax_error"]
    assert found[1].get_volume() == pytest.approx(frames[1].get_volume(), rel=0.05)
    for ours, alone in zip(found[::2], expected[::2]):
        assert ours.positions == pytest.approx(alone.positions, abs=1e-3)


def test_a_bad_frame_stops_the_run_unless_it_keeps_going(relax, tmp_path):
    frames = [water(), Atoms("Og"), bulk("Cu")]
    assert re.search("frame 2: .*Og.*: 1 frames.*1 further relaxed", relax(frames), re.DOTALL)
    assert "skipped 1 of 3" in relax(frames, "--resume", "--keep-going")
    assert [x.get_chemical_formula() for x in ase.io.read(tmp_path / "out.extxyz", ":")] == ["H2O", "Cu"]


@pytest.mark.parametrize("signal", [SIGKILL, SIGINT])
def test_a_killed_run_keeps_structures_that_wait_for_an_earlier_one(signal, run, package, tmp_path, monkeypatch):
    slow = bulk("Si", cubic=True).repeat((2, 1, 1))
    slow.rattle(0.4, seed=1)
    ase.io.write(tmp_path / "in.extxyz", [slow, *rattled_crystals(6)])
    arguments = [tmp_path / "in.extxyz", "--relax", "--cell", "--fmax", "0.005", "--batch-atoms", "20", "--resume"]
    journal = tmp_path / "out.partial.db.journal"
    # A job in a shell's background ignores SIGINT, and so would its children.
    command = ["env", "--default-signal=INT", *COMMAND, "run", package.path, *arguments, "-o", tmp_path / "out.db"]
    with subprocess.Popen(command, cwd=ROOT) as child:
        while not journal.exists() or '"state"' not in journal.read_text():
            assert child.poll() is None
            time.sleep(0.002)
        child.send_signal(signal)
    kept = [int(number) for number in re.findall(r'"number": (\d+)', journal.read_text())]
    assert kept
    assert 0 not in kept

    started, relaxation = [], relaxing.Relaxation
    monkeypatch.setattr(relaxing, "Relaxation", lambda x, y: started.append(x.info["source_index"]) or relaxation(x, y))
    resumed = run(*arguments, output="out.db")
    assert sorted(started + kept) == list(range(7))
    for atoms, unbroken in zip(resumed[1:], run(*arguments, output="unbroken.db")[1:], strict=True):
        assert atoms.get_potential_energy() == pytest.approx(unbroken.get_potential_energy(), abs=1e-4)
        assert largest(atoms.get_forces()) < 0.005
