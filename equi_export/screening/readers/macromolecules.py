"""PDB and mmCIF files, which gemmi parses."""

import itertools
import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import gemmi
import numpy as np
from ase import Atoms
from ase.geometry import cell_to_cellpar

from equi_export.screening.readers.atom_names import set_elements
from equi_export.screening.readers.frame import Frame, bad_frame
from equi_export.screening.readers.sites import filled_cell
from equi_export.screening.readers.text import show_bytes

_ATOM_RECORDS = ("ATOM", "HETATM")
# The element and the charge belong in columns 77 to 80. Some programs put them a column or two off.
_ELEMENT_AND_CHARGE = re.compile(
    r"(?:.{74,78}?(?<= )|.{76})([A-Za-z]{1,2})(?<=.{77}) ?(\d[-+]|[-+]\d?)?(?: ?0)?\s*$"
    r"|.{76} ?([A-Za-z]{1,2})|.{76}  (\d[-+])"
)


def pdb_frames(lines: Iterator[str]) -> Iterator[Frame]:
    """Split here, because gemmi keeps one cell for all models, and stops at the END that ends a frame of VMD's."""
    cell: list[str] = []
    names: list[str] = []
    for header, rows, is_new_file, is_closed in _pdb_models(lines):
        earlier_names, names = names, [row[12:16] for row in rows]
        own_cell = [line for line in header if line.startswith(("CRYST1", "SCALE", "MTRIX"))]
        has_cell = any(line.startswith("CRYST1") for line in own_cell)
        if has_cell or (is_new_file and names != earlier_names):
            cell = own_cell
        if not is_closed and len(names) < len(earlier_names):
            yield bad_frame(f"it ends after {len(names)} of {len(earlier_names)} atoms, with no ENDMDL")
        elif cell and not has_cell and earlier_names and names != earlier_names:
            names = earlier_names
            cause = "it has other atoms than the model before it, and no CRYST1: add one, of 1 Å for a molecule"
            yield bad_frame(cause)
        else:
            header = header if has_cell else [*header, *cell]
            yield Frame(partial(_parse_pdb, header, rows), "\n".join([*header, *rows]))


def _pdb_models(lines: Iterator[str]) -> Iterator[tuple[list[str], list[str], bool, bool]]:
    """Each model's other records and its atoms, whether it follows an END, and whether a record closes it."""
    header: list[str] = []
    rows: list[str] = []
    since_last_atom, is_new_file = 0, True
    for line in map(show_bytes, lines):
        record = line[:6].strip().upper()
        is_atom = record.startswith(_ATOM_RECORDS)
        after_cell = is_atom and any(other.startswith("CRYST1") for other in header[since_last_atom:])
        if rows and (record == "MODEL" or after_cell):  # what followed the last atom belongs to the next model
            yield header[:since_last_atom], rows, is_new_file, True
            header, rows, is_new_file = header[since_last_atom:], [], False
        if is_atom:
            rows.append(line)
            since_last_atom = len(header)
        elif record in ("END", "ENDMDL"):
            if rows:
                yield header, rows, is_new_file, True
            header, rows, is_new_file = [], [], record == "END"
        elif record in ("HEADER", "TITLE", "EXPDTA", "REMARK", "CRYST1") or record[:5] in ("SCALE", "MTRIX"):
            header.append(line)
    if rows:
        yield header, rows, is_new_file, False


def _parse_pdb(header: list[str], rows: list[str]) -> Atoms:
    for line in header:
        if line.startswith("CRYST1"):
            _check_numbers(line, (6, 15, 24, 33, 40, 47, 54))
    # Numbered remarks describe an experiment. The others are a program's or a person's comment.
    remarks = [line[6:].strip() for line in header if re.match(r"REMARK(?! [ \d]{2}\d( |$))", line)]
    records = [line.ljust(80) for line in header if not line.startswith("REMARK")]
    stated = []
    for index, row in enumerate(rows):
        _check_numbers(row, (30, 38, 46, 54))
        match = _ELEMENT_AND_CHARGE.match(row)
        stated.append(match[1] or match[3] or "" if match else "")
        charge = match[2] or match[4] or "" if match else ""
        charge = (charge.strip("+-") or "1") + charge.strip("0123456789") if charge else ""
        # gemmi gathers a residue's atoms wherever they stand, so they are numbered to find their order again.
        serial = str(index) if index < 100_000 else np.base_repr(index - 100_000 + 10 * 36**4, 36)
        records.append(f"ATOM  {serial:>5}{row[11:54]}{row[54:60].strip() or '1':>6}{row[60:66]:<18}{charge}")
    structure = gemmi.read_pdb_string("\n".join([*records, ""]))
    # A name that starts in column 13, and does not fill its field, has a symbol of two letters.
    likely = [row[12:14].capitalize() if row[15] == " " else "" for row in rows]
    # CHARMM's residue names, such as TIP3, have a fourth letter.
    atoms = _atoms_of(structure, structure[0], stated, likely, [row[17:21].strip() for row in rows])
    if comment := " ".join(filter(None, [atoms.info.pop("comment", ""), *remarks])):
        atoms.info["comment"] = comment
    return atoms


def _check_numbers(line: str, edges: Sequence[int]) -> None:
    """gemmi would read as much of each field as looks like a number, and 0 if nothing does."""
    for start, end in itertools.pairwise(edges):
        if not re.fullmatch(r" *[-+]?(\d+\.?\d*|\.\d+) *", line[start:end]) or len(line) < end:
            raise ValueError(f"expected a number in columns {start + 1} to {end} of {line.rstrip()!r}")


def mmcif_frames(text: str) -> Iterator[Frame]:
    for block in gemmi.cif.read_string(show_bytes(text)):
        if not block.find_values("_atom_site.Cartn_x"):
            continue
        structure = gemmi.make_structure_from_block(block)
        if not len(structure):
            yield bad_frame("its _atom_site lacks id, type_symbol, label_alt_id or label_asym_id")
        for model in structure:
            sites = [(site.atom.element.name, site.atom.pos.tolist()) for site in model.all()]
            yield Frame(partial(_parse_mmcif, structure, model), repr((block.name, structure.cell.parameters, sites)))


def _parse_mmcif(structure: Any, model: Any) -> Atoms:
    stated = [site.atom.element.name if site.atom.element.atomic_number else "" for site in _in_order(model)]
    atoms = _atoms_of(structure, model, stated)
    atoms.info["cif_block"] = structure.name
    return atoms


def _in_order(model: Any) -> list[Any]:
    return sorted(model.all(), key=lambda site: site.atom.serial)


def _atoms_of(
    structure: Any, model: Any, stated: Sequence[str], likely: Sequence[str] = (), residues: Sequence[str] = ()
) -> Atoms:
    sites = _in_order(model)
    cell = _cell_of(structure)
    atoms = Atoms(positions=[site.atom.pos.tolist() for site in sites], cell=cell, pbc=cell is not None)
    columns = {
        "occupancy": [round(site.atom.occ, 4) for site in sites],
        "bfactor": [round(site.atom.b_iso, 3) for site in sites],
        "residuenames": residues or [site.residue.name for site in sites],
        "atomtypes": [site.atom.name for site in sites],
        "residuenumbers": [1 if site.residue.seqid.num is None else site.residue.seqid.num for site in sites],
    }
    if all(chains := [site.chain.name for site in sites]):
        columns["chains"] = chains
    if any(charges := [site.atom.charge for site in sites]):
        columns["formal_charges"] = charges
    atoms.arrays.update({name: np.array(column) for name, column in columns.items()})
    alternatives = [site for site in sites if site.atom.has_altloc()]
    for first, second in itertools.pairwise(sorted(alternatives, key=_address)):
        if _address(first) == _address(second):
            raise ValueError(f"{first.atom.name} of {first.residue} has alternative locations: keep one, whole")
    set_elements(atoms, atoms.arrays["atomtypes"].tolist(), stated, likely, "give it an element, in a PDB's column 77")
    if cell is not None:
        atoms = filled_cell(atoms, _symmetry_of(structure), structure.spacegroup_hm)
    if any(charges):
        atoms.info["charge"] = int(atoms.arrays["formal_charges"].sum())
    labels = {"pdb_id": "_entry.id", "comment": "_struct.title"}
    atoms.info.update({key: structure.info[tag].strip() for key, tag in labels.items() if tag in structure.info})
    return atoms


def _address(site: Any) -> tuple[str, str, str]:
    return site.chain.name, str(site.residue.seqid), site.atom.name


def _cell_of(structure: Any) -> np.ndarray | None:
    """None for a molecule, whose cell has sides of 1 Å by the standard, and of 0 in some programs."""
    cell = structure.cell
    method = structure.info["_exptl.method"] if "_exptl.method" in structure.info else ""  # noqa: SIM401
    if set(cell.parameters[:3]) <= {0, 1} or re.search("NMR|MICROSCOPY", method):
        return None
    if not cell.volume > 0:
        raise ValueError(f"its cell {cell.parameters} has no volume")
    vectors = np.array(cell.orth.mat.tolist()).T
    if not np.allclose(cell_to_cellpar(vectors), cell.parameters, rtol=1e-3):
        raise ValueError("its SCALE records are not those of its cell: remove them if only CRYST1 was changed")
    return vectors


def _symmetry_of(structure: Any) -> list[np.ndarray]:
    """The Cartesian operation, as a 3 × 4 matrix, that makes each further copy of the atoms in the cell."""
    if structure.find_spacegroup() is None and not re.fullmatch(r"(P ?1[\s\d]*)?", structure.spacegroup_hm):
        raise ValueError(f"its space group {structure.spacegroup_hm!r} is not known: write P 1 if it lists every atom")
    structure.setup_cell_images()
    cell = structure.cell
    images = [cell.orth.combine(image.combine(cell.frac)) for image in cell.images]
    return [np.column_stack([image.mat.tolist(), image.vec.tolist()]) for image in images]
