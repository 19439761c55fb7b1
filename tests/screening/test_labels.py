"""`equi-export run` uses the charge and spin that a file states, and loses no label and no file."""

import re

import ase.db
import ase.io
import numpy as np
import pytest
from ase.build import molecule
from ase.calculators.emt import EMT
from ase.io.extxyz import key_val_dict_to_str, key_val_str_to_dict
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from equi_export.screening import output
from equi_export.screening.readers.quantum_chemistry import stated_charge_and_spin
from tests.screening.running import CRYSTAL, WATER, charge_and_spin, run, run_text
from tests.support import water

__all__ = ["run", "run_text"]


def commented(comment):
    return WATER.replace("water", comment)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("comment", "expected"),
    [
        ("Charge=-1", (-1, 1)),
        ("CHARGE = +1, Multiplicity = 2", (1, 2)),
        ("net-charge=2 spin_multiplicity=3 spin=3", (2, 3)),
        ("name=2,2'-bipyridine charge=-1 uhf=1", (-1, 2)),
        ("q=0 | S=0 | spin_polarized=T max_charge=0.4", (0, 1)),
        ("charge=1 q=3 mult=2 S=1", (1, 2)),
        ("0 1", (0, 1)),
    ],
)
def test_a_stated_charge_or_spin_is_used(comment, expected, run_text):
    assert charge_and_spin(run_text("in.xyz", commented(comment))[0]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("comment", "cause"),
    [
        ("q = -1 | S = 0", "its q=-1 may state the total charge"),
        ("q = 0 | S = 1", "its S=1 may state the spin"),
        ("REF_total_charge=2", "its REF_total_charge=2 may"),
        ("multiplicity=doublet", "its multiplicity=doublet may"),
        ("charge: -1", "its comment 'charge: -1' may"),
        ("0 3", "its comment '0 3' may state the spin"),
        ("charge -1 E=0.3", r"\['charge'\] must be a number"),
        ("spin=1 multiplicity=2", "both 'spin' and 'multiplicity'"),
    ],
)
def test_one_that_is_in_doubt_is_refused_by_its_key(comment, cause, run_text):
    [frame] = run_text("in.xyz", commented(comment))
    with pytest.raises(ValueError, match=cause):
        charge_and_spin(frame)


def test_the_atoms_own_charges_and_moments_state_them_too():
    atoms = molecule("OH")
    assert charge_and_spin(atoms) == (0, 2)
    atoms.set_initial_charges([-1.4, 0.4])  # the moment is now that of another charge state
    assert charge_and_spin(atoms) == (-1, 1)
    atoms.set_initial_charges([-1.2, 0.4])
    with pytest.raises(ValueError, match=r"initial_charges, whose sum is -0\.8"):
        charge_and_spin(atoms)
    atoms.info, atoms.pbc = {"charge": 0}, True
    assert charge_and_spin(atoms) == (0, 1)


def test_a_key_that_the_user_named_hides_no_charge_in_silence():
    atoms = water()
    atoms.info["charge"] = 1
    with pytest.raises(ValueError, match=r"charge=1 may state .* atoms\.info\['z'\]"):
        charge_and_spin(atoms, {"total_charge": "z"})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("in.com", {"charge": -1, "mult": 2}),
        ("in.nwi", {"charge": -1, "dft": {"mult": 2}}),
        (
            "in.pwi",
            {"input_data": {"tot_charge": -1.0, "tot_magnetization": 1}, "pseudopotentials": {"H": "h", "O": "o"}},
        ),
    ],
)
def test_a_quantum_chemistry_input_keeps_its_charge_and_spin(name, options, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    atoms = water()
    atoms.cell = [9, 9, 9]
    atoms.write(name, **options)
    assert charge_and_spin(run(name)[0]) == (-1, 2)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (
            "gaussian-out",
            " Charge = -1 Multiplicity = 2\n Charge =  0 Multiplicity = 1 in fragment 1.\n Charge= -1.0000",
        ),
        ("orca-output", " Total Charge           Charge          ....   -1\n Multiplicity           Mult   ....    2"),
        ("nwchem-out", "  charge          =  -1.00\n  open shells     =     1\n Charge           :    -1"),
        ("gamess-us-out", " CHARGE OF MOLECULE                 =   -1\n SPIN MULTIPLICITY                  =    2"),
        ("cp2k-restart", "   &DFT\n     MULTIPLICITY  2\n     CHARGE  -1\n     CHARGE_SCALE 3"),
        ("turbomole", "$eht charge=-1 unpaired=1\n$end"),
        ("cjson", '{"properties": {"totalCharge": -1, "totalSpinMultiplicity": 2}}'),
    ],
)
def test_so_do_the_files_that_such_programs_write(kind, text):
    atoms = water()
    atoms.info = stated_charge_and_spin(kind, text.splitlines())
    assert charge_and_spin(atoms) == (-1, 2)


@pytest.mark.slow
def test_a_model_without_such_an_input_says_so_once(run, run_text):
    assert len(run_text("in.xyz", WATER + commented("charge=-1") * 3, "--batch-atoms", "6")) == 4
    assert re.findall(r"frame (\d) states a (.*), but", run.messages) == [("2", "total charge")]


@pytest.mark.slow
def test_a_databases_keys_that_a_row_hides_keep_their_values(run, tmp_path):
    labels = {"charge": -1, "mass": 3.5, "volume": 7.0}
    ase.db.connect(tmp_path / "in.db").write(water(), **labels)
    run(tmp_path / "in.db", output="out.db")
    assert ase.db.connect(tmp_path / "out.db").get(1).data.items() >= labels.items()
    assert run(tmp_path / "out.db")[0].info.items() >= labels.items()


TEXTS = {
    **{"smiles": "[OH-]", "cis": r"C/C=C\C", "salt": "[Na+].[Cl-]", "radical": "[F]", "hf_smiles": "F"},
    **{"pdb": "1E10", "name": "2,2'-bipyridine", "lot": "12_3", "path": "C:\\new\\", "size": '5"', "set": "{a}b"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["out.extxyz", "out.traj", "out.db"])
def test_text_in_an_xyz_comment_comes_out_unchanged(name, run, run_text, tmp_path):
    pairs = " ".join(f"{key}={text}" for key, text in TEXTS.items())
    run_text("in.xyz", commented(rf'{pairs} id=5 quoted="F/C=C\F x" tol=1e-05 version=1.10 a=1 a=2'), output=name)
    info = run(tmp_path / name, output="again.traj")[0].info
    assert {key: info[key] for key in TEXTS} == TEXTS
    assert [info[key] for key in ("id", "quoted", "tol", "version", "a")] == [5, r"F/C=C\F x", 1e-5, 1.1, 2]
    assert info["as_written"] == "version=1.10 a=1"


@pytest.mark.slow
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=25)
@given(st.lists(st.from_regex(r"[CN\[][-CH0-9@+=#/\\()\[\]'.]{0,12}[CO]\]?", fullmatch=True), min_size=1, max_size=4))
def test_no_word_in_a_comment_spoils_itself_or_the_next(run_text, words):
    labels = {f"key{i}": word for i, word in enumerate(words)}
    [frame] = run_text("in.xyz", commented(" ".join(f"{key}={word}" for key, word in labels.items())))
    assert frame.info.items() >= labels.items()


@pytest.mark.slow
def test_the_values_that_ase_writes_are_read_as_ase_reads_them(run_text):
    labels = {"n": 3, "x": -1e-7, "big": 1e30, "on": True, "text": 'a "b" c', "my key": "v", "uid": "12", "none": None}
    labels |= {"v": np.arange(3), "flags": np.array([True, False]), "m": np.eye(2), "d": {"a": [1, "b"]}}
    line = key_val_dict_to_str(labels) + " braces={1 2} list=[1.5, 2] single='a b'"
    info = run_text("in.xyz", commented(line), output="out.traj")[0].info
    for key, value in key_val_str_to_dict(line).items():
        assert np.array_equal(info[key], value), key
    assert "as_written" not in info


def add_label(path):
    if path.suffix == ".db":
        return ase.db.connect(path).update(2, dft_energy=-1.0)
    frames = ase.io.read(path, ":")
    frames[1].info["dft_energy"] = -1.0
    ase.io.write(path, frames)


def compute_again(path):
    atoms = ase.io.read(path, 0)
    atoms.calc = EMT()
    atoms.get_forces()
    path.unlink()
    atoms.write(path)


def write_another(path):
    path.unlink()
    water().write(path)


def add_frame(path):
    if path.suffix != ".traj":
        return water().write(path, append=True)
    with ase.io.Trajectory(path, "a") as trajectory:
        trajectory.write(water())


@pytest.mark.slow
@pytest.mark.parametrize("name", ["project.extxyz", "project.xyz.gz", "project.traj", "project.db"])
def test_only_earlier_results_are_replaced_without_force(name, run, run_text, tmp_path):
    path = tmp_path / name
    path.touch()
    assert len(run_text("in.xyz", WATER, output=name)) == 1
    assert len(run_text("in.xyz", WATER + CRYSTAL, output=name)) == 2
    results = path.read_bytes()
    for change in (write_another, add_frame, add_label, compute_again, lambda path: path.write_text("notes")):
        path.write_bytes(results)
        change(path)
        before = path.read_bytes()
        assert re.search("did not write.*--force", run(tmp_path / "in.xyz", output=name))
        assert (path.read_bytes(), len(list(tmp_path.iterdir()))) == (before, 2)
    assert len(run(tmp_path / "in.xyz", "--force", output=name)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(("name", "cause"), [("out.db", "not a database"), ("out.xyz.gz", "Not a gzipped file")])
def test_an_output_that_cannot_be_read_is_kept_and_the_cause_is_named(name, cause, run_text, tmp_path):
    (tmp_path / name).write_text("some notes of the user's own")
    assert re.search(f"cannot be read as .*{cause}.*--force", run_text("in.xyz", WATER, output=name))
    assert (tmp_path / name).read_text() == "some notes of the user's own"


@pytest.mark.slow
def test_results_with_every_kind_of_label_count_as_earlier_results(run, tmp_path):
    atoms = water()
    atoms.arrays["born"] = np.ones((3, 3, 3))
    atoms.write(tmp_path / "in.traj")
    ase.db.connect(tmp_path / "in.db").write(atoms, data={"per_atom_keys": ["born"], "born": atoms.arrays["born"]})
    for name in ("out.extxyz", "out.traj", "out.db") * 2:
        assert len(run(tmp_path / "in.traj", tmp_path / "in.db", output=name)) == 2


@pytest.mark.slow
def test_a_file_that_appears_during_the_run_is_not_replaced(run, run_text, tmp_path, monkeypatch):
    append = output.PartialOutput.append
    monkeypatch.setattr(output.PartialOutput, "append", lambda *x: water().write(tmp_path / "out.extxyz") or append(*x))
    assert re.search("--force\n.*--resume goes on", run_text("in.xyz", CRYSTAL))
    assert len(ase.io.read(tmp_path / "out.extxyz")) == 3
    assert len(run(tmp_path / "in.xyz", "--resume", "--force")[0]) == 2
