"""GROMACS's .gro and .g96. ASE reads one frame of them, and takes a name's first letter for its element."""

from __future__ import annotations

import io
import itertools
from collections.abc import Iterator
from functools import partial

import numpy as np
from ase import Atoms
from ase.io.gromacs import read_gromacs
from ase.io.gromos import read_gromos

from equi_export.screening.readers.atom_names import set_elements
from equi_export.screening.readers.frame import Frame
from equi_export.screening.readers.text import show_bytes

_ADVICE = "name it by its symbol, in the usual case"
_NM = 10.0


def gro_frames(lines: Iterator[str]) -> Iterator[Frame]:
    """A frame is a title, a count, the atoms and the box. Blank lines may lie between frames, or be the title."""
    title: list[str] = []
    for line in lines:
        if not (title and line.strip().isdecimal()):
            title.append(line)
            continue
        if sum(map(bool, map(str.strip, title))) > 1:
            break
        rows = [show_bytes("".join(title).strip()), line, *itertools.islice(lines, int(line) + 1)]
        yield Frame(partial(_parse_gro, rows), "\n".join(rows))
        title = []
    if text := [line for line in title if line.strip()]:
        raise ValueError(f"expected a title and the number of atoms, got {text[0][:60]!r}")


def _parse_gro(rows: list[str]) -> Atoms:
    title, count, *table = rows
    if len(table) <= int(count):
        raise ValueError(f"it ends after {len(table)} of {int(count)} atoms, with no box")
    *table, box = table
    try:
        if len([float(word) for word in box.split()]) not in (0, 3, 9):
            raise ValueError
    except ValueError:
        raise ValueError(f"expected the box after {int(count)} atoms, got {box[:60]!r}") from None
    # The distance between two decimal points is the width of the numbers. ASE knows only the usual 8.
    width = table[0].find(".", table[0].find(".", 20) + 1) - table[0].find(".", 20) if table else 8
    if width < 8:
        raise ValueError(f"expected a position in fixed columns, got {table[0][:60]!r}")
    numbers = [[row[start : start + width].strip() for start in range(20, 20 + 6 * width, width)] for row in table]
    narrow = [row[:20] + "".join(f"{number:>8.8}" for number in six) for row, six in zip(table, numbers)]
    atoms = read_gromacs(io.StringIO("\n".join([title, count, *narrow, box, ""])))
    atoms.positions = np.array([six[:3] for six in numbers], float).reshape(-1, 3) * _NM
    if title:
        atoms.info["comment"] = title
    return _finished(atoms)


def g96_frames(lines: Iterator[str]) -> Iterator[Frame]:
    """A frame is a block of positions and the blocks after it, such as its box."""
    rows: list[str] = []
    for line in lines:
        if line.strip() in ("POSITION", "POSITIONRED"):
            if rows:
                yield Frame(partial(_parse_g96, rows), "\n".join(rows))
            rows = [line.strip()]
        elif rows and line.strip() and not line.startswith("#"):
            rows.append(line.rstrip())
    if rows:
        yield Frame(partial(_parse_g96, rows), "\n".join(rows))


def _parse_g96(rows: list[str]) -> Atoms:
    if rows[0] == "POSITIONRED":
        raise ValueError("its POSITIONRED block names no atoms, so their elements are not known")
    if "END" not in rows:
        raise ValueError("its POSITION block has no END: the file is cut off")
    table = [row.split() for row in rows[1 : rows.index("END")]]
    # ASE fails on a name that it cannot make an element of, so it gets X for every name.
    nameless = [" ".join(["1", "X", "X", "1", *words[-3:]]) for words in table]
    atoms = read_gromos(io.StringIO("\n".join(["POSITION", *nameless, *rows[rows.index("END") :]])))
    for name, column, kind in (("residuenumbers", 0, int), ("residuenames", 1, str), ("atomtypes", 2, str)):
        atoms.new_array(name, [words[column] for words in table], kind)
    return _finished(atoms)


def _finished(atoms: Atoms) -> Atoms:
    atoms.pbc = atoms.cell.any(1)  # GROMACS writes a length of 0 along an open direction
    velocities = atoms.get_velocities() if atoms.has("momenta") else None
    set_elements(atoms, atoms.arrays["atomtypes"].tolist(), advice=_ADVICE)
    if velocities is not None:  # ASE stores momenta, which it had made with the masses of its own guesses
        atoms.set_velocities(velocities)
    return atoms
