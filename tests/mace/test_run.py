"""`equi-export run`."""

import gzip
import re

import ase.io
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms

from benchmarks.workloads import perovskite
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.package.loader import Package
from tests.support import assert_matches, properties, structures, water

WATER = "3\nwater\nO 0 0 0.1\nH 0 0.8 -0.5\nH 0 -0.7 -0.4\n"
CRYSTAL = '2\nLattice="4 0 0 0 4 0 0 0 4"\nTi 0 0 0\nO 2 0.3 0\n'


@pytest.fixture
def run(package, tmp_path, capsys):
    def run(source, *options):
        status = cli.main(["run", str(package.path), str(source), "-o", str(tmp_path / "out.extxyz"), *options])
        messages = capsys.readouterr().err
        return messages if status else ase.io.read(tmp_path / "out.extxyz", ":")

    return run


def assert_labelled(frames, expected, package):
    for frame, atoms in zip(frames, expected, strict=True):
        for name, value in properties(Calculator(package), atoms).items():
            assert frame.calc.results[name] == pytest.approx(value, abs=1e-6)  # the file has 8 decimals


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db", "extxyz.gz"])
def test_frames_are_batched_and_match_the_calculator(suffix, run, package, tmp_path, monkeypatch):
    frames, sizes, call = list(structures().values()), [], Package.__call__
    ase.io.write(tmp_path / f"in@1.{suffix}", frames)
    monkeypatch.setattr(Package, "__call__", lambda self, *x: sizes.append(len(x[0])) or call(self, *x))
    labelled = run(tmp_path / f"in@1.{suffix}", "--batch-atoms", "50")
    assert sizes == [45, 45]
    assert_labelled(labelled, frames, package)


FORMS = {
    "Windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "blank lines at the end": lambda text: (text + "\n  \n\n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("name", ["in.xyz", "POSCAR", "in.cif"])
def test_files_as_people_save_them(form, name, run, package, tmp_path):
    ase.io.write(tmp_path / name, perovskite(1))
    clean = ase.io.read(tmp_path / name, ":")
    (tmp_path / name).write_bytes(FORMS[form]((tmp_path / name).read_text()))
    assert_labelled(run(tmp_path / name), clean, package)


def test_symbols_in_another_case_and_blank_lines_between_frames(run, tmp_path):
    (tmp_path / "clean.xyz").write_text(WATER + CRYSTAL + WATER)
    typed = "\n" + WATER.lower() + "\n" + CRYSTAL.replace("Ti", "TI") + "\n\n" + WATER
    (tmp_path / "typed.xyz.gz").write_bytes(gzip.compress(typed.encode()))
    assert_matches(*([f.get_forces() for f in run(tmp_path / name)] for name in ("typed.xyz.gz", "clean.xyz")))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (WATER.replace("O ", "Qq "), "'Qq' is not an element"),
        (WATER.replace("O ", "Fe "), r"holds \[26\]"),
        (WATER.replace("0.8", "nan"), "not finite"),
        (WATER.replace("0.8", "0,8"), "0,8"),
        (WATER.replace("-0.7 -0.4", "0.8 -0.5"), "same position"),
        (WATER.replace("3\n", "three\n"), "expected the number of atoms"),
        (WATER.replace("3\n", "9\n"), "ends after 3 of 9 atoms"),
        (CRYSTAL.replace("Lattice", "lattice"), 'written as Lattice="'),
    ],
)
def test_a_bad_frame_is_named_and_no_output_is_lost(bad, cause, run, tmp_path):
    (tmp_path / "in.xyz").write_text(WATER + CRYSTAL + bad)
    for name in ("out.extxyz", "out.partial.extxyz"):
        (tmp_path / name).write_text("earlier")
    assert re.search(
        rf"in\.xyz, frame 3: .*{cause}.*\n.*up to frame 2 .*out\.partial1\.extxyz", run(tmp_path / "in.xyz")
    )
    assert {(tmp_path / name).read_text() for name in ("out.extxyz", "out.partial.extxyz")} == {"earlier"}
    assert [len(frame.get_forces()) for frame in ase.io.read(tmp_path / "out.partial1.extxyz", ":")] == [3, 2]


def test_a_frame_that_only_the_package_refuses_is_found_in_its_batch(package_file, tmp_path, capsys):
    ase.io.write(tmp_path / "in.xyz", [water(), Atoms("OH", positions=[(0, 0, 0), (0.1, 0, 0)]), water()])
    assert cli.main(["run", str(package_file("multi-head")), str(tmp_path / "in.xyz"), "-o", str(tmp_path / "o.xyz")])
    assert re.search(r"frame 2: .*tables end", capsys.readouterr().err)


def test_the_inputs_own_labels_are_kept_and_constraints_hide_no_force(run, package, tmp_path):
    atoms = water()
    atoms.info["name"], atoms.constraints = "first", [FixAtoms([0])]
    atoms.calc = SinglePointCalculator(atoms, energy=-1.5, forces=atoms.positions)
    ase.io.write(tmp_path / "in.traj", atoms)
    [frame] = run(tmp_path / "in.traj")
    assert (frame.info["name"], frame.info["input_energy"]) == ("first", -1.5)
    assert frame.arrays["input_forces"] == pytest.approx(atoms.positions, abs=1e-7)
    assert_labelled([frame], [water()], package)


def test_files_that_cannot_be_run(run, tmp_path):
    for name, content, message in [
        ("empty.xyz", "", "is empty"),
        ("blank.xyz", "\n\n", "holds no structure"),
        ("notes.abc", "some words", "--format"),
        ("out.extxyz", WATER, "also an input"),
    ]:
        (tmp_path / name).write_text(content)
        assert message in run(tmp_path / name)
    assert "No such file" in run(tmp_path / "absent.xyz")
    assert not list(tmp_path.glob("*partial*"))
