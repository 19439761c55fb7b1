"""Plain and extended XYZ."""

import re
from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian
from ase.data import atomic_numbers, chemical_symbols
from ase.io.extxyz import REV_PROPERTY_NAME_MAP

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
_TYPES = {"R": float, "I": int, "S": object, "L": object}
_FLAGS = {"t": True, "true": True, "1": True, "f": False, "false": False, "0": False}
_OTHER_CELL = re.compile(r"\b(lattice|cell|box)[\w()]*\W+(?:-?\d[\d.e+-]*[^\w.]+){2}-?\d", re.IGNORECASE)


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
            yield bad_frame(f"it ends after {len(rows)} of {count} atoms")
        elif len(rows) > end and len(rows[end].split()) == len(rows[0].split()):
            yield bad_frame(f"it has more than the {count} atoms that its first line counts")
            return
        else:
            text = "\n".join([*head, *rows[:end], ""])
            yield Frame(partial(_parse, text, count, types), text)
    if len(rows) > end:
        yield bad_frame(f"expected the number of atoms, got {rows[end][:60]!r}")


def _parse(text: str, count: int, types: Sequence[int]) -> Atoms:
    check_decoded(text)
    _, comment, *rows, _ = text.split("\n")
    labels = _parse_comment(comment.strip(), rows[count:])
    columns = _columns(str(labels.pop("Properties", "species:S:1:pos:R:3")), rows[:count])
    atoms = Atoms(positions=columns.pop("positions"), pbc=labels.pop("pbc", "Lattice" in labels))
    if "Lattice" in labels:
        atoms.cell = labels.pop("Lattice").T
    if (free := columns.pop("move_mask", None)) is not None:  # it has one column, or one for each direction
        masks = free.reshape(count, 1 if free.ndim == 1 else 3) == 0
        atoms.constraints = FixAtoms(mask=masks[:, 0]) if free.ndim == 1 else [*map(FixCartesian, range(count), masks)]
    names = columns.pop("symbols", ())
    numbers = columns.pop("numbers", None)
    atoms.arrays.update(columns)
    if numbers is not None:
        atoms.numbers = numbers
    else:
        _name_elements(atoms, list(map(str, names)), comment, types)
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


def _parse_comment(line: str, vectors: list[str]) -> dict[str, Any]:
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


def _periodic(value: Any) -> list[bool | None]:
    words = value.strip("[]{}").replace(",", " ").split() if isinstance(value, str) else np.ravel(value).tolist()
    flags = list(map(_flag, words))
    if len(flags) not in (1, 3) or None in flags:
        raise ValueError(f"its pbc is {value!r}: write it as {_FORMS['pbc']}")
    return flags * (3 // len(flags))


def _flag(word: Any) -> bool | None:
    return _FLAGS.get(str(word).lower().strip("."))


@lru_cache(maxsize=64)
def _fields(properties: str) -> list[tuple[str, str, int]]:
    """Each field's name in ASE, its type, and its number of columns."""
    if not re.fullmatch(r"([^:]+:[RISL]:[1-9]\d*(:|$))+", properties, re.IGNORECASE):
        raise ValueError(f"its Properties is {properties!r}: write it as {_FORMS['Properties']}")
    names, kinds, widths = zip(*re.findall(r"([^:]+):(.):(\d+)", properties))
    for wanted in {"species", "pos"}.difference(names):
        names = tuple(wanted if name.lower() == wanted else name for name in names)
    names = tuple(REV_PROPERTY_NAME_MAP.get(name, name) for name in names)
    if "positions" not in names or {"symbols", "numbers"}.isdisjoint(names):
        raise ValueError(f"its Properties is {properties!r}, which lacks species or pos")
    return list(zip(names, map(str.upper, kinds), map(int, widths)))


def _columns(properties: str, rows: list[str]) -> dict[str, np.ndarray]:
    """The atoms' rows as an array for each field. The columns that `properties` leaves out are kept too."""
    fields = _fields(properties)
    named = sum(width for _, _, width in fields)
    if rows and len(rows[0].split()) != named:
        fields = [*fields, *_unnamed_field(rows, named)]
    dtype = np.dtype([(name, _TYPES[kind], width if width > 1 else ()) for name, kind, width in fields])
    used = range(sum(width for _, _, width in fields))
    table = np.loadtxt(rows, dtype, comments=None, usecols=used, ndmin=1) if rows else np.empty(0, dtype)
    return {name: _logical(name, table[name]) if kind == "L" else table[name].copy() for name, kind, _ in fields}


def _logical(name: str, words: np.ndarray) -> np.ndarray:
    if None in (flags := list(map(_flag, words.flat))):
        raise ValueError(f"its column {name} holds {words.flat[flags.index(None)]!r}, and not T or F")
    return np.array(flags, bool).reshape(words.shape)


def _unnamed_field(rows: list[str], named: int) -> list[tuple[str, str, int]]:
    table = [row.split() for row in rows]
    if (width := min(map(len, table))) < named:
        raise ValueError(f"expected {named} columns, got {rows[list(map(len, table)).index(width)][:80]!r}")
    if named == 4 and all(re.fullmatch(rf"{atomic_numbers.get(row[0])}\.?0*", row[1]) for row in table):
        raise ValueError("its second column seems to hold atomic numbers: name the columns with Properties=")
    numeric = all(re.fullmatch(r"[-+]?\.?\d[\d.]*(e[-+]?\d+)?", x, re.I) for row in table for x in row[named:width])
    return [("unnamed_columns", "R" if numeric else "S", width - named)] if width > named else []
