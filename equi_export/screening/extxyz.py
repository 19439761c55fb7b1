"""A labelled frame as extended XYZ.

ASE's writer rounds earlier labels to 8 decimals, and writes text that its reader takes for a number or another key.
It is also slow enough to hold back a fast model.
"""

import functools
import json
import re
from typing import Any

import numpy as np
from ase import Atoms
from ase.constraints import FixAtoms, FixCartesian
from ase.data import chemical_symbols
from ase.io.extxyz import PROPERTY_NAME_MAP, SPECIAL_3_3_KEYS, key_val_str_to_dict

from equi_export.screening.labels import CONSTRAINTS, RESULTS_PER_ATOM, Labelled, arrays_except, labels_with_arrays

# Ends each comment line, so that a later run can tell its own files from those that it must not replace.
SIGNATURE = "written_by=equi_export"
_VOIGT_TO_FULL = [0, 5, 4, 5, 1, 3, 4, 3, 2]
_WORD = re.compile(r"[\w.+/@:-]+")
# Such as mp-149: it starts with a letter and holds a digit, so it is neither a number nor a truth value.
_NAME = re.compile(r"[A-Za-z][\w-]*\d[\w-]*")
_COLUMN_NAME = re.compile(r"[\w.\[\]-]+")


def format_frame(frame: Labelled) -> str:
    atoms, results = frame
    properties, formats = ["species:S:1:pos:R:3"], ["%-2s" + " %16.8f" * 3]
    columns = [[chemical_symbols[z] for z in atoms.numbers.tolist()], *atoms.positions.T.tolist()]

    def add_column(name: str, kind: str, form: str, array: np.ndarray) -> None:
        values = array.T.tolist() if array.ndim == 2 else [array.tolist()]
        properties.append(f"{PROPERTY_NAME_MAP.get(name, name)}:{kind}:{len(values)}")
        formats.append(form * len(values))
        columns.extend(values)

    not_columns = {}
    for name, array in {**_move_mask(atoms), **arrays_except(atoms, ("numbers", "positions"))}.items():
        if column := _column_type(name, array):
            add_column(name, *column, array)
        else:
            not_columns[name] = array
    for name in filter(results.__contains__, RESULTS_PER_ATOM):
        add_column(name, "R", " %16.8f", results[name])

    other_constraints = [one.todict() for one in atoms.constraints if not isinstance(one, (FixAtoms, FixCartesian))]
    labels = {
        **({CONSTRAINTS: other_constraints} if other_constraints else {}),
        **labels_with_arrays(atoms, not_columns),
        **{k: v for k, v in results.items() if k not in RESULTS_PER_ATOM},
    }
    cell = atoms.cell.array.ravel().tolist()
    comment = [f'Lattice="{" ".join(map(repr, cell))}"'] if any(cell) else []
    comment.append(f"Properties={_quoted(':'.join(properties))}")
    comment += [_key_value(key, value) for key, value in labels.items()]
    comment.append(f'pbc="{" ".join("FT"[periodic] for periodic in atoms.pbc.tolist())}" {SIGNATURE}')
    row_format = "".join(formats) + "\n"
    return f"{len(atoms)}\n{' '.join(comment)}\n" + "".join([row_format % row for row in zip(*columns)])


def _move_mask(atoms: Atoms) -> dict[str, np.ndarray]:
    """The column in which ASE keeps fixed atoms and fixed directions."""
    if not atoms.constraints:
        return {}
    free = np.ones((len(atoms), 3), bool)
    for constraint in atoms.constraints:
        if isinstance(constraint, FixAtoms):
            free[constraint.index] = False
        elif isinstance(constraint, FixCartesian):
            free[constraint.index] &= ~constraint.mask
    return {} if free.all() else {"move_mask": free[:, 0] if (free == free[:, :1]).all() else free}


def _column_type(name: str, array: np.ndarray) -> tuple[str, str] | None:
    """The type and format of the array's columns, or None if ASE would not read them back."""
    if array.ndim > 2 or array.shape[1:] == (0,) or not _COLUMN_NAME.fullmatch(name):
        return None
    if array.dtype.kind == "f":
        return "R", " %16r"
    if array.dtype.kind == "b":
        return "L", " %.1s"
    if array.dtype.kind in "iu":
        return ("I", " %8d") if np.abs(array).max(initial=0) < 2**31 else None
    is_words = all(isinstance(word, str) and word.split() == [word] for word in array.ravel().tolist())
    return ("S", " %s") if is_words else None


def _key_value(key: str, value: Any) -> str:
    if key in SPECIAL_3_3_KEYS:  # ASE refuses a file in which these are not nine numbers
        matrix = np.ravel(value, order="F")
        if matrix.dtype.kind not in "fi" or matrix.size not in (6, 9):
            return _key_value(f"input_{key}", value)
        value = matrix[_VOIGT_TO_FULL] if matrix.size == 6 else matrix
    if isinstance(value, str):
        return _text_pair(key, value)
    if isinstance(value, bool):
        return f"{_quoted(key)}={'FT'[value]}"
    if isinstance(value, (int, float)):
        return f"{_quoted(key)}={value}"
    if isinstance(value, np.ndarray) and value.ndim == 1 and value.size > 1 and value.dtype.kind != "b":
        return f'{_quoted(key)}="{" ".join(map(repr, value.tolist()))}"'
    pair = _json_pair(key, value)
    # ASE makes an array of a list, and fails if it is ragged.
    return _json_pair(key, {"items": value}) if isinstance(value, list) and _read_back(pair) is None else pair


@functools.lru_cache(maxsize=1024)
def _text_pair(key: str, text: str) -> str:
    """Text such as 007, T or two lines is written as JSON, which ASE reads back as it was."""
    pair = f"{_quoted(key)}={_quoted(text)}"
    read = text if _NAME.fullmatch(text) else _read_back(pair)
    return pair if text.isprintable() and isinstance(read, str) and read == text != "" else _json_pair(key, text)


def _json_pair(key: str, value: Any) -> str:
    return f"{_quoted(key)}={_quoted('_JSON ' + json.dumps(value, default=lambda array: array.tolist()))}"


def _read_back(pair: str) -> Any:
    try:
        return next(iter(key_val_str_to_dict(pair).values()))
    except ValueError:
        return None


@functools.lru_cache(maxsize=1024)
def _quoted(text: str) -> str:
    if _WORD.fullmatch(text):
        return text
    escaped = text.replace("\\", "\\\\").replace('"', '\\"').replace("\n", " ").replace("\r", " ")
    return f'"{escaped}"'
