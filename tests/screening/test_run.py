"""`equi-export run`: its inputs, its outputs and the labels that it keeps."""

import gzip
import itertools
import re
import subprocess

import ase.db
import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.constraints import FixAtoms, FixCartesian, FixedPlane, FixScaled
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st

from equi_export import cli
from equi_export.package.loader import Package
from tests.screening.running import COMMAND, CRYSTAL, WATER, assert_labelled, run
from tests.support import ROOT, assert_matches, structures, water
from tests.workloads import perovskite

__all__ = ["run"]
pytestmark = pytest.mark.slow  # each test needs a compiled package


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db", "extxyz.gz"])
def test_frames_are_batched_and_match_the_calculator(suffix, run, package, tmp_path, monkeypatch):
    frames, sizes, call = list(structures().values()), [], Package._run
    ase.io.write(tmp_path / f"in@1.{suffix}", frames)
    monkeypatch.setattr(Package, "_run", lambda self, x: sizes.append(len(x[0])) or call(self, x))
    labelled = run(tmp_path / f"in@1.{suffix}", "--batch-atoms", "50")
    assert sizes[-2:] == [45, 45]  # a load may have run the known answer first
    assert_labelled(labelled, frames, package)


def test_symbols_in_another_case_and_blank_lines_between_frames(run, tmp_path):
    (tmp_path / "clean.xyz").write_text(WATER + CRYSTAL + WATER)
    typed = "\n" + WATER.lower() + "\n" + CRYSTAL.replace("Ti", "TI") + "\n\n" + WATER
    (tmp_path / "typed.xyz.gz").write_bytes(gzip.compress(typed.encode()))
    assert_matches(*([f.get_forces() for f in run(tmp_path / name)] for name in ("typed.xyz.gz", "clean.xyz")))


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (WATER.replace("O ", "Qq "), "'Qq' is not an element"),
        (WATER.replace("O ", "Fe "), "holds Fe"),
        (WATER.replace("0.8", "nan"), "not finite"),
        (WATER.replace("0.8", "0,8"), "0,8"),
        (WATER.replace("-0.7 -0.4", "0.8 -0.5"), "same position"),
        (WATER.replace("3\n", "three\n"), "expected the number of atoms"),
        (WATER.replace("3\n", "9\n"), "ends after 3 of 9 atoms"),
        (WATER.replace("3\n", "2\n"), "more than the 2 atoms"),
    ],
)
def test_a_bad_frame_is_named_and_no_output_is_lost(bad, cause, run, tmp_path):
    (tmp_path / "in.xyz").write_text(WATER + CRYSTAL + bad)
    for name in ("out.extxyz", "out.partial.extxyz"):
        (tmp_path / name).write_text("earlier")
    assert re.search(
        rf"in\.xyz, frame 3: .*{cause}.*\n.*up to frame 2 .*out\.partial1\.extxyz", run(tmp_path / "in.xyz", "--force")
    )
    assert {(tmp_path / name).read_text() for name in ("out.extxyz", "out.partial.extxyz")} == {"earlier"}
    assert [len(frame.get_forces()) for frame in ase.io.read(tmp_path / "out.partial1.extxyz", ":")] == [3, 2]


def test_a_frame_that_only_the_package_refuses_is_found_in_its_batch(package_file, tmp_path, capsys):
    ase.io.write(tmp_path / "in.xyz", [water(), Atoms("OH", positions=[(0, 0, 0), (0.1, 0, 0)]), water()])
    assert cli.main(["run", str(package_file("short-tables")), str(tmp_path / "in.xyz"), "-o", str(tmp_path / "o.xyz")])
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


def origins(frames):
    return [(frame.info["source_file"].rpartition("/")[2], frame.info["source_index"]) for frame in frames]


def test_files_folders_and_selections_keep_their_order_and_origin(run, package, tmp_path):
    frames = list(structures().values())[1:]
    (tmp_path / "set/deep").mkdir(parents=True)
    ase.io.write(tmp_path / "set/b.traj", frames[:2])
    ase.io.write(tmp_path / "set/deep/POSCAR", frames[1])
    ase.io.write(tmp_path / "set/a.xyz", frames[4])
    ase.io.write(tmp_path / "many.xyz", frames)
    ase.io.write(tmp_path / "many.db", frames)
    for name in ("set/NOTES", "set/.hidden.xyz"):
        (tmp_path / name).write_text("no structure\n")
    selections = ["many.xyz@-1", "many.xyz@1:6:2", "many.db@-3:-1", "many.db@H>0"]
    found = run(tmp_path / "set", *(tmp_path / name for name in selections))
    assert re.findall(r"left out .*/(\w+):", run.messages) == ["NOTES"]
    assert origins(found) == [
        *[("a.xyz", 0), ("b.traj", 0), ("b.traj", 1), ("POSCAR", 0)],
        *[("many.xyz", 7), ("many.xyz", 1), ("many.xyz", 3), ("many.xyz", 5)],
        *[("many.db", 5), ("many.db", 6), ("many.db", 4), ("many.db", 5)],
    ]
    assert_labelled(found, [frames[i] for i in (4, 0, 1, 1, 7, 1, 3, 5, 5, 6, 4, 5)], package)
    assert re.search(r"12 frames \[.* frames/s", run.messages)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["in.xyz@5"], "no structure that its @ selects"),
        (["in.xyz@::-1"], "step must be 1 or more"),
        (["in.xyz@H>0"], "only a database takes a query"),
        (["in.xyz", "absent.xyz"], "No such file"),
        (["in.xyz", "--types", "O,H"], "no input is a LAMMPS"),
        (["in.xyz", "--types", "O,,H"], "not a chemical symbol"),
        (["in.xyz", "--format", "xzy"], "no such format"),
        (["in.xyz", "-o", "out.cif"], "use .extxyz"),
        (["in.xyz", "-o", "out.traj.gz"], "use .extxyz"),
        (["in.xyz", "-o", "absent/out.xyz"], "does not exist"),
        ([".", "-o", "in.xyz"], "also an input"),
    ],
)
def test_bad_arguments_are_refused_and_leave_nothing(arguments, cause, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.xyz").write_text(WATER)
    assert cause in run(*arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["in.xyz"]


def test_types_are_refused_with_the_cause_if_a_file_cannot_be_read(run, tmp_path):
    (tmp_path / "in.dump.gz").write_text(WATER)
    assert "in.dump.gz cannot be read: Not a gzipped" in run(tmp_path / "in.dump.gz", "--types", "O,H")


def test_keep_going_lists_each_bad_frame_and_writes_the_others(run, package_file, tmp_path):
    close = "2\n\nO 0 0 0\nH 0.1 0 0\n"
    bad = [WATER.replace("O ", "Fe "), WATER.replace("3\n", "5\n"), close, WATER.replace("3\n", "2\n"), close]
    good = []
    for seed in range(7):
        perovskite(1, seed).write(tmp_path / "c.xyz")
        good.append((tmp_path / "c.xyz").read_text())
    (tmp_path / "a.xyz").write_text(good[0] + "".join(map(str.__add__, bad, good[1:])))
    (tmp_path / "b.cif").write_text("not a CIF\n")
    inputs = [tmp_path / name for name in ("a.xyz", "b.cif", "c.xyz")]
    messages = run(*inputs, "--keep-going", package=package_file("short-tables"))
    skipped = re.findall(r"skipped \S*/(\S+?)(?:, frame (\d+))?: (.*)", messages)
    assert [one[:2] for one in skipped] == [*(("a.xyz", str(n)) for n in (2, 4, 6, 8, 10)), ("b.cif", "")]
    for (*_, found), cause in zip(skipped, ["holds Fe", "3 of 5", "tables end", "more than the 2", "tables end"]):
        assert re.search(cause, found)
    assert "skipped 6 of 13 frames" in messages
    written = ase.io.read(tmp_path / "out.extxyz", ":")
    assert origins(written) == [*(("a.xyz", n) for n in range(0, 11, 2)), ("c.xyz", 0)]
    assert_labelled(written, written, package_file("multi-head"), 2e-5)


def dft_frame():
    atoms, rng = perovskite(1), np.random.default_rng(0)
    atoms.info.update(mp_id="mp-5229", code="007", converged=True, kpoints=np.array([4, 4, 2]))
    atoms.arrays.update(site=np.array(["A", "B", "X 1", "X 2", "X 3"]), born=rng.normal(size=(5, 3, 3)))
    labels = {"energy": -40.123456789012, "forces": rng.normal(size=(5, 3)), "stress": rng.normal(size=6)}
    atoms.calc = SinglePointCalculator(atoms, **labels, magmoms=rng.normal(size=5))
    return atoms


def labels_in(path):
    """Everything that the last frame holds besides its atoms and new results, as ASE reads it."""
    if path.suffix == ".db":
        *_, row = ase.db.connect(path).select()
        return {**row.key_value_pairs, **row.data}
    atoms = ase.io.read(path)
    return {**atoms.info, **atoms.arrays, **atoms.calc.results}


SUFFIXES = ["extxyz", "extxyz.gz", "xyz.bz2", "extxyz.xz", "traj", "db"]


@pytest.mark.parametrize(("first", "second"), list(zip(SUFFIXES, [*SUFFIXES[2:], *SUFFIXES[:2]])))
def test_identifiers_and_all_labels_stay_through_runs_and_formats(first, second, run, package, tmp_path):
    atoms = dft_frame()
    keys = {name: atoms.info[name] for name in ("mp_id", "converged")}
    data = {"code": "007", "kpoints": atoms.info["kpoints"], "born": atoms.arrays["born"], "tasks": [[1], [2, 3]]}
    database = ase.db.connect(tmp_path / "dft.db")
    database.write(water())
    database.write(atoms, keys, {**data, "site": atoms.arrays["site"].tolist()})
    paths = [tmp_path / name for name in ("dft.db", f"1.{first}", f"2.{second}", "3.extxyz")]
    for source, output in itertools.pairwise(paths):
        assert_labelled(run(source, output=output.name), [water(), atoms], package)
        assert ase.io.formats.filetype(str(output)) == {"traj": "traj", "db": "db"}.get(output.suffix[1:], "extxyz")
        found = labels_in(output)
        assert (found["mp_id"], found["converged"], found["code"]) == ("mp-5229", True, "007")
        assert found["tasks"] in (data["tasks"], {"items": data["tasks"]})
        for name, value in atoms.calc.results.items():
            assert np.array_equal(found[name if name == "magmoms" else f"input_{name}"], value)
        for name, value in [("kpoints", data["kpoints"]), ("born", data["born"]), ("site", atoms.arrays["site"])]:
            assert np.array_equal(found[name], value)
    last = ase.io.read(paths[-1])
    for prefix in ("input2_", "input3_"):
        assert last.arrays[f"{prefix}forces"] == pytest.approx(last.get_forces(), abs=1e-6)
        assert last.info[f"{prefix}energy"] == pytest.approx(last.arrays[f"{prefix}energies"].sum())
    assert [last.info[f"{prefix}source_file"] for prefix in ("input2_", "input3_", "")] == list(map(str, paths[:3]))
    assert (last.info["input2_source_row"], last.info["input2_source_unique_id"]) == (2, database.get(2).unique_id)


def test_a_database_of_several_pages_can_be_searched_by_its_keys(run, tmp_path, monkeypatch):
    monkeypatch.setattr("equi_export.screening.readers.database._PAGE_ROWS", 3)
    with ase.db.connect(tmp_path / "in.db") as database:
        for number in range(8):
            database.write(water(), mp_id=f"mp-{number}")
    ase.db.connect(tmp_path / "in.db").delete([4])
    assert len(run(tmp_path / "in.db", output="out.db")) == 7
    row = ase.db.connect(tmp_path / "out.db").get(mp_id="mp-6")
    assert (row.source_row, row.source_index, row.energy) == (7, 5, pytest.approx(row.data["energies"].sum()))


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.text(st.characters(exclude_categories=["Cs"])) | st.text("01eT -.\"'\\=_{"), min_size=1, max_size=5))
@example(["", "007", "1e5", "T", "nan", "a\nb", 'x" pbc="F', "C:\\new\\", "_JSON 1", "1, 2", " Müller\xa0", "e5"])
def test_text_stays_text_in_every_format(run, tmp_path, texts):
    atoms = perovskite(1)
    atoms.info = {f"text{i}": text for i, text in enumerate(texts)}
    ase.io.write(tmp_path / "in.traj", atoms)
    for name in ("out.extxyz", "out.traj", "out.db"):
        assert run(tmp_path / "in.traj", output=name)[0].pbc.all()
        found = labels_in(tmp_path / name)
        assert [found[key] for key in atoms.info] == texts
    assert [run(tmp_path / "out.extxyz", output="again.traj")[0].info[key] for key in atoms.info] == texts


@pytest.mark.parametrize("name", ["out.extxyz", "out.traj", "out.db"])
def test_constraints_and_momenta_stay(name, run, tmp_path):
    frames = [water(), water(), water(), water()]
    frames[0].constraints, frames[2].constraints = [FixAtoms([1])], [FixCartesian([2], [True, False, True])]
    frames[1].set_momenta(frames[1].positions)
    frames[3].constraints = [FixAtoms([1])]
    ase.io.write(tmp_path / "in.traj", frames)
    for found, atoms in zip(run(tmp_path / "in.traj", "--batch-atoms", "3", output=name), frames, strict=True):
        atoms.calc = SinglePointCalculator(atoms, forces=found.calc.results["forces"])
        assert np.array_equal(found.get_forces(), atoms.get_forces())
        assert np.array_equal(found.get_momenta(), atoms.get_momenta())


def test_extended_xyz_keeps_the_constraints_that_it_has_no_column_for(run, tmp_path):
    atoms = perovskite(1)
    atoms.constraints = [FixAtoms([0]), FixScaled([1], [True, True, False]), FixedPlane([2], (1, 1, 0))]
    atoms.write(tmp_path / "in.traj")
    run(tmp_path / "in.traj")
    [found] = run(tmp_path / "out.extxyz", output="again.traj")
    atoms.calc = SinglePointCalculator(atoms, forces=found.calc.results["forces"])
    assert found.get_forces() == pytest.approx(atoms.get_forces(), abs=1e-12)


def test_a_log_behind_stdout_is_not_replaced(package, tmp_path):
    (tmp_path / "in.xyz").write_text(WATER)
    (tmp_path / "log").write_text("earlier\n")
    with (tmp_path / "log").open("a") as log:
        command = [*COMMAND, "run", package.path, tmp_path / "in.xyz", "-o", "/dev/stdout"]
        done = subprocess.run(command, stdout=log, stderr=subprocess.PIPE, text=True, cwd=ROOT, check=False)
    assert done.returncode == 1
    assert "open stream" in done.stderr
    assert (tmp_path / "log").read_text() == "earlier\n"


def test_the_labels_of_an_extended_xyz_file_are_those_that_ase_reads(run, tmp_path):
    atoms = dft_frame()
    del atoms.arrays["site"], atoms.arrays["born"]
    atoms.info["virial"] = np.arange(9.0).reshape(3, 3)
    atoms.write(tmp_path / "in.extxyz")
    before = labels_in(tmp_path / "in.extxyz")
    run(tmp_path / "in.extxyz")
    after = labels_in(tmp_path / "out.extxyz")
    assert after["code"] == "007"
    for name in before.keys() - {"code"}:
        assert np.array_equal(after[f"input_{name}" if name in ("energy", "forces", "stress") else name], before[name])


@pytest.mark.parametrize("name", ["out.extxyz", "out.traj", "out.db"])
def test_a_frame_with_no_atoms_keeps_its_place(name, run, tmp_path):
    (tmp_path / "in.xyz").write_text(WATER + "0\nvacuum\n" + WATER)
    frames = run(tmp_path / "in.xyz", output=name)
    assert ([len(frame) for frame in frames], frames[1].get_potential_energy()) == ([3, 0, 3], 0)
