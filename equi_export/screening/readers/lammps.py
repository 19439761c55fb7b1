"""LAMMPS's dumps and data files, whose atoms have types. Left to itself, ASE takes type 1 for hydrogen."""

import io
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, chemical_symbols
from ase.io.formats import open_with_compression
from ase.io.lammpsdata import read_lammps_data
from ase.io.lammpsrun import read_lammps_dump_binary, read_lammps_dump_text

from equi_export.screening.readers.atom_names import DEUTERIUM_MASS
from equi_export.screening.readers.frame import Frame, file_fingerprint, text_frame

# ASE needs an element for each type before the true ones are set.
_NO_ELEMENTS = ["X"] * 10_000
# ASE drops these columns of a dump, but keeps any whose name starts with i_ (integers) or d_ (reals).
_KEPT_AS = {"id": "i_id", "mol": "i_mol", "mass": "d_mass"}
_BINARY_COLUMNS = "id type x y z vx vy vz fx fy fz"
# Elements that have a standard atomic weight, and deuterium.
_WEIGHTS = [(z, float(atomic_masses[z])) for z in (*range(1, 84), *range(89, 95))] + [(1, DEUTERIUM_MASS)]


def dump_frames(lines: Iterator[str], types: Sequence[int]) -> Iterator[Frame]:
    """Split here, because ASE's reader holds all frames at once."""
    rows: list[str] = []
    units, has_atoms = "metal", False
    for line in map(str.strip, lines):
        if line.startswith("ITEM:"):
            if has_atoms:
                yield text_frame(_parse_dump, rows, units, types)
                rows = []
            has_atoms = line.startswith("ITEM: ATOMS")
        if line == "ITEM: UNITS":
            units = next(lines, "").strip()
        elif line:
            rows.append(line)
    if rows:
        yield text_frame(_parse_dump, rows, units, types)


def binary_dump_frames(path: Path, types: Sequence[int]) -> Iterator[Frame]:
    file: Any
    with open_with_compression(str(path), "rb") as file:
        # Since 2020 the header starts with DUMP and names the columns. ASE passes over the names, and assumes these.
        if (head := file.peek(1024))[8:12] == b"DUMP" and _BINARY_COLUMNS.encode() not in head:
            raise ValueError(f"a binary dump must have the columns {_BINARY_COLUMNS}: convert it with binary2txt")
        while file.peek(1):  # a frame at a time, because ASE would drop a last one that is not whole
            if not (found := read_lammps_dump_binary(file, slice(1), specorder=_NO_ELEMENTS)):
                raise EOFError("its last frame is not whole")
            yield Frame(partial(_finish_dump, found[0], types), file_fingerprint(path))


def _parse_dump(rows: list[str], units: str, types: Sequence[int]) -> Atoms:
    def item(name: str) -> int:
        if (found := next((i for i, row in enumerate(rows) if row.startswith(f"ITEM: {name}")), None)) is None:
            raise ValueError(f"it has no ITEM: {name}")
        return found

    _check_units(units)
    header, count = item("ATOMS"), int(rows[item("NUMBER OF ATOMS") + 1])
    if len(rows) - header - 1 != count:
        raise ValueError(f"it lists {len(rows) - header - 1} of {count} atoms")
    if not re.search(r"(\s+[pfsm]{2}){3}$", rows[item("BOX BOUNDS")]):
        raise ValueError("its BOX BOUNDS does not say which directions are periodic, as in pp pp ff")
    columns, table = [_KEPT_AS.get(column, column) for column in rows[header].split()], rows[header + 1 :]
    if "type" not in columns and "element" not in columns:  # ASE needs one of them, even where the masses tell
        columns, table = [*columns, "element"], [f"{row} X" for row in table]
    text = "\n".join([*rows[item("TIMESTEP") : header], " ".join(columns), *table, ""])
    atoms = read_lammps_dump_text(io.StringIO(text), 0, specorder=_NO_ELEMENTS, units=units)
    for name, kept_as in _KEPT_AS.items():
        if kept_as in atoms.arrays:
            atoms.arrays[name] = atoms.arrays.pop(kept_as)
    return _finish_dump(atoms, types)


def _check_units(units: str) -> None:
    if units not in ("metal", "real"):
        raise ValueError(f"its units are {units}, and only metal and real have lengths in Å")


def _finish_dump(atoms: Atoms, types: Sequence[int]) -> Atoms:
    if atoms.calc is not None:  # a dump has no energy, and ASE makes up 0
        atoms.arrays["forces"], atoms.calc = atoms.calc.results["forces"], None
    if "id" in atoms.arrays:
        atoms = atoms[np.argsort(atoms.arrays["id"])]
    stated = atoms.numbers.copy()
    # Unless dump_modify names the elements, LAMMPS writes C for every type.
    if (stated == 6).all() and len(np.unique(atoms.arrays.get("type", []))) > 1:
        stated[:] = 0
    if not stated.any() and "mass" in atoms.arrays:
        stated = _elements_of_masses(atoms.arrays["mass"])
    return with_elements(atoms, stated, types)


def parse_data(lines: list[str], types: Sequence[int]) -> Atoms:
    text = "\n".join(lines)
    units = match[1] if (match := re.match(r".*\bunits = (\w+)", text)) else "metal"  # as write_data gives them
    _check_units(units)
    atoms = read_lammps_data(io.StringIO(text), units=units)
    stated = np.zeros(len(atoms), int)
    if atoms.has("masses"):
        stated = _elements_of_masses(atoms.get_masses())
    elif "Atom Type Labels" in text and (atoms.numbers != atoms.arrays["type"]).any():
        stated = atoms.numbers.copy()
    return with_elements(atoms, stated, types)


def _elements_of_masses(masses: np.ndarray) -> np.ndarray:
    """Each atom's element, or 0 unless its mass is the weight of just one, perhaps rounded. 1 is a placeholder."""
    distinct, inverse = np.unique(masses.round(5), return_inverse=True)
    numbers = []
    for mass in distinct:
        fits = {z for z, w in _WEIGHTS if abs(mass - w) < 1e-3 * w or mass in (round(w), round(w, 1), round(w, 2))}
        numbers.append(fits.pop() if len(fits) == 1 and mass != 1 else 0)
    return np.array(numbers, int)[inverse]


def with_elements(atoms: Atoms, stated: np.ndarray, types: Sequence[int]) -> Atoms:
    """`stated` has each atom's element as far as the file tells it, and otherwise 0."""
    kinds = atoms.arrays.get("type")
    if kinds is None and not stated.all():
        raise ValueError("it has no column of types, and none that tells the elements")
    if not types or kinds is None:
        if not stated.all():
            raise ValueError(
                "it does not tell the element of each atom type: name them in order, as in --types Sr,Ti,O"
            )
        atoms.numbers = stated
        return atoms
    if len(unnamed := kinds[(kinds < 1) | (kinds > len(types))]):
        raise ValueError(f"it has atoms of type {unnamed[0]}, and --types names only {len(types)}")
    atoms.numbers = np.array(types)[kinds - 1]
    if stated.all() and len(wrong := np.flatnonzero(stated != atoms.numbers)):
        ours, theirs = (chemical_symbols[numbers[wrong[0]]] for numbers in (atoms.numbers, stated))
        raise ValueError(f"--types makes type {kinds[wrong[0]]} {ours}, but the file's own element or mass is {theirs}")
    return atoms
