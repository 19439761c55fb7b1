"""SDF and MDL molfiles, which RDKit parses."""

import itertools
import re
from collections.abc import Iterator
from typing import Any

from ase import Atoms
from rdkit import Chem, rdBase

from equi_export.screening.readers.frame import Frame, text_frame
from equi_export.screening.readers.text import check_decoded
from equi_export.screening.readers.values import add_label, keep_spelling, number_or_text
from equi_export.structures.charge_and_spin import CHARGE, SPIN

_COUNTS = re.compile(r"[ \d]{6}.*V[23]000")
# RDKit also gives hydrogens to a sodium that has no bond, which no file means.
_NON_METALS = {"B", "C", "N", "O", "F", "Si", "P", "S", "Cl", "Se", "Br", "I"}


def sdf_frames(lines: Iterator[str]) -> Iterator[Frame]:
    """Split here, so that a bad record spoils no other."""
    for is_end, record in itertools.groupby(map(str.rstrip, lines), lambda line: line == "$$$$"):
        if not is_end and any(rows := list(record)):
            yield text_frame(_parse, rows)


def _parse(rows: list[str]) -> Atoms:
    check_decoded("\n".join(rows))
    if rows.count("M  END") > 1:
        raise ValueError("it holds several molecules with no $$$$ between them")
    # Three lines come before the counts. They may be blank, so editors and joined files add or lose some.
    counts = next((i for i, row in enumerate(rows) if _COUNTS.match(row)), 3)
    rows = [""] * (3 - counts) + rows
    if any(rows[: max(counts - 3, 0)]):
        raise ValueError(f"it has {counts} lines before its counts, and not three")
    rows = rows[max(counts - 3, 0) :]
    supplier = Chem.SDMolSupplier()
    supplier.SetProcessPropertyLists(False)
    with rdBase.CaptureErrorLog() as log:
        supplier.SetData("\n".join([*rows, "", "$$$$", ""]), sanitize=False, removeHs=False)
        molecule = next(supplier, None)
    if molecule is None:
        causes = re.findall(r"ERROR: (?!moving)(.+)", log.messages) or ["is it cut off, or in another format?"]
        raise ValueError(f"RDKit cannot read it: {causes[0]}")
    sites = list(molecule.GetAtoms())
    atoms = Atoms([site.GetAtomicNum() for site in sites], molecule.GetConformer().GetPositions() if sites else None)
    if rows[1][20:22] == "2D" and len(atoms) > 1 and not atoms.positions[:, 2].any():
        raise ValueError("its header says 2D, so it is a drawing: give it 3D coordinates")
    _check_atoms(molecule)
    if any(site.GetIsotope() for site in sites):
        atoms.set_masses([site.GetMass() if site.GetIsotope() else None for site in sites])
    atoms.info = _labels(molecule, rows)
    _add_charge_and_spin(atoms, sites)
    return atoms


def _check_atoms(molecule: Any) -> None:
    molecule.UpdatePropertyCache(strict=False)
    for site in molecule.GetAtoms():
        name = f"atom {site.GetIdx() + 1}"
        if not site.GetAtomicNum():
            raise ValueError(f"{site.GetSymbol()!r} is not an element ({name})")
        # A file with no bonds, as ASE writes it, says nothing of valences. An atom that has some hydrogens listed
        # is taken to have them all.
        is_bare = all(neighbour.GetAtomicNum() != 1 for neighbour in site.GetNeighbors())
        if molecule.GetNumBonds() and site.GetSymbol() in _NON_METALS and site.GetTotalNumHs() and is_bare:
            raise ValueError(
                f"{name} ({site.GetSymbol()}) has hydrogens that are not listed: add them, or its charge or radical"
            )


def _labels(molecule: Any, rows: list[str]) -> dict[str, Any]:
    labels: dict[str, Any] = {}
    for key in molecule.GetPropNames(includePrivate=True):
        if key != "_Name" and not key.startswith("_MolFile"):
            text = molecule.GetProp(key)
            labels[key] = text if isinstance(value := number_or_text(key, text.strip()), str) else value
            keep_spelling(labels, key, text.strip())
    for key, text in (("name", rows[0]), ("comment", rows[2])):
        if text.strip():
            add_label(labels, key, text.strip(), "sdf_")
    return labels


def _add_charge_and_spin(atoms: Atoms, sites: list[Any]) -> None:
    """A file with no formal charge may still give the charge in a data field."""
    charge = sum(site.GetFormalCharge() for site in sites)
    if charge or next(CHARGE.statements(atoms), None) is None:
        atoms.info["formal_charge" if "charge" in atoms.info else "charge"] = charge
    # How two or more radical electrons couple is left open, so a model that takes the spin asks for it.
    if (radicals := sum(site.GetNumRadicalElectrons() for site in sites)) > 1:
        add_label(atoms.info, "radical_electrons", radicals, "sdf_")
    elif radicals and next(SPIN.under_certain_keys(atoms), None) is None:
        add_label(atoms.info, "spin", 2, "sdf_")
