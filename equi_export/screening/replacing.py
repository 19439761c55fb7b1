"""Whether a file holds nothing but the results of an earlier run, so that a new run may replace it."""

from __future__ import annotations

import contextlib
import re
import sqlite3
from collections.abc import Iterator
from pathlib import Path

from ase.io.trajectory import TrajectoryReader

from equi_export.screening.extxyz import SIGNATURE
from equi_export.screening.labels import PER_ATOM_KEYS
from equi_export.screening.readers.text import read_lines
from equi_export.screening.writers import CALCULATOR_NAME

# How our comment lines end. A label that was added later stands after the origin, and when ASE writes a frame again
# it moves the signature before the results. The first release wrote no signature.
_END_OF_COMMENT = re.compile(
    rf' source_index=\d+( source_row=\d+ source_unique_id=(\S+|"[^=]*"))?( .* {PER_ATOM_KEYS}="[^=]*")?'
    rf' energy=(\S+) free_energy=\4( stress="[^"]*")? pbc="[TF ]+"( {SIGNATURE})?$'
)
_LAST_KEYS = ("source_index", "source_unique_id", PER_ATOM_KEYS)
# A row that was changed, or copied from another database, has an mtime that is later than its ctime.
_FOREIGN_ROW = f"""SELECT 1 FROM systems WHERE calculator IS NOT '{CALCULATOR_NAME}' OR mtime != ctime
    OR key_value_pairs NOT LIKE '%"source_index":%' LIMIT 1"""


def holds_only_results(path: Path, suffix: str) -> bool:
    """Whether `run` wrote every frame, and no label has been added. `suffix` is the format of the file's name."""
    if path.stat().st_size == 0:
        return True
    try:
        if suffix == ".db":
            with contextlib.closing(sqlite3.connect(f"{path.as_uri()}?mode=ro", uri=True)) as connection:
                return connection.execute(_FOREIGN_ROW).fetchone() is None
        return all(_frames_of_trajectory(path) if suffix == ".traj" else _frames_of_text(path))
    except Exception:  # whatever keeps it from being read, it is not what we wrote
        return False


def _frames_of_text(path: Path) -> Iterator[bool]:
    with contextlib.closing(read_lines(path)) as lines:
        for count in lines:
            yield bool(_END_OF_COMMENT.search(next(lines)))
            for _ in range(int(count)):
                next(lines)


def _frames_of_trajectory(path: Path) -> Iterator[bool]:
    with TrajectoryReader(path) as trajectory:
        for index in range(len(trajectory)):
            frame = trajectory.backend[index]
            yield frame.calculator.name == CALCULATOR_NAME and list(frame.info)[-1] in _LAST_KEYS
