"""Telling the results of an earlier run, which a new run may replace, from any other file."""

from __future__ import annotations

import contextlib
import itertools
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from ase.io.trajectory import TrajectoryReader

from equi_export.screening.extxyz import SIGNATURE
from equi_export.screening.labels import PER_ATOM_KEYS
from equi_export.screening.readers.text import read_lines
from equi_export.screening.writers import CALCULATOR_NAME

# How our comment lines end. An edited frame does not match: ASE puts a new label after `source_index`, and moves
# the signature before the results. The signature is optional, because release 0.1.0 wrote none.
_END_OF_COMMENT = re.compile(
    rf' source_index=\d+( source_row=\d+ source_unique_id=(\S+|"[^=]*"))?( .* {PER_ATOM_KEYS}="[^=]*")?'
    rf' energy=(\S+) free_energy=\4( stress="[^"]*")? pbc="[TF ]+"( {SIGNATURE})?$'
)
_LAST_KEYS = ("source_index", "source_unique_id", PER_ATOM_KEYS)
# A row that was changed, or copied from another database, has an mtime that is later than its ctime.
_FOREIGN_ROW = f"""SELECT 1 FROM systems WHERE calculator IS NOT '{CALCULATOR_NAME}' OR mtime != ctime
    OR key_value_pairs NOT LIKE '%"source_index":%' LIMIT 1"""


def check_only_results(path: Path, suffix: str) -> None:
    """Raise ValueError unless `run` wrote every frame, and no label was added. `suffix` is the file's format."""
    try:
        if path.stat().st_size == 0 or _holds_only_results(path, suffix):
            return
        cause = ""
    except Exception as error:  # ASE's readers raise all kinds
        cause = f" (it cannot be read as {suffix}: {error})"
    raise ValueError(
        f"{path} holds data that `run` did not write{cause}: choose another name, or replace it with --force"
    )


def _holds_only_results(path: Path, suffix: str) -> bool:
    if suffix == ".db":
        with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
            return connection.execute(_FOREIGN_ROW).fetchone() is None
    return all(_frames_of_trajectory(path) if suffix == ".traj" else _frames_of_text(path))


def _frames_of_text(path: Path) -> Iterator[bool]:
    with contextlib.closing(read_lines(path)) as lines:
        for count in lines:
            # A comment line, and then a line for each atom.
            rest = list(itertools.islice(lines, int(count) + 1)) if count.isdecimal() else []
            yield bool(rest and len(rest) > int(count) and _END_OF_COMMENT.search(rest[0]))


def _frames_of_trajectory(path: Path) -> Iterator[bool]:
    with TrajectoryReader(path) as trajectory:
        for index in range(len(trajectory)):
            frame = trajectory.backend[index]
            yield frame.calculator.name == CALCULATOR_NAME and list(frame.info)[-1] in _LAST_KEYS
