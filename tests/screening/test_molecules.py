"""`equi-export run` on PDB, mmCIF, GROMACS and SDF files, and on XYZ files with names for symbols."""

import io
import re

import ase.io
import numpy as np
import pytest
from ase import Atoms
from ase.build import molecule
from ase.spacegroup import crystal

from equi_export.screening.readers.formats import format_of, read_frames
from tests.screening.running import WATER, assert_labelled, charge_and_spin, run, run_text
from tests.support import run_python
from tests.workloads import perovskite

__all__ = ["run", "run_text"]

H2O = ase.io.read(io.StringIO(WATER), format="xyz")


@pytest.fixture
def read(tmp_path):
    """The frames as `run` reads them, for elements that the tests' model lacks."""

    def read(name, text):
        (tmp_path / name).write_text(text)
        return [frame.parse() for frame in read_frames(tmp_path / name, format_of(tmp_path / name), [])]

    return read


def waters(*sides):
    frames = [Atoms(H2O, cell=[side] * 3, pbc=side > 0) for side in sides]
    for n, atoms in enumerate(frames):
        atoms.positions[1, 0] = n / 10
    return frames


def cryst1(a, b=None, c=None, beta=90, group="P 1"):
    return f"CRYST1{a:9.3f}{b or a:9.3f}{c or a:9.3f}  90.00{beta:7.2f}  90.00 {group:<11}   1\n"


def scale(matrix):
    return "".join(f"SCALE{n}    {x:10.6f}{y:10.6f}{z:10.6f}{0:15.5f}\n" for n, (x, y, z) in enumerate(matrix, 1))


def site(name, position, element="", residue="MOL", number=1, charge="", occupancy=1.0, altloc=""):
    xyz = "".join(f"{x:8.3f}" for x in position)
    address = f"{name:<4}{altloc:1}{residue:<4}A{number:4}"
    return f"HETATM    1 {address}    {xyz}{occupancy:6.2f}  0.00{element:>12}{charge}\n"


def sites(atoms):
    return "".join(site(f" {atom.symbol}{atom.index}", atom.position, atom.symbol.upper()) for atom in atoms)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start", "each", "end"),
    [
        (cryst1(4), "MODEL {n:8}\n{atoms}TER\nENDMDL\n", "CONECT    1    2\nEND\n"),
        (cryst1(4), "MODEL        1\n{atoms}", ""),
        (cryst1(4), "{atoms}END\n", ""),
        ("", "REMARK step {n}\n{cell}{atoms}END\n", ""),
        ("", "TITLE     t= {n}\n{cell}MODEL {n:8}\n{atoms}ENDMDL\n", ""),
        ("", "MODEL {n:8}\n{cell}{atoms}ENDMDL\n", "END\n"),
        ("", "{cell}{atoms}", ""),
    ],
)
def test_each_model_of_a_pdb_is_a_frame_with_its_cell(start, each, end, run_text, package):
    expected = waters(4, 4, 4) if start else waters(4, 4.2, 4.4)
    models = [each.format(n=n, cell=cryst1(x.cell[0, 0]), atoms=sites(x)) for n, x in enumerate(expected, 1)]
    assert_labelled(run_text("md.pdb", start + "".join(models) + end), expected, package)


@pytest.mark.slow
@pytest.mark.parametrize("header", [cryst1(1), cryst1(0), "EXPDTA    SOLUTION NMR\n" + cryst1(3), ""])
def test_a_pdb_whose_cell_is_a_placeholder_is_a_molecule(header, run_text, package):
    benzene = molecule("C6H6")
    benzene.positions = benzene.positions.round(3)
    text = "".join(f"{header}{sites(atoms)}END\n" for atoms in (H2O, benzene))
    assert_labelled(run_text("in.pdb", text), [H2O, benzene], package)


def test_a_molecule_that_was_joined_to_a_crystals_pdb_gets_no_cell(read):
    frames = read("in.ent", f"{cryst1(4)}{sites(H2O)}END\n{sites(H2O[:2])}END\n")
    assert [frame.pbc.all() for frame in frames] == [True, False]


@pytest.mark.slow
def test_a_pdbs_space_group_fills_its_cell(run_text, package):
    listed = Atoms("TiO", [(0, 0, 0), (1.2, 1.0, 0.9)], cell=[5, 6, 7, 90, 100, 90], pbc=True)
    text = site("TI", (0, 0, 0), "TI", occupancy=0.5) + site(" O", listed.positions[1], "O")
    [found] = run_text("in.pdb", cryst1(5, 6, 7, 100, "P 1 21/c 1") + text)
    expected = crystal(listed, spacegroup=14)
    assert found.get_chemical_formula() == expected.get_chemical_formula() == "O4Ti2"
    assert_labelled([found], [found], package)
    distances = [np.sort(atoms.get_all_distances(mic=True), None) for atoms in (found, expected)]
    assert distances[0] == pytest.approx(distances[1], abs=1e-6)


def test_a_pdbs_scale_records_turn_its_cell(read):
    vectors = np.array([(0, 4, 0), (0, 0, 5), (8, 0, 0)])
    [atoms] = read("in.pdb", cryst1(4, 5, 8) + scale(np.linalg.inv(vectors).T) + sites(H2O))
    assert atoms.cell.array == pytest.approx(vectors)


@pytest.mark.slow
def test_a_pdb_keeps_its_order_its_names_and_its_charge(run_text):
    rows = [
        site(" OH2", (0, 0, 0), "O", "TIP3", 1, "1-"),
        site(" O", (3, 0, 0), "O", "TIP3", 2, "2-"),
        site(" H1", (0, 1, 0), "H", "TIP3", 1),
        site("TI", (0, 0, 3), "TI", "TI", 3, "4+"),
    ]
    header = f"{'HEADER    OXIDE':<62}1E10\nTITLE     Three ions\nREMARK   2 RESOLUTION\nREMARK in water\n"
    [frame] = run_text("in.pdb", header + "".join(rows))
    assert (str(frame.symbols), charge_and_spin(frame)) == ("O2HTi", (1, 1))
    assert frame.arrays["residuenames"].tolist() == ["TIP3", "TIP3", "TIP3", "TI"]
    assert (frame.info["pdb_id"], frame.info["comment"]) == ("1E10", "Three ions in water")


@pytest.mark.parametrize("shift", [-1, 0, 1])
def test_a_pdbs_element_may_be_a_column_off(shift, read):
    row = site(" X", (0, 0, 0)).rstrip().ljust(76 + shift)
    assert str(read("in.pdb", f"{row}TI\n{row} O\n{row}CL\n")[0].symbols) == "TiOCl"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (sites(H2O).replace("0.800", "0,800"), "number in columns 39 to 46"),
        (sites(H2O)[:-28], "number in columns 47 to 54"),
        (f"{sites(H2O)}ENDMDL\n{sites(H2O[:2])}", "frame 2: it ends after 2 of 3 atoms"),
        (f"{cryst1(4)}{sites(H2O)}ENDMDL\n{sites(H2O[:2])}ENDMDL\n", "frame 2: it has other atoms"),
        (cryst1(4, group="Q 7") + sites(H2O), "space group 'Q 7' is not known"),
        (cryst1(4, group="P -1") + sites(H2O), "copy of atom . at 0... Å"),
        (cryst1(4) + scale(np.eye(3) / 5) + sites(H2O), "SCALE"),
        ("".join(site(" O", (x, 0, 0), "O", altloc=a) for x, a in enumerate("AB")), "alternative locations"),
        (sites(H2O) + site(" MW", (0, 0, 0), "EP"), r"'Ep' is not an element \(atom 4"),
        (site(" NA", (0, 0, 0)) + site(" O", (2.3, 0, 0)), r"'NA' \(atom 1 in the residue MOL\) may be N or Na"),
    ],
)
def test_a_pdb_that_is_not_one_structure_is_refused(text, cause, run_text):
    assert re.search(cause, run_text("in.pdb", text))


def gro(rows, box="0.4 0.4 0.4", title="t= 0", form="{:8.3f}"):
    """`rows` has each atom's residue number, residue, name, and position in Å."""
    lines = [f"{n:5}{residue:<5}{name:>5}{1:5}" + (form * 3).format(*np.divide(x, 10)) for n, residue, name, x in rows]
    return "\n".join([title, f"{len(rows):5}", *lines, box, ""])


def g96(rows):
    lines = [f"{n:5} {residue:<5} {name:<5} 1 {x / 10} {y / 10} {z / 10}" for n, residue, name, (x, y, z) in rows]
    return "\n".join(["TITLE", "water", "END", "POSITION", *lines, "END", "BOX", "0.4 0.4 0.4", "END", ""])


def solvent(atoms):
    return [(1, "SOL", name, x) for name, x in zip(["OW", "HW1", "HW2"], atoms.positions)]


NAMED = [
    *[(1, "SER", "N", "N"), (1, "SER", "CA", "C"), (1, "SER", "HG", "H"), (2, "GLY", "CA", "C")],
    *[(3, "CA", "CA", "Ca"), (4, "MN", "MN", "Mn"), (5, "NA+", "NA", "Na"), (6, "CL", "CL", "Cl")],
    *[(7, "SOD", "SOD", "Na"), (8, "CLA", "CLA", "Cl"), (9, "ZN2", "ZN", "Zn"), (10, "ION", "CS", "Cs")],
    *[(11, "HEM", "FE", "Fe"), (11, "HEM", "C1A", "C"), (12, "LIG", "BR1", "Br"), (12, "LIG", "1HB", "H")],
    *[(13, "SOL", "CL", "Cl"), (14, "MET", "SE", "Se"), (15, "SOL", "HO1", "H")],
]


@pytest.mark.parametrize("suffix", ["gro", "g96", "pdb"])
def test_an_ion_is_told_from_an_atom_of_the_same_name_in_a_protein(suffix, read):
    rows = [(*row[:3], (3 * i, 0, 0)) for i, row in enumerate(NAMED)]
    pdb = "".join(site(f" {name}", x, "", residue, n) for n, residue, name, x in rows)
    [atoms] = read(f"in.{suffix}", {"gro": gro(rows, "9 9 9"), "g96": g96(rows), "pdb": pdb}[suffix])
    assert list(atoms.symbols) == [row[3] for row in NAMED]


def test_a_name_of_two_meanings_is_settled_by_a_short_bond_or_refused(read):
    bonded = gro([(1, "LIG", "OS", (0.1, 0, 0)), (1, "LIG", "HO", (19.1, 0, 0))], "2 2 2")
    assert str(read("in.gro", bonded)[0].symbols) == "OH"
    with pytest.raises(ValueError, match=r"'CO' \(atom 2 in the residue B12\) may be C or Co"):
        read("in.gro", gro([(1, "B12", "N1", (0, 0, 0)), (1, "B12", "CO", (1.9, 0, 0))]))
    with pytest.raises(ValueError, match=r"'MW' is not an element \(atom 4"):
        read("in.gro", gro([*solvent(H2O), (1, "SOL", "MW", (0, 0, 0))]))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["{:8.3f}", "{:14.9f}"])
def test_each_frame_of_a_gro_is_read_with_its_box(form, run_text, package):
    expected, titles = waters(4, 4.5, 0), ["t= 0", "", "7"]
    texts = [gro(solvent(x), f"{x.cell[0, 0] / 10} " * 3, title, form) for x, title in zip(expected, titles)]
    frames = run_text("md.gro", "".join(texts))
    assert_labelled(frames, expected, package)
    assert [frame.info.get("comment") for frame in frames] == ["t= 0", None, "7"]
    assert "frame 2: it ends after 2 of 3 atoms" in run_text("md.gro", texts[0] + texts[0].rsplit("\n", 3)[0])


@pytest.mark.slow
def test_each_frame_of_a_g96_is_read(run_text, package):
    assert_labelled(run_text("md.g96", "".join(g96(solvent(x)) for x in waters(4, 4))), waters(4, 4), package)


def test_a_g96_that_is_cut_off_in_its_box_is_not_taken_for_a_molecule(read):
    with pytest.raises(ValueError, match="cut off"):
        read("in.g96", g96(solvent(H2O)).partition("0.4 0.4 0.4")[0])


def test_a_gros_slanted_box_and_wide_velocities_are_read_whole(read):
    text = gro([(1, "CA", "CA", (0, 0, 0))], "1 2 3 0 0 0.1 0 0.2 0.3", form="{:14.9f}")
    [atoms] = read("in.gro", text.replace("000\n", f"000{-0.123456789:14.9f}{0:14.9f}{0:14.9f}\n"))
    assert atoms.cell.array == pytest.approx(np.array([(10, 0, 0), (1, 20, 0), (2, 3, 30)]))
    assert atoms.get_velocities()[0, 0] * 100 * ase.units.fs == pytest.approx(-0.123456789, abs=1e-12)


def test_an_ions_velocity_is_kept(read):
    text = gro([(1, "CA", "CA", (0, 0, 0))]).replace("0.000\n", "0.000  0.5000  0.0000  0.0000\n")
    assert read("in.gro", text)[0].get_velocities()[0, 0] * 100 * ase.units.fs == pytest.approx(0.5)


def sdf(atoms, bonds=((1, 2), (1, 3)), name="water", properties="", kind="3D", **data):
    lines = [name, f"{'  test':<20}{kind}", "", f"{len(atoms):3}{len(bonds):3}{'  0' * 8}999 V2000"]
    lines += [("{:10.4f}" * 3).format(*atom.position) + f" {atom.symbol:<3} 0" + "  0" * 11 for atom in atoms]
    lines += [f"{i:3}{j:3}  1  0" for i, j in bonds]
    fields = "".join(f">  <{key}>  (1)\n{value}\n\n" for key, value in data.items())
    return "\n".join([*lines, f"{properties}M  END", f"{fields}$$$$\n"])


@pytest.mark.slow
@pytest.mark.parametrize("between", ["", "\n"])
def test_each_molecule_of_an_sdf_is_a_frame_with_its_name_and_data(between, run_text, package):
    expected, names = waters(*[0] * 5), ["water", "", "2,2'-x", "007", "last one"]
    data = {"ID": "0012", "logP": -1.38, "energy": -76.4, "SMILES": "[2H]O\\C", "NOTE": "two\nlines", "_lot": 7}
    text = between.join(sdf(x, name=name, **data) for x, name in zip(expected, names))
    frames = run_text("in.sdf", text)
    assert_labelled(frames, expected, package)
    assert [frame.info.get("name", "") for frame in frames] == names
    assert [frames[4].info[key.replace("energy", "input_energy")] for key in data] == list(data.values())


V3000 = """hydroxide\n\n\n  0  0  0  0  0  0  0  0  0  0999 V3000
M  V30 BEGIN CTAB\nM  V30 COUNTS 2 1 0 0 0\nM  V30 BEGIN ATOM\nM  V30 1 O 0 0 0.1 0 CHG=-1\nM  V30 2 H 0 0.8 -0.5 0
M  V30 END ATOM\nM  V30 BEGIN BOND\nM  V30 1 1 1 2\nM  V30 END BOND\nM  V30 END CTAB\nM  END\n"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (sdf(H2O[:2], [(1, 2)], properties="M  CHG  1   1  -1\n"), (-1, 1)),
        (sdf(H2O[:2], [(1, 2)]).replace("O   0  0", "O   0  5"), (-1, 1)),
        (sdf(H2O[:2], [(1, 2)], Charge=-1), (-1, 1)),
        (V3000, (-1, 1)),
        (sdf(H2O[:2], [(1, 2)], properties="M  RAD  1   1   2\n"), (0, 2)),
    ],
)
def test_an_sdfs_charge_and_radical_reach_the_model(text, expected, run_text, package):
    frames = run_text("in.sdf", text)
    assert_labelled(frames, [H2O[:2]], package)
    assert charge_and_spin(frames[0]) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (sdf(Atoms("CO", [(0, 0, 0), (1.4, 0, 0)]), [(1, 2)]), r"atom 1 \(C\) has hydrogens that are not listed"),
        (sdf(Atoms(H2O, positions=H2O.positions[:, ::-1]), kind="2D"), "drawing"),
        (sdf(H2O).replace("$$$$\n", "") + sdf(H2O), r"no \$\$\$\$ between"),
        (sdf(H2O).replace(" O  ", " R# "), "is not an element"),
        (sdf(H2O)[:200] + "\n$$$$\n", "RDKit cannot read it"),
    ],
)
def test_a_bad_record_of_an_sdf_is_named_and_spoils_no_other(text, cause, run_text, tmp_path):
    assert re.search(f"frame 2: .*{cause}", run_text("in.sdf", sdf(H2O) + text + sdf(H2O), "--keep-going"))
    assert [frame.info["source_index"] for frame in ase.io.read(tmp_path / "out.extxyz", ":")] == [0, 2]


def mmcif(frames, side):
    tags = "group_PDB id type_symbol label_atom_id label_alt_id label_comp_id label_asym_id label_seq_id Cartn_x"
    tags += " Cartn_y Cartn_z occupancy B_iso_or_equiv pdbx_formal_charge auth_seq_id pdbx_PDB_model_num"
    lines = ["data_1E10", "_entry.id 1E10", *(f"_cell.length_{x} {side}" for x in "abc")]
    lines += [*(f"_cell.angle_{x} 90" for x in ("alpha", "beta", "gamma")), "_symmetry.space_group_name_H-M 'P 1'"]
    lines += ["loop_", *(f"_atom_site.{tag}" for tag in tags.split())]
    for model, atoms in enumerate(frames, 1):
        for i, atom in enumerate(atoms):
            xyz, charge = " ".join(map(str, atom.position)), "?" if i else 1
            lines.append(f'HETATM {3 * model + i} {atom.symbol} "X{i}\'" . HOH A . {xyz} 1.0 20 {charge} 1 {model}')
    return "\n".join([*lines, ""])


@pytest.mark.slow
@pytest.mark.parametrize(("name", "side"), [("in.cif", 4), ("in.mmcif", 1)])
def test_each_model_of_an_mmcif_is_a_frame(name, side, run_text, package):
    expected = waters(*[side * (side > 1)] * 2)
    frames = run_text(name, mmcif(expected, side))
    assert_labelled(frames, expected, package)
    assert (frames[1].info["pdb_id"], charge_and_spin(frames[1])) == ("1E10", (1, 1))


@pytest.mark.slow
@pytest.mark.parametrize(
    "names", ["8 1 1", "O1 H1 H2", "OW HW1 HW2", "o_1 h_1 h_2", "O2- H+ H+", "Oxygen Hydrogen H", "O D D"]
)
def test_an_xyz_may_have_atomic_numbers_or_labels_for_symbols(names, run_text, package):
    text = "3\n\n" + "".join(f"{name} {x} {y} {z}\n" for name, (x, y, z) in zip(names.split(), H2O.positions))
    frames = run_text("in.xyz", text)
    assert_labelled(frames, [H2O], package)
    assert names[0] == "8" or frames[0].arrays["atomtypes"].tolist() == names.split()


def with_column(column, *words):
    rows = "".join(f"O {3 * i} 0 0 {word}\n" for i, word in enumerate(words))
    return f"{len(words)}\nProperties=species:S:1:pos:R:3:{column}\n{rows}"


@pytest.mark.parametrize("words", [("T", "F"), ("true", "false"), ("TRUE", "FALSE"), ("1", "0")])
def test_a_logical_column_of_an_xyz_may_spell_its_values_in_any_way(words, read):
    [atoms] = read("in.xyz", with_column("move_mask:L:1", *words))
    assert atoms.constraints[0].index.tolist() == [1]
    with pytest.raises(ValueError, match="its column surface holds 'yes'"):
        read("in.xyz", with_column("surface:L:1", words[0], "yes"))


def test_an_xyzs_columns_keep_long_identifiers_and_state_the_spin(read):
    assert read("in.xyz", with_column("id:I:1", 2**40))[0].arrays["id"].tolist() == [2**40]
    assert charge_and_spin(read("in.xyz", with_column("magmom:R:1", 1, 1))[0]) == (0, 3)


def test_a_file_whose_label_names_a_program_is_not_taken_for_its_output(read, tmp_path):
    texts = {
        "xyz": WATER.replace("water", "GAMESS"),
        "sdf": sdf(H2O, name="GAMESS"),
        "pdb": f"REMARK GAMESS\n{sites(H2O)}",
    }
    for suffix, text in texts.items():
        [atoms] = read(f"in.{suffix}", text)
    atoms.write(tmp_path / "in.traj")
    assert (atoms.info["comment"], format_of(tmp_path / "in.traj")) == ("GAMESS", "traj")


@pytest.mark.slow
def test_atom_types_in_an_xyz_are_not_taken_for_atomic_numbers(run_text, package):
    rows = "".join(f"{kind} {x} {y} {z}\n" for kind, (x, y, z) in zip([2, 1, 1], H2O.positions))
    for text in (f"3\n\n{rows}", f"3\nAtoms. Timestep: 0\n6{rows[1:]}"):
        assert "--types" in run_text("in.xyz", text)
    assert_labelled(run_text("in.xyz", f"3\n\n{rows}", "--types", "H,O"), [H2O], package)
    assert "'SR1' (atom 1) may be S or Sr" in run_text("in.xyz", "2\n\nSR1 0 0 0\nO1 2.5 0 0\n")
    assert "'CA' (atom 1) may be C or Ca" in run_text("in.xyz", "2\n\nCA 0 0 0\nCB 1.53 0 0\n")


def test_extended_xyz_needs_neither_gemmi_nor_rdkit(tmp_path):
    perovskite(1).write(tmp_path / "in.xyz")
    code = """from equi_export.screening import labelling
[source] = labelling.source_frames(labelling.find_sources(sys.argv[1:], bool), None, [], print)
print(source.frame.parse().symbols)"""
    assert run_python(code, tmp_path / "in.xyz", blocked=["gemmi", "rdkit"]).stdout == "SrTiO3\n"
