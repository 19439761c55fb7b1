"""The output formats, each a class with three methods.

`append` puts frames on the disk, and returns a mark of the file's state, which JSON can hold. `go_back` drops all
that was written after a mark; None is the mark of an empty file. `holds_only_results` tells whether `run` wrote
every frame and no label was added, so that a new run may replace the file.
"""

from __future__ import annotations

import bz2
import contextlib
import gzip
import io
import itertools
import lzma
import os
import re
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import ase.db
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator
from ase.db.core import check as check_keys
from ase.io import formats
from ase.io.trajectory import TrajectoryReader, TrajectoryWriter

from equi_export.screening.extxyz import SIGNATURE, format_frame
from equi_export.screening.labels import PER_ATOM_KEYS, Labelled, arrays_except, labels_with_arrays
from equi_export.screening.readers.database import is_hidden_key
from equi_export.screening.readers.text import read_lines

_CALCULATOR_NAME = "equi_export"
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".extxyz": bytes,
    ".extxyz.gz": partial(gzip.compress, compresslevel=4, mtime=0),
    ".extxyz.bz2": bz2.compress,
    ".extxyz.xz": partial(lzma.compress, preset=1),
}
# Names that promise something other than text, and that ASE does not know.
_OTHER_SUFFIXES = (".aselmdb", ".csv", ".h5", ".hdf5", ".lmdb", ".npy", ".npz", ".parquet", ".pt2", ".zip", ".zst")
# The per-atom arrays that ASE's trajectories and databases have a place for.
_STANDARD_ARRAYS = ("numbers", "positions", "masses", "momenta", "tags", "initial_charges", "initial_magmoms")
_TRAJECTORY_HEADER_BYTES = 48
# How our comment lines end. An edited frame does not match: ASE puts a new label after `source_index`, and moves
# the signature before the results. After an energy the signature is optional, because release 0.1.0 wrote none.
_END_OF_COMMENT = re.compile(
    rf' source_index=\d+( source_row=\d+ source_unique_id=(\S+|"[^=]*"))?( .* {PER_ATOM_KEYS}="[^=]*")?'
    rf'(?P<energy> energy=(?P<value>\S+) free_energy=(?P=value)( stress="[^"]*")?)?( dipole="[^"]*")?'
    rf' pbc="[TF ]+"(?(energy)( {SIGNATURE})?| {SIGNATURE})$'
)
_LAST_KEYS = ("source_index", "source_unique_id", PER_ATOM_KEYS)
# A row that was changed, or copied from another database, has an mtime that is later than its ctime.
_FOREIGN_ROW = f"""SELECT 1 FROM systems WHERE calculator IS NOT '{_CALCULATOR_NAME}' OR mtime != ctime
    OR key_value_pairs NOT LIKE '%"source_index":%' LIMIT 1"""


def output_suffix(output: Path) -> str:
    """The format that the output's name asks for, as a suffix. A name that asks for none gets extended XYZ."""
    name, compression = formats.get_compression(output.name.lower())
    suffix = Path(name).suffix
    if suffix in (".traj", ".db") and not compression:
        return suffix
    try:
        form = formats.ioformats.get(formats.filetype(f"/{output.name}", read=False))
    except formats.UnknownFileTypeError:
        form = None
    if suffix not in (".xyz", ".extxyz") and (suffix in _OTHER_SUFFIXES or (form is not None and form.can_write)):
        raise ValueError(f"{output} names a format that is not written: use .extxyz, .extxyz.gz, .traj or .db")
    return f".extxyz.{compression}" if compression else ".extxyz"


def writer_for(path: Path, suffix: str) -> _Text | _Trajectory | _Database:
    if suffix in _COMPRESSORS:
        return _Text(path, _COMPRESSORS[suffix])
    return _Trajectory(path) if suffix == ".traj" else _Database(path)


class _Text(NamedTuple):
    """Each batch is compressed alone, so the file is whole after any of them. A mark is its length."""

    path: Path
    compress: Callable[[bytes], bytes]

    def append(self, frames: Sequence[Labelled]) -> int:
        data = self.compress("".join(map(format_frame, frames)).encode())
        with self.path.open("ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
            return file.tell()

    def go_back(self, mark: int | None) -> None:
        _shorten(self.path, mark or 0)

    def holds_only_results(self) -> bool:
        with contextlib.closing(read_lines(self.path)) as lines:
            for count in lines:
                # A comment line, and then a line for each atom.
                rest = list(itertools.islice(lines, int(count) + 1)) if count.isdecimal() else []
                if not (rest and len(rest) > int(count) and _END_OF_COMMENT.search(rest[0])):
                    return False
        return True


class _Trajectory(NamedTuple):
    """A trajectory's header counts its frames and points to their index. A mark is its length and that header."""

    path: Path

    def append(self, frames: Sequence[Labelled]) -> tuple[int, str]:
        with TrajectoryWriter(self.path, "a", master=True) as trajectory:
            backend = trajectory.backend
            backend.fd, backend.hasfileno = _WithoutDescriptor(backend.fd.detach()), False
            for atoms, results in frames:
                stored = _with_results(atoms, results)
                stored.info = labels_with_arrays(atoms, arrays_except(atoms, _STANDARD_ARRAYS))
                trajectory.write(stored)
        with self.path.open("rb") as file:
            os.fsync(file.fileno())
            return self.path.stat().st_size, file.read(_TRAJECTORY_HEADER_BYTES).hex()

    def go_back(self, mark: tuple[int, str] | None) -> None:
        length, header = mark or (0, "")
        _shorten(self.path, length)
        with self.path.open("r+b") as file:
            file.write(bytes.fromhex(header))

    def holds_only_results(self) -> bool:
        with TrajectoryReader(self.path) as trajectory:
            frames = (trajectory.backend[index] for index in range(len(trajectory)))
            return all(one.calculator.name == _CALCULATOR_NAME and list(one.info)[-1] in _LAST_KEYS for one in frames)


class _WithoutDescriptor(io.BufferedWriter):
    """Given a descriptor, ASE writes arrays with numpy's `tofile`, which does not report a full disk."""

    def fileno(self) -> int:
        raise io.UnsupportedOperation


class _Database(NamedTuple):
    """A batch is one transaction. A mark is the last row's id."""

    path: Path

    def append(self, frames: Sequence[Labelled]) -> int:
        with self._errors(), ase.db.connect(self.path, "db", use_lock_file=False, serial=True) as database:
            for atoms, results in frames:
                # A row has no column for per-atom energies.
                arrays = arrays_except(atoms, _STANDARD_ARRAYS)
                arrays |= {"energies": results["energies"]} if "energies" in results else {}
                labels = labels_with_arrays(atoms, arrays)
                keys = {key: value for key, value in labels.items() if _is_searchable(key, value)}
                data = {key: value for key, value in labels.items() if key not in keys}
                if not len(atoms):  # a row holds the largest force, and ASE fails if there is none
                    results = {name: value for name, value in results.items() if name != "forces"}
                last = database.write(_with_results(atoms, results), keys, data)
        return last

    def go_back(self, mark: int | None) -> None:
        with self._errors(), contextlib.closing(sqlite3.connect(self.path)) as connection, connection:
            # The first query also undoes a transaction that a kill cut short.
            has_rows = connection.execute("SELECT 1 FROM sqlite_master WHERE name = 'systems'").fetchone()
            last = connection.execute("SELECT IFNULL(MAX(id), 0) FROM systems").fetchone()[0] if has_rows else 0
            if last < (mark or 0):
                raise ValueError(f"{self.path} has lost rows since it was written")
            if mark is not None and last > mark:
                # ASE's own `delete` copies the whole file, and leaves a gap in the ids.
                for table in ("keys", "text_key_values", "number_key_values", "species", "systems"):
                    connection.execute(f"DELETE FROM {table} WHERE id > ?", (mark,))
                connection.execute("UPDATE sqlite_sequence SET seq = ? WHERE name = 'systems'", (mark,))
        if mark is None:
            _shorten(self.path, 0)

    def holds_only_results(self) -> bool:
        with contextlib.closing(sqlite3.connect(f"{self.path.as_uri()}?mode=ro", uri=True)) as connection:
            return connection.execute(_FOREIGN_ROW).fetchone() is None

    @contextlib.contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except sqlite3.Error as error:
            raise OSError(str(error)) from error


class KnownResults(SinglePointCalculator):
    name = _CALCULATOR_NAME

    def check_state(self, atoms: Atoms, tol: float = 0) -> list[str]:
        """The atoms do not change. ASE would compare them again for each property that it writes."""
        return []


def _with_results(atoms: Atoms, results: dict[str, Any]) -> Atoms:
    stored = atoms.copy()
    stored.calc = KnownResults(stored, **results)
    return stored


def _is_searchable(key: str, value: Any) -> bool:
    """Whether a database takes this as a key-value pair. It refuses arrays, its own names, and text such as 007."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        try:
            check_keys({key: value})
        except (ValueError, UserWarning):
            return False
    return key != "external_tables" and not is_hidden_key(key)


def _shorten(path: Path, length: int) -> None:
    if path.stat().st_size < length:
        raise ValueError(f"{path} is shorter than when it was written")
    os.truncate(path, length)
