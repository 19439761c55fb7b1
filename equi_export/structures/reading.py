"""Frames from a file as people save it, one at a time."""

from __future__ import annotations

import codecs
import io
import itertools
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path

import ase.io
from ase import Atoms
from ase.io import formats


class FrameError(ValueError):
    """Frames are counted from 1."""

    def __init__(self, path: Path, frame: int, cause: object) -> None:
        super().__init__(f"{path}, frame {frame}: {cause}")


def read_frames(path: Path, kind: str | None = None) -> Iterator[Atoms]:
    """`kind` is one of ASE's format names. None: from the file's name and content."""
    if path.stat().st_size == 0:
        raise ValueError(f"{path} is empty")
    try:
        form = formats.get_ioformat(kind or formats.filetype(str(path)))
    except (formats.UnknownFileTypeError, ValueError) as error:
        raise ValueError(f"ASE knows no such format for {path} ({error}): name one with --format") from error
    frames = _frames(path, form)
    for number in itertools.count(1):
        try:
            atoms = next(frames, None)
        except KeyError as error:
            raise FrameError(path, number, f"{error} is not an element or a field that ASE knows") from error
        except Exception as error:  # ASE's readers raise all kinds
            cause = str(error) or f"it is not valid {form.name} ({type(error).__name__})"
            raise FrameError(path, number, cause) from error
        if atoms is None and number == 1:
            raise ValueError(f"{path} holds no structure")
        if atoms is None:
            return
        yield atoms


def _frames(path: Path, form: formats.IOFormat) -> Iterator[Atoms]:
    if form.name in ("xyz", "extxyz"):
        yield from _xyz_frames(_lines(path))
    elif form.name != "cif" and (form.isbinary or not form.acceptsfd):
        yield from ase.io.iread(str(path), ":", form.name, do_not_split_by_at_sign=True)
    else:
        with tempfile.TemporaryDirectory(prefix="equi_export-") as folder:
            clean = Path(folder, "structures")
            with clean.open("w", encoding="utf-8") as file:
                file.writelines(_lines(path))
            yield from ase.io.iread(str(clean), ":", form.name, do_not_split_by_at_sign=True)


def _lines(path: Path) -> Iterator[str]:
    """The text, with no byte-order mark, with plain line ends, and without blank lines at its end."""
    with formats.open_with_compression(str(path), "rb") as raw:
        wide = raw.read(2) in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        raw.seek(0)
        blanks: list[str] = []
        for line in io.TextIOWrapper(raw, "utf-16" if wide else "utf-8-sig", errors="replace"):
            blanks.append(line.replace("\xa0", " ").lstrip("\ufeff").rstrip("\n") + "\n")
            if blanks[-1].strip():
                yield from blanks
                blanks = []


def _xyz_frames(lines: Iterator[str]) -> Iterator[Atoms]:
    """ASE's own reader scans the whole file first, and takes a blank line between frames for its end."""
    ahead = next(lines, None)
    while ahead is not None:
        if not ahead.strip():
            ahead = next(lines, None)
            continue
        if not ahead.strip().isdecimal():
            raise ValueError(f"expected the number of atoms, got {ahead.strip()[:60]!r}")
        count = int(ahead)
        frame = [ahead, next(lines, "\n"), *itertools.islice(lines, count)]
        if len(frame) < count + 2:
            raise ValueError(f"the file ends after {len(frame) - 2} of {count} atoms")
        while (ahead := next(lines, None)) is not None and ahead.lstrip().startswith("VEC"):
            frame.append(ahead)
        atoms = ase.io.read(io.StringIO("".join(frame)), format="extxyz")
        assert isinstance(atoms, Atoms)
        # ASE would keep a cell under another spelling as a mere remark, and the crystal would become a molecule.
        if not atoms.cell.any() and re.search(r"\blattice\s*=", frame[1], re.IGNORECASE):
            raise ValueError('its cell must be written as Lattice="ax ay az bx by bz cx cy cz"')
        yield atoms
