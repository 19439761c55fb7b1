"""A file's format, and the reader for it."""

import contextlib
import io
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path

import ase.io
from ase.io import formats

from equi_export.screening.readers import gromacs, lammps
from equi_export.screening.readers.cif import cif_frames
from equi_export.screening.readers.database import database_frames
from equi_export.screening.readers.frame import Frame, file_fingerprint, text_frame
from equi_export.screening.readers.poscar import parse_poscar
from equi_export.screening.readers.quantum_chemistry import stated_charge_and_spin
from equi_export.screening.readers.text import CleanCopy, read_lines
from equi_export.screening.readers.xyz import xyz_frames

DATABASES = ("db", "json")
# ASE does not know some of these, and takes a file for a program's output if a remark in it names that program.
_BY_SUFFIX = {".pdb": "proteindatabank", ".ent": "proteindatabank", ".cif": "cif", ".mmcif": "cif", ".gro": "gromacs"}
_BY_SUFFIX |= {".sdf": "sdf", ".sd": "sdf", ".mol": "mol"}
_BY_SIGNATURE = {b"- of UlmASE-Tra": "traj", b"SQLite format 3": "db"}


def format_of(path: Path) -> str | None:
    """ASE's name for the file's format, from its name and content. None if it is not one that ASE reads."""
    if not path.is_file():  # reading a pipe might never end
        path.stat()
        return "bundletrajectory" if is_bundle(path) else None
    if (suffix := Path(formats.get_compression(path.name)[0]).suffix.lower()) in _BY_SUFFIX:
        return _BY_SUFFIX[suffix]
    with path.open("rb") as file:
        if by_signature := _BY_SIGNATURE.get(file.read(15)):
            return by_signature
    name = _guess(str(path.absolute()))
    if name and (name in DATABASES or name == "extxyz" or formats.ioformats[name].isbinary):
        return name
    # ASE's signatures do not allow for Windows line ends or UTF-16, so it is shown clean text.
    first_lines: list[str] = []
    with contextlib.closing(read_lines(path)) as lines, contextlib.suppress(EOFError):
        first_lines.extend(map(str.rstrip, itertools.islice(lines, 200)))
    if suffix in (".xyz", ".extxyz") and next(filter(None, first_lines), "").strip().isdecimal():
        return "extxyz"
    head = io.BytesIO("\n".join([*first_lines, ""]).encode(errors="replace"))
    if re.search(rb"\sxlo\s+xhi\b|^[\d\s.eE+-]+\savec\b", head.getvalue(), re.MULTILINE):  # ASE has no signature
        return "lammps-data"
    head.name = str(path.absolute())
    return _guess(head) or name


def is_bundle(path: Path) -> bool:
    """Whether this is a folder that ASE reads as one trajectory."""
    return (path / "metadata.json").is_file() and (path / "F0").is_dir()


def read_frames(path: Path, kind: str, types: Sequence[int]) -> Iterable[Frame]:
    """`types` has the atomic number of each of LAMMPS's atom types."""
    lines = read_lines(path)
    if kind == "proteindatabank":  # gemmi and RDKit are imported only for the files that need them
        from equi_export.screening.readers.macromolecules import pdb_frames

        return pdb_frames(lines)
    if kind in ("sdf", "mol"):
        from equi_export.screening.readers.sdf import sdf_frames

        return sdf_frames(lines)
    readers: dict[str, Callable[[], Iterable[Frame]]] = {
        "xyz": lambda: xyz_frames(lines, types),
        "extxyz": lambda: xyz_frames(lines, types),
        "cif": lambda: cif_frames(lines),
        "gromacs": lambda: gromacs.gro_frames(lines),
        "gromos": lambda: gromacs.g96_frames(lines),
        "vasp": lambda: [text_frame(parse_poscar, list(lines), path)],
        "lammps-data": lambda: [text_frame(lammps.parse_data, list(lines), types)],
        "lammps-dump-text": lambda: lammps.dump_frames(lines, types),
        "lammps-dump-binary": lambda: lammps.binary_dump_frames(path, types),
        "traj": lambda: _trajectory_frames(path),
    }
    if kind in DATABASES:
        return database_frames(path, kind)
    return readers[kind]() if kind in readers else _other_frames(path, kind)


def _guess(file: str | io.BytesIO, by_content: bool = True) -> str | None:
    try:
        name = formats.filetype(file, read=by_content)
    except formats.UnknownFileTypeError:
        return _guess(file, by_content=False) if by_content and isinstance(file, str) else None
    except EOFError:  # a cut-off archive, whose first frames may still be whole
        return _guess(file, by_content=False)
    return name if name in formats.ioformats and formats.ioformats[name].can_read else None


def _trajectory_frames(path: Path) -> Iterator[Frame]:
    fingerprint = file_fingerprint(path)
    with formats.open_with_compression(str(path), "rb") as file:
        trajectory = ase.io.trajectory.TrajectoryReader(file)
        for index in range(len(trajectory)):
            yield Frame(partial(trajectory.__getitem__, index), fingerprint)


def _other_frames(path: Path, kind: str) -> Iterator[Frame]:
    form, fingerprint = formats.ioformats[kind], file_fingerprint(path)
    stated = stated_charge_and_spin(kind, read_lines(path))
    fingerprint += repr(stated) if stated else ""
    with contextlib.ExitStack() as stack:
        is_text = form.acceptsfd and not form.isbinary
        file = stack.enter_context(CleanCopy(path, read_lines(path))) if is_text else str(path)
        for atoms in ase.io.iread(file, ":", kind, do_not_split_by_at_sign=True):
            atoms.info = stated | atoms.info
            yield Frame(partial(lambda parsed: parsed, atoms), fingerprint)
