"""The frames that a command line's files, folders and `file@index` stand for, in order."""

import errno
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ase import Atoms
from ase.io import formats

from equi_export.screening.labels import keep_labels
from equi_export.screening.readers.database import matching_rows
from equi_export.screening.readers.formats import DATABASES, format_of, is_bundle, read_frames
from equi_export.screening.readers.frame import Frame, bad_frame
from equi_export.screening.readers.sites import check_ordered
from equi_export.screening.readers.text import read_lines, show_bytes

# Faults such as a full disk. They are not a frame's, and every later frame would meet them too.
_MACHINE_FAULTS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.ENOMEM, errno.EMFILE, errno.EIO)


class Source(NamedTuple):
    path: Path
    # What follows the @: an index, a slice or a database query.
    selection: int | slice | str | None = None
    in_folder: bool = False


class SourceFrame(NamedTuple):
    path: Path
    # As in ASE's file@index, from 0. None for a fault of the whole file.
    position: int | None
    frame: Frame

    def __str__(self) -> str:
        return str(self.path) if self.position is None else f"{self.path}, frame {self.position + 1}"

    def identity(self) -> bytes:
        return f"{self} {self.frame.fingerprint}".encode(errors="backslashreplace")

    def atoms(self) -> Atoms:
        """The frame with its labels in their places. Raises ValueError with the reason why it cannot be read."""
        origin = {"source_file": show_bytes(str(self.path)), "source_index": self.position, **self.frame.origin}
        try:
            atoms = self.frame.parse()
            check_ordered(atoms)
            keep_labels(atoms, origin)
        except Exception as error:  # ASE's readers raise all kinds
            raise ValueError(_cause_of(error)) from error
        return atoms


def find_sources(arguments: Sequence[str], is_scratch: Callable[[Path], bool]) -> list[Source]:
    """A folder stands for its files at any depth, by name, except hidden ones and those that `is_scratch`."""
    sources = []
    for argument in arguments:
        path = Path(argument)
        if path.is_dir() and not is_bundle(path):
            files = [file for file in _files_in(path) if not is_scratch(file)]
            if not files:
                raise ValueError(f"the folder {path} holds no files")
            sources += [Source(file, in_folder=True) for file in files]
            continue
        selection = None
        if not path.exists() and "@" in path.name:
            name, _, text = argument.rpartition("@")
            path, selection = Path(name), _selection(text)
        path.stat()  # a mistyped name is refused now, and not hours into the run
        if not path.is_file() and not is_bundle(path):
            raise ValueError(f"{path} is not a regular file")
        sources.append(Source(path, selection))
    return sources


def check_options(sources: Sequence[Source], kind: str | None, types: Sequence[int]) -> None:
    if kind is not None and not (kind in formats.ioformats and formats.ioformats[kind].can_read):
        raise ValueError(f"--format {kind}: ASE reads no such format. `ase info --formats` lists them")
    if not types:
        return
    unread = ""
    for source in sources:
        try:
            if _is_lammps(source.path, kind or format_of(source.path) or ""):
                return
        except Exception as error:  # ASE's readers raise all kinds
            unread = f". {source.path} cannot be read: {_cause_of(error)}"
    raise ValueError(f"--types names LAMMPS's atom types, but no input is a LAMMPS file that has them{unread}")


def source_frames(
    sources: Sequence[Source], kind: str | None, types: Sequence[int], notify: Callable[[str], None]
) -> Iterator[SourceFrame]:
    """Every frame, good or bad. A file that cannot be read any further ends in one bad frame."""
    for path, selection, in_folder in sources:
        position = None
        try:
            form = kind or format_of(path)
            if form is None and in_folder:
                notify(f"left out {path}: it is in no format that ASE reads")
                continue
            if path.stat().st_size == 0:
                raise ValueError("the file is empty")
            if form is None:
                raise ValueError("ASE knows no such format: name one with --format")
            for position, frame in _selected(path, form, types, selection):
                yield SourceFrame(path, position, frame)
            if position is None:
                raise ValueError(f"the file holds no structure{'' if selection is None else ' that its @ selects'}")
        except Exception as error:  # ASE's readers raise all kinds
            after = "" if position is None else f"it cannot be read past frame {position + 1}: "
            yield SourceFrame(path, None, bad_frame(after + _cause_of(error)))


def _cause_of(error: Exception) -> str:
    """A reader's error in words. A fault of the machine is raised again, since skipping a frame does not mend it."""
    if isinstance(error, MemoryError) or (isinstance(error, OSError) and error.errno in _MACHINE_FAULTS):
        raise error
    if isinstance(error, ImportError):
        return f"its format needs a library that cannot be imported ({error})"
    if isinstance(error, KeyError):
        return f"{error} is not an element or a field that ASE knows"
    if isinstance(error, EOFError):
        return f"the file is cut off ({error})"
    if isinstance(error, (ValueError, OSError, RuntimeError)) and str(error):
        return str(error)
    return f"ASE cannot read it ({error!r}). Is it cut off, or in another format?"


def _files_in(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            continue
        if not path.is_dir() or is_bundle(path):
            yield path
        elif not (path.is_symlink() and path.resolve() in (folder.resolve(), *folder.resolve().parents)):
            yield from _files_in(path)


def _selection(text: str) -> int | slice | str:
    try:
        selection = formats.string2index(text)
    except ValueError:
        return text
    if isinstance(selection, slice) and selection.step is not None and selection.step < 1:
        raise ValueError(f"@{text}: frames are read in order, so the step must be 1 or more")
    return selection


def _selected(
    path: Path, kind: str, types: Sequence[int], selection: int | slice | str | None
) -> Iterator[tuple[int, Frame]]:
    frames = enumerate(read_frames(path, kind, types))
    if selection is None:
        return frames
    if isinstance(selection, str):
        if kind not in DATABASES:
            raise ValueError(f"@{selection} is neither an index nor a slice, and only a database takes a query")
        rows = matching_rows(path, kind, selection)
        return ((position, frame) for position, frame in frames if frame.origin["source_row"] in rows)
    if isinstance(selection, int):
        selection = slice(selection, selection + 1 or None)
    if min(selection.start or 0, selection.stop or 0) < 0:
        selection = slice(*selection.indices(sum(1 for _ in read_frames(path, kind, types))))
    return itertools.islice(frames, selection.start, selection.stop, selection.step)


def _is_lammps(path: Path, kind: str) -> bool:
    if kind in ("xyz", "extxyz"):  # `dump xyz` writes each atom's type in the place of its symbol
        return any(re.match(r"\s*\d+\s", line) for line in itertools.islice(read_lines(path), 2, 3))
    return kind.startswith("lammps")
