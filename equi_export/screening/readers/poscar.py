"""VASP's POSCAR and CONTCAR."""

import contextlib
from pathlib import Path

from ase import Atoms
from ase.io import ParseError
from ase.io.vasp import read_vasp

from equi_export.screening.readers.text import CleanCopy, show_bytes


def parse_poscar(lines: list[str], path: Path) -> Atoms:
    def read(title: str) -> Atoms:
        with CleanCopy(path, [title, *lines[1:]]) as file:
            return read_vasp(file)

    if len(lines) < 8:
        raise ValueError(f"it ends after {len(lines)} lines, before any position")
    if lines[5].strip()[:1].isdecimal():  # VASP 4's form, with no line of elements
        try:
            atoms = read(lines[0])
        except ParseError as error:
            raise ValueError("it names no elements, and no POTCAR or OUTCAR beside it has as many") from error
        # ASE prefers any symbols in the title to the POTCAR, which is what VASP goes by.
        with contextlib.suppress(ParseError):
            if ((by_potcar := read("")).numbers != atoms.numbers).any():
                raise ValueError(
                    f"its title makes it {atoms.symbols}, and the POTCAR or OUTCAR beside it {by_potcar.symbols}: "
                    "add a line of elements above their counts"
                )
    else:
        lines = [*lines[:5], " ".join(word.capitalize() for word in lines[5].split()), *lines[6:]]
        atoms = read(lines[0])
    if title := lines[0].strip():
        atoms.info["comment"] = show_bytes(title)
    return atoms
