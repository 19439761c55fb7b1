"""`equi-export run` on files as people save them: the clean file's result, or the cause."""

import gzip
import re
import struct

import ase.io
import numpy as np
import pytest
from ase import Atoms
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.screening.running import CRYSTAL, WATER, assert_labelled, run, run_text
from tests.support import water
from tests.workloads import perovskite

__all__ = ["run", "run_text"]
pytestmark = pytest.mark.slow  # each test needs a compiled package

FORMS = {
    "Windows line ends": lambda text: text.replace("\n", "\r\n").encode(),
    "old Mac line ends": lambda text: text.replace("\n", "\r").encode(),
    "byte-order mark": lambda text: text.encode("utf-8-sig"),
    "UTF-16": lambda text: text.encode("utf-16"),
    "big-endian UTF-16": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "no-break spaces": lambda text: text.replace("  ", " \xa0").encode(),
    "blank lines at the end": lambda text: (text + "\n  \n\n").encode(),
    "spaces at line ends": lambda text: text.replace("\n", "  \n").encode(),
    "no last line end": lambda text: text.rstrip().encode(),
}
MASSES = {38: 87.62, 22: 47.88, 8: 16.0}


def dump(columns="id type x y z", masses=MASSES, symbols=None):
    """`perovskite(1)` as LAMMPS dumps it, with its atoms out of order."""
    atoms = perovskite(1)
    lines = ["ITEM: TIMESTEP", "100", "ITEM: NUMBER OF ATOMS", "5", "ITEM: BOX BOUNDS pp pp pp", *["0 3.905"] * 3]
    lines.append(f"ITEM: ATOMS {columns}")
    for i in (3, 0, 4, 2, 1):
        values = {
            "id": 10 + i,
            "type": min(i, 2) + 1,
            "element": symbols or atoms.symbols[i],
            "fx": i,
            "fy": 0,
            "fz": 0,
        }
        values.update(zip("xyz", atoms.positions[i]), mass=masses[atoms.numbers[i]])
        lines.append(" ".join(str(values[column]) for column in columns.split()))
    return "\n".join([*lines, ""])


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "name", ["in.xyz", "POSCAR", "in.cif", "in.pdb", "in.gro", "in.sdf", "in.lammpstrj", "in.data"]
)
def test_files_as_people_save_them(form, name, run_text, package, tmp_path):
    path, clean = tmp_path / name, perovskite(1)
    if name == "in.lammpstrj":
        path.write_text(dump("id element x y z"))
    elif name == "in.data":
        clean.write(path, format="lammps-data", masses=True)
    else:
        clean.write(path)
        clean = ase.io.read(path)
    assert_labelled(run_text(name, FORMS[form](path.read_text())), [clean], package)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (dump(), ["--types", "Sr,Ti,O"]),
        (dump(), ["--types", "sr TI 8 H"]),
        (dump("id type element x y z"), []),
        (dump("id type element x y z"), ["--types", "Sr,Ti,O"]),
        (dump("id type element x y z", symbols="C"), ["--types", "Sr,Ti,O"]),
        (dump("id type mass x y z"), []),
        ("ITEM: UNITS\nmetal\nITEM: TIME\n0.1\n" + dump("id mass x y z"), []),
    ],
)
def test_a_dumps_elements_come_from_its_columns_or_from_types(text, options, run_text, package):
    frames = run_text("md.dump", text * 2, *options)
    assert_labelled(frames, [perovskite(1)] * 2, package)
    assert (frames[1].arrays["id"].tolist(), frames[1].info["timestep"]) == ([10, 11, 12, 13, 14], 100)


@pytest.mark.parametrize(
    ("text", "options", "cause"),
    [
        (dump(), [], "--types Sr,Ti,O"),
        (dump("id type element x y z", symbols="C"), [], "--types Sr,Ti,O"),
        (dump("id type mass x y z", {38: 1, 22: 1, 8: 1}), [], "--types Sr,Ti,O"),
        (dump("id type mass x y z", {**MASSES, 8: 14.027}), [], "--types Sr,Ti,O"),
        (dump(), ["--types", "Sr,Ti"], "type 3, and --types names only 2"),
        (dump("id type mass x y z"), ["--types", "Ti,Sr,O"], "type 1 Ti, but .* Sr"),
        (dump("id element x y z").rsplit("\n", 2)[0], [], "4 of 5 atoms"),
        (dump("id element x y z").replace("pp pp pp", ""), [], "periodic"),
        ("ITEM: UNITS\nlj\n" + dump("id element x y z"), [], "units are lj"),
    ],
)
def test_a_dump_is_not_guessed_at(text, options, cause, run_text):
    assert re.search(f"frame 1: .*{cause}", run_text("md.dump", text, *options))


def test_a_data_file_that_states_other_units_is_refused(run_text, tmp_path):
    perovskite(1).write(tmp_path / "in.data", format="lammps-data", masses=True)
    body = (tmp_path / "in.data").read_text().partition("\n")[2]
    title = "LAMMPS data file via write_data, version 22 Jul 2025, timestep = 0, units = "
    assert "units are nano" in run_text("in.data", f"{title}nano\n{body}")
    assert len(run_text("in.data", f"{title}real\n{body}")) == 1


def test_a_dumps_forces_are_kept_and_no_energy_is_made_up(run_text):
    [frame] = run_text("md.dump", dump("id element x y z fx fy fz"))
    assert frame.arrays["input_forces"][:, 0] == pytest.approx(range(5))
    assert "input_energy" not in frame.info


def test_data_files_and_binary_dumps(run, package, tmp_path):
    atoms = perovskite(1)
    atoms.write(tmp_path / "in.lmp", format="lammps-data", specorder=["Ti", "O", "Sr"])
    rows = np.column_stack([range(1, 6), [3, 1, 2, 2, 2], atoms.positions, np.zeros((5, 6))])
    header = struct.pack("=qqi6i6diii", 0, 5, 0, *[0] * 6, *[0, 3.905] * 3, 11, 1, rows.size)
    (tmp_path / "in.bin").write_bytes(header + rows.tobytes())
    for arguments in ([tmp_path / "in.lmp"], [tmp_path / "in.bin", "--format", "lammps-dump-binary"]):
        assert "--types" in run(*arguments)
        assert_labelled(run(*arguments, "--types", "Ti,O,Sr"), [atoms], package)


def test_a_binary_dump_that_has_other_columns_or_is_cut_off_is_refused(run_text, package):
    def binary(columns):
        """In the form that LAMMPS has written since 2020."""
        rows = np.column_stack([range(1, 6), [1, 2, 3, 3, 3], perovskite(1).positions, np.zeros((5, 6))])
        header = struct.pack("=q10siiqqi6i6di", -10, b"DUMPCUSTOM", 1, 2, 0, 5, 0, *[0] * 6, *[0, 3.905] * 3, 11)
        names = struct.pack("=ibi", 0, 0, len(columns)) + columns
        return header + names + struct.pack("=ii", 1, rows.size) + rows.tobytes()

    options = ["--format", "lammps-dump-binary", "--types", "Sr,Ti,O"]
    assert_labelled(run_text("in.bin", binary(b"id type x y z vx vy vz fx fy fz"), *options), [perovskite(1)], package)
    assert "must have the columns" in run_text("in.bin", binary(b"id type xs ys zs vx vy vz fx fy fz"), *options)
    assert "cut off" in run_text("in.bin", (2 * binary(b"id type x y z vx vy vz fx fy fz"))[:-88], *options)


def cif(sites, columns="label type_symbol fract_x fract_y fract_z occupancy"):
    cell = [f"_cell_length_{x} 3.905" for x in "abc"] + [f"_cell_angle_{x} 90" for x in ("alpha", "beta", "gamma")]
    head = ["data_sto", "_cod_database_code 9006864", "_symmetry_space_group_name_H-M 'P m -3 m'", *cell, "loop_"]
    return "\n".join([*head, *(f"_atom_site_{column}" for column in columns.split()), *sites, ""])


SITES = ["Sr1 Sr 0 0 0 1", "Ti1 Ti .5 .5 .5 1.0(0)", "O1 O .5 .5 0 ."]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (cif(["Sr1 Sr 0 0 0 0.6", "Ba1 Ba 0 0 0 0.4", *SITES[1:]]), "occupancy Sr 0.6 and Ba 0.4"),
        (cif([*SITES[:2], "O1 O .5 .5 0 0.9"]), "occupancy O 0.9"),
        (cif(["Sr 0 0 0", "Ti 0 0 0"], "label fract_x fract_y fract_z"), "occupancy Sr 1 and Ti 1"),
        (cif([*SITES, "C1 C 0 .5 .5 1"]), "O and C share a site"),
        (cif(["SR1 0 0 0"], "label fract_x fract_y fract_z"), "SR1 may be S or Sr"),
        (cif(SITES).replace("_cell_angle_beta 90", ""), "lacks _cell_angle_beta"),
    ],
)
def test_a_cif_that_is_not_one_structure_is_refused(text, cause, run_text):
    assert cause in run_text("in.cif", text)


def test_partial_occupancy_is_refused_in_other_formats_too(run, run_text, tmp_path):
    (tmp_path / "in.cif").write_text(cif(["Sr1 Sr 0 0 0 0.6", "Ba1 Ba 0 0 0 0.4"]))
    ase.io.read(tmp_path / "in.cif").write(tmp_path / "converted.extxyz")
    assert "Sr 0.6 and Ba 0.4" in run(tmp_path / "converted.extxyz")
    water().write(tmp_path / "in.pdb")
    half = (tmp_path / "in.pdb").read_text().replace("  1.00  0", "  0.50  0")
    assert "atom 1 has the occupancy 0.5" in run_text("in.pdb", half)


@pytest.mark.parametrize("sites", [SITES, [site.upper() for site in SITES], [*SITES, "O2 O2- 0 .5 .5 1"]])
def test_an_ordered_cif_is_read_with_its_identifiers(sites, run_text):
    [frame] = run_text("in.cif", "data_global\n_journal_year 1973\n" + cif(sites))
    assert (str(frame.symbols), frame.info["cif_block"], frame.info["cod_database_code"]) == ("SrTiO3", "sto", 9006864)


SLAB = Atoms("TiO", [(0, 0, 0), (1.7, 0.3, 0.5)], cell=[(4, 0, 0), (1, 3.5, 0), (0, 0.5, 3)], pbc=[True, True, False])
LATTICE, COLUMNS = '"4 0 0 1 3.5 0 0 0.5 3"', "species:S:1:pos:R:3:weight:R:1"
ROWS = "\nTi 0 0 0 0.25\nO 1.7 0.3 0.5 0.75\n"


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.data())
def test_keys_in_any_case_and_order(run_text, package, data):
    def cased(word):
        return data.draw(st.sampled_from([word, word.lower(), word.upper(), word.title()]))

    pbc = data.draw(
        st.sampled_from(['"T T F"', '"t t f"', '"1 1 0"', "[True, True, False]", '".true. .true. .false."'])
    )
    equals = data.draw(st.sampled_from(["=", " = "]))
    columns = f"{cased('species')}:S:1:{cased('pos')}:R:3:weight:R:1"
    pairs = [
        cased(key) + equals + value for key, value in [("Lattice", LATTICE), ("pbc", pbc), ("Properties", columns)]
    ]
    comment = " ".join(data.draw(st.permutations([*pairs, 'name=""', "id=0012", "energy=-1.5"])))
    frames = run_text("in.xyz", f"2\n{comment}{ROWS}")
    assert_labelled(frames, [SLAB], package)
    assert frames[0].arrays["weight"].tolist() == [0.25, 0.75]
    assert [frames[0].info[key] for key in ("name", "id", "input_energy")] == ["", "0012", -1.5]


@pytest.mark.parametrize(
    ("comment", "cause"),
    [
        (f'Lattice={LATTICE} pbc="T T no"', "pbc is 'T T no'"),
        (f'Lattice={LATTICE} pbc="T T T" PBC="T T F"', "pbc twice"),
        (f'Lattice={LATTICE} by="me, pbc=F"', "its pbc cannot be read"),
        (f'Lattice={LATTICE[:-1]} pbc="T T F"', "its Lattice must be nine numbers"),
        ("charge=1 charge=0", "charge twice"),
        ("lattice=fcc", "its Lattice cannot be read"),
        (f"cell={LATTICE}", "its cell must be written as Lattice="),
        ("# CELL(abcABC): 4.0 4.0 4.0 90 90 90", "its CELL must be written as Lattice="),
        ("Properties=element:S:1:pos:R:3", "lacks species or pos"),
        (f"Properties={COLUMNS}:forces:R:3", "expected 8 columns"),
    ],
)
def test_a_key_that_cannot_be_read_is_named(comment, cause, run_text):
    assert cause in run_text("in.xyz", f"2\n{comment}{ROWS}")


def test_a_plain_comment_unnamed_columns_and_a_cell_after_the_atoms_are_kept(run_text):
    vectors = "VEC1 4 0 0\nVEC2 1 3.5 0\n"
    frames = run_text("in.xyz", f"2\nMüller's energy -76.4{ROWS}2\n{ROWS}2\nslab{ROWS}{vectors}")
    assert [frame.info.get("comment") for frame in frames] == ["Müller's energy -76.4", None, "slab"]
    assert [frame.arrays["unnamed_columns"].tolist() for frame in frames[:2]] == [[0.25, 0.75]] * 2
    assert frames[2].pbc.tolist() == [True, True, False]
    assert "atomic numbers" in run_text("in.xyz", "2\n\nO 8.0 0 0 0\nH 1.0 0 0 1\n")


def test_a_cut_off_archive_gives_its_whole_frames_and_the_cause(run_text, tmp_path):
    text = "".join(WATER.replace("0.8", f"0.8{n * 7919 % 10007}") for n in range(100))
    packed = gzip.compress(text.encode())
    messages = run_text("in.xyz.gz", packed[: len(packed) // 2], "--keep-going")
    frames = ase.io.read(tmp_path / "out.extxyz", ":")
    assert 20 < len(frames) < 60
    assert f"past frame {len(frames)}: the file is cut off" in messages
    assert [frame.positions[1, 1] for frame in frames] == list(map(float, re.findall(r"0\.8\d+", text)[: len(frames)]))
    assert "cut off" in run_text("in.cif.gz", gzip.compress(cif(SITES).encode())[:-30])
    assert "Not a gzipped file" in run_text("in.xyz.gz", CRYSTAL)


def test_a_vasp_4_poscar_takes_its_elements_from_the_potcar(run_text, package, tmp_path):
    perovskite(1).write(tmp_path / "POSCAR")
    _, *lines = (tmp_path / "POSCAR").read_text().splitlines(keepends=True)
    body = "".join(lines[:4] + lines[5:])
    assert "no POTCAR" in run_text("POSCAR", "relaxed\n" + body)
    assert_labelled(run_text("POSCAR", "Sr Ti O\n" + body), [perovskite(1)], package)
    (tmp_path / "POTCAR").write_text("".join(f" TITEL  = PAW_PBE {name} 07Sep2000\n" for name in ("Sr_sv", "Ti", "O")))
    assert_labelled(run_text("POSCAR", f"relaxed\n{body}".encode("utf-16")), [perovskite(1)], package)
    assert re.search("title makes it OTiSr3, .* SrTiO3", run_text("POSCAR", "O Ti Sr\n" + body))


def test_latin_1_is_refused_only_where_a_label_would_be_garbled(run_text, package, tmp_path):
    text = WATER.replace("water", "author=Müller")
    assert run_text("in.xyz", text)[0].info["author"] == "Müller"
    assert re.search(r"author=M\\xfcller.*not UTF-8", run_text("in.xyz", text.encode("latin-1")), re.DOTALL)
    assert len(run_text("in.cif", f"# Müller\n{cif(SITES)}".encode("latin-1"))[0]) == 5
    perovskite(1).write(tmp_path / "POSCAR")
    frames = run_text("POSCAR", "Müller ".encode("latin-1") + (tmp_path / "POSCAR").read_bytes())
    assert_labelled(frames, [perovskite(1)], package)
    assert frames[0].info["comment"].startswith("M\\xfcller")
