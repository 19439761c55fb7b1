"""Plain and extended XYZ."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from ase import Atoms
from ase.data import atomic_numbers, chemical_symbols
from ase.io.extxyz import read_xyz

from equi_export.screening.readers.atom_names import set_elements
from equi_export.screening.readers.comment import comment_labels
from equi_export.screening.readers.frame import Frame, bad_frame
from equi_export.screening.readers.lammps import with_elements
from equi_export.screening.readers.text import check_decoded
from equi_export.screening.readers.values import add_label

# The keys that say what the structure is. ASE keeps any other spelling of them as a mere remark.
_FORMS = {
    "Lattice": 'Lattice="ax ay az bx by bz cx cy cz"',
    "pbc": 'pbc="T T F"',
    "Properties": "Properties=species:S:1:pos:R:3",
}
_MENTIONS = {"Lattice": r"\blattice\s*=", "pbc": r"\bpbc\s*=", "Properties": r"\bproperties\s*=\s*\S+:\w:\d"}
_FORCES = "forces of the input"
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_OTHER_CELL = re.compile(r"\b(lattice|cell|box)[\w()]*\W+(?:-?\d[\d.e+-]*[^\w.]+){2}-?\d", re.IGNORECASE)
_NAMES = "names of the input"


def xyz_frames(lines: Iterator[str], types: Sequence[int]) -> Iterator[Frame]:
    """A frame reaches to the next line that is a lone integer, so a wrong count spoils no other frame.

    ASE's own reader scans the whole file first, and takes a blank line between frames for its end.
    """
    head: list[str] = []
    rows: list[str] = []
    for line in lines:
        if (stripped := line.strip()).isdecimal():
            yield from _frames_of(head, rows, types)
            head, rows = [stripped, next(lines, "")], []
        elif stripped:
            rows.append(stripped)
    yield from _frames_of(head, rows, types)


def _frames_of(head: list[str], rows: list[str], types: Sequence[int]) -> Iterator[Frame]:
    """The frame with this count and comment line, and a bad frame for any lines left over after it."""
    end = 0
    if head:
        end = count = int(head[0])
        while end < len(rows) and rows[end].startswith("VEC"):
            end += 1
        if len(rows) < count:
            yield bad_frame(ValueError(f"it ends after {len(rows)} of {count} atoms"))
        elif len(rows) > end and len(rows[end].split()) == len(rows[0].split()):
            yield bad_frame(ValueError(f"it has more than the {count} atoms that its first line counts"))
            return
        else:
            text = "\n".join([*head, *rows[:end], ""])
            yield Frame(partial(_parse, text, rows[:count], types), text)
    if len(rows) > end:
        yield bad_frame(ValueError(f"expected the number of atoms, got {rows[end][:60]!r}"))


def _parse(text: str, rows: list[str], types: Sequence[int]) -> Atoms:
    if not text.isascii():
        check_decoded(text)
    count, comment, body = text.split("\n", 2)
    labels = _parse_comment(rows, comment.strip(), body.splitlines()[len(rows) :] if "\nVEC" in body else [])
    # ASE does not get the labels: it would put them in a calculator, with a slow copy of the atoms.
    structure = {key: labels.pop(key) for key in _FORMS if key in labels}
    columns = structure["Properties"].replace(":forces:", f":{_FORCES}:")
    # ASE takes only plain symbols, so their column is renamed and read here, unless another has the atomic numbers.
    has_numbers = re.search(r"(^|:)(Z|numbers):I:", columns)
    structure["Properties"] = columns if has_numbers else re.sub(r"(species|symbols):[SI]:1", f"{_NAMES}:S:1", columns)
    table = "\n".join([count, "-", *rows, ""])
    atoms = next(read_xyz(io.StringIO(table), 0, lambda _: structure))
    if _FORCES in atoms.arrays:
        atoms.arrays["forces"] = atoms.arrays.pop(_FORCES)
    if _NAMES in atoms.arrays:
        _name_elements(atoms, atoms.arrays.pop(_NAMES).tolist(), comment, types)
    if "stress" in labels:
        labels["stress"] = labels["stress"].take([0, 4, 8, 5, 2, 1])  # Voigt's order, as ASE gives it
    atoms.info = labels
    return atoms


def _name_elements(atoms: Atoms, names: list[str], comment: str, types: Sequence[int]) -> None:
    """The names may be symbols, labels such as O1, atomic numbers, or LAMMPS's atom types."""
    symbols = [name.capitalize() for name in names]
    if atomic_numbers.keys() >= set(symbols):
        atoms.numbers[:] = [atomic_numbers[symbol] for symbol in symbols]
    elif all(name.isdecimal() for name in names):
        numbers = np.array(names, int)
        # LAMMPS's types run from 1 with no gap. Atomic numbers hardly ever do, except in a hydrogen molecule.
        is_from_one = numbers.max() == len(set(names)) and (numbers.max() > 1 or atoms.pbc.any())
        if types or is_from_one or "timestep" in comment.lower():
            atoms.arrays["type"] = numbers
            with_elements(atoms, np.zeros_like(numbers), types)
        elif numbers.max() >= len(chemical_symbols):
            raise ValueError(f"{numbers.max()} is not an atomic number")
        else:
            atoms.numbers[:] = numbers
    else:
        set_elements(atoms, names, likely=symbols, advice="write its symbol in the usual case")
        add_label(atoms.arrays, "atomtypes", np.array(names), "xyz_")


def _parse_comment(rows: list[str], line: str, vectors: list[str]) -> dict[str, Any]:
    """`vectors` are those of a cell that follows the atoms, in lines that start with VEC."""
    info: dict[str, Any] = comment_labels(line) if "=" in line else {"comment": line} if line else {}
    if vectors:
        cell = np.zeros((3, 3))
        for axis, (name, *vector) in enumerate(map(str.split, vectors)):
            if name != f"VEC{axis + 1}" or len(vector) != 3 or axis > 2:
                raise ValueError(f"expected VEC{axis + 1} and three numbers, got {vectors[axis][:60]!r}")
            cell[axis] = vector
        info |= {"Lattice": cell.T, "pbc": [axis < len(vectors) for axis in range(3)]}
    for key, form in _FORMS.items():
        if key not in info:
            _respell(info, key)
        if key not in info and re.search(_MENTIONS[key], line, re.IGNORECASE):
            raise ValueError(f"its {key} cannot be read: write it as {form}, and close every quote before it")
    if "pbc" in info:
        info["pbc"] = _periodic(info["pbc"])
        if any(_periodic(info[key]) != info["pbc"] for key in ("PBC", "Pbc") if key in info):
            raise ValueError("it gives pbc twice, with different values")
    elif "Lattice" not in info and (other := _OTHER_CELL.search(line)):
        raise ValueError(f'its {other[1]} must be written as {_FORMS["Lattice"]}, or add pbc="F F F" for a molecule')
    info["Properties"] = _columns(info.get("Properties", "species:S:1:pos:R:3"), rows)
    return info


def _respell(info: dict[str, Any], key: str) -> None:
    """Rename `key` from another case, if its value is of the right kind."""
    for spelling in [name for name in info if name.lower() == key.lower()]:
        value = info[spelling]
        if key == "Lattice" and np.size(value) == 9:
            value = np.reshape(value, (3, 3)).T
        elif key == "Lattice" or (key == "Properties" and ":" not in str(value)):
            continue
        info[key] = value
        del info[spelling]
        return


def _periodic(value: Any) -> list[bool]:
    words = value.strip("[]{}").replace(",", " ").split() if isinstance(value, str) else np.ravel(value).tolist()
    flags = [str(word).lower().strip(".") for word in words]
    if len(flags) not in (1, 3) or not all(flag in _FLAGS for flag in flags):
        raise ValueError(f"its pbc is {value!r}: write it as {_FORMS['pbc']}")
    return [_FLAGS[flag] for flag in flags] * (3 // len(flags))


@lru_cache(maxsize=64)
def _named_columns(properties: str) -> tuple[str, int]:
    """`properties` in ASE's spelling, and the number of columns that it names."""
    fields = properties.split(":")
    names, widths = fields[::3], fields[2::3]
    if len(fields) % 3 or not all(map(str.isdecimal, widths)):
        raise ValueError(f"its Properties is {properties!r}: write it as {_FORMS['Properties']}")
    for wanted in ("species", "pos"):
        if wanted not in names:
            fields[::3] = names = [wanted if name.lower() == wanted else name for name in names]
    fields[1::3] = map(str.upper, fields[1::3])
    if {"pos", "positions"}.isdisjoint(names) or {"species", "symbols", "Z", "numbers"}.isdisjoint(names):
        raise ValueError(f"its Properties is {properties!r}, which lacks species or pos")
    return ":".join(fields), sum(map(int, widths))


def _columns(properties: str, rows: list[str]) -> str:
    """`properties` with a name for the columns that it leaves out, and that ASE would drop."""
    properties, named = _named_columns(str(properties))
    if not rows or len(rows[0].split()) == named:
        return properties
    table = [row.split() for row in rows]
    if (width := min(map(len, table))) < named:
        raise ValueError(f"expected {named} columns, got {rows[list(map(len, table)).index(width)][:80]!r}")
    if named == 4 and all(re.fullmatch(rf"{atomic_numbers.get(row[0])}\.?0*", row[1]) for row in table):
        raise ValueError("its second column seems to hold atomic numbers: name the columns with Properties=")
    if width > named:
        numeric = all(re.fullmatch(r"[-+]?\.?\d[\d.]*(e[-+]?\d+)?", x, re.I) for row in table for x in row[named:width])
        properties += f":unnamed_columns:{'R' if numeric else 'S'}:{width - named}"
    return properties
