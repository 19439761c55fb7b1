"""ASE's databases, whose keys and data `ase.io.read` drops."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import ase.db
from ase import Atoms
from ase.db.row import AtomsRow

from equi_export.screening.readers.frame import Frame
from equi_export.screening.readers.values import add_label

_PAGE_ROWS = 1000


def database_frames(path: Path, kind: str) -> Iterator[Frame]:
    for row in _rows(_connect(path, kind)):
        origin = {"source_row": row.id, "source_unique_id": row.unique_id}
        # Release 0.1.0 lost these keys' values. Naming them in the fingerprint makes --resume start such a run again.
        hidden = [key for key in row.key_value_pairs if is_hidden_key(key)]
        yield Frame(partial(_parse, row), " ".join([row.unique_id, str(row.get("mtime")), *hidden]), origin)


def is_hidden_key(key: str) -> bool:
    """Whether a property of ASE's rows hides a key of this name, as `charge`, `mass` and `volume` do."""
    return hasattr(AtomsRow, key)


def matching_rows(path: Path, kind: str, query: str) -> set[int]:
    """The ids of the rows that one of ASE's queries, such as `H>0`, selects."""
    return {row.id for row in _connect(path, kind).select(query, columns=["id"], include_data=False)}


def _connect(path: Path, kind: str) -> Any:
    kind = "aselmdb" if path.suffix == ".aselmdb" else kind
    return ase.db.connect(path, type=kind, serial=True, use_lock_file=False)


def _rows(database: Any) -> Iterator[Any]:
    if getattr(database, "type", None) != "db":
        yield from database.select()
        return
    last = 0  # SQLite is read by pages, because `select` fetches all its rows at once
    while page := list(database.select(f"id>{last}", sort="id", limit=_PAGE_ROWS)):
        yield from page
        last = page[-1].id


def _parse(row: Any) -> Atoms:
    atoms = row.toatoms()
    atoms.info.update({key: vars(row)[key] for key in row.key_value_pairs})
    for key, value in row.data.items():
        add_label(atoms.info, key, value, "data_")
    if row.get("calculator", "unknown") != "unknown":
        atoms.info["calculator"] = row.calculator
    if row.get("calculator_parameters"):
        atoms.info["calculator_parameters"] = row.calculator_parameters
    return atoms
