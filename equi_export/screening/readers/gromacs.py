"""GROMACS's .gro and .g96. ASE reads one frame of them, and takes a name's first letter for its element."""

import itertools
from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms, units

from equi_export.screening.readers.atom_names import set_elements
from equi_export.screening.readers.frame import Frame, text_frame
from equi_export.screening.readers.text import show_bytes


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
        yield text_frame(_parse_gro, rows)
        title = []
    if text := [line for line in title if line.strip()]:
        raise ValueError(f"expected a title and the number of atoms, got {text[0][:60]!r}")


def _parse_gro(rows: list[str]) -> Atoms:
    title, count, *table = rows
    if len(table) <= int(count):
        raise ValueError(f"it ends after {len(table)} of {int(count)} atoms, with no box")
    *table, box = table
    # The distance between two decimal points is the width of the numbers. It is usually 8.
    width = table[0].find(".", table[0].find(".", 20) + 1) - table[0].find(".", 20) if table else 8
    if width < 8:
        raise ValueError(f"expected a position in fixed columns, got {table[0][:60]!r}")
    numbers = [[row[start : start + width].strip() for start in range(20, 20 + 6 * width, width)] for row in table]
    names = [(row[:5], row[5:10].strip(), row[10:15].strip()) for row in table]
    atoms = _atoms_of(names, [six[:3] for six in numbers], box)
    if any(six[3] for six in numbers):
        atoms.set_velocities(np.array([six[3:] for six in numbers], float) * units.nm / (1000 * units.fs))
    if title:
        atoms.info["comment"] = title
    return atoms


def g96_frames(lines: Iterator[str]) -> Iterator[Frame]:
    """A frame is a block of positions and the blocks after it, such as its box."""
    rows: list[str] = []
    for line in map(str.strip, lines):
        if line in ("POSITION", "POSITIONRED"):
            if rows:
                yield text_frame(_parse_g96, rows)
            rows = [line]
        elif rows and line and not line.startswith("#"):
            rows.append(line)
    if rows:
        yield text_frame(_parse_g96, rows)


def _parse_g96(rows: list[str]) -> Atoms:
    if rows[0] == "POSITIONRED":
        raise ValueError("its POSITIONRED block names no atoms, so their elements are not known")
    if rows[-1] != "END":
        raise ValueError("its last block has no END: the file is cut off")
    table = [row.split() for row in rows[1 : rows.index("END")]]
    return _atoms_of(table, [words[-3:] for words in table], rows[rows.index("BOX") + 1] if "BOX" in rows else "")


def _atoms_of(names: Sequence[Sequence[str]], positions: list[list[str]], box: str) -> Atoms:
    """Each row of `names` starts with an atom's residue number, its residue and its name. Lengths are in nm."""
    cell = np.zeros((3, 3))
    try:
        lengths = np.array(box.split(), float)
        if len(lengths) not in (0, 3, 9):
            raise ValueError
    except ValueError:
        raise ValueError(f"expected the box after {len(names)} atoms, got {box[:60]!r}") from None
    cell.flat[[0, 4, 8, 1, 2, 3, 5, 6, 7][: len(lengths)]] = lengths * units.nm  # the diagonal comes first
    # GROMACS writes a length of 0 along an open direction.
    atoms = Atoms(positions=np.array(positions, float).reshape(-1, 3) * units.nm, cell=cell, pbc=cell.any(1))
    for column, (name, kind) in enumerate([("residuenumbers", int), ("residuenames", str), ("atomtypes", str)]):
        atoms.new_array(name, [row[column] for row in names], kind)
    set_elements(atoms, atoms.arrays["atomtypes"].tolist(), advice="name it by its symbol, in the usual case")
    return atoms
