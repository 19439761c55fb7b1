"""Refusing an impossible geometry, on which a neighbour search would take for ever or count wrongly."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
from ase.cell import Cell
from ase.geometry import minkowski_reduce

# Atoms in each Å³. Diamond has 0.18, hydrogen at 500 GPa about 0.7, and hydrogen at the centre of Jupiter about 3.
MAX_DENSITY = 10.0
# In Å. The shortest lattice vector, and the largest coordinate.
MIN_PERIOD, MAX_COORDINATE = 0.25, 1e7
# In Å. Along an open direction, a structure counts as this much thicker than the span of its atoms.
_ATOM_SIZE = 0.6


def check_distance(name: str, value: Any) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < math.inf:
        raise ValueError(f"{name} must be a distance of 0 or more, got {value!r}")


def volume_of(cell: np.ndarray) -> float:
    """The volume of a cell. Written out, because ASE and numpy are slow on a single matrix."""
    (a, b, c), (d, e, f), (g, h, i) = cell.tolist()
    return abs(a * (e * i - f * h) - b * (d * i - f * g) + c * (d * h - e * g))


def checked_box(positions: np.ndarray, cell: np.ndarray, periodic: Sequence[bool]) -> np.ndarray:
    """Return the cell to search in. What `cell` holds along an open direction is ignored."""
    corners = [*positions.min(0).tolist(), *positions.max(0).tolist()] if len(positions) else [0.0] * 6
    if not all(abs(x) <= MAX_COORDINATE for x in corners):
        finite = np.isfinite(positions).all(1)
        if not finite.all():
            raise ValueError(f"the positions of atoms {np.flatnonzero(~finite)} are not finite")
        far = np.flatnonzero(np.abs(positions).max(1) > MAX_COORDINATE)
        raise ValueError(f"atoms {far} are more than {MAX_COORDINATE:g} Å from the origin, which is the limit")
    if not math.isfinite(sum(cell.ravel().tolist())):
        raise ValueError("the cell is not finite")
    volume = math.prod(high - low + _ATOM_SIZE for low, high in zip(corners, corners[3:]))
    box = _search_box(cell, periodic) if any(periodic) else np.eye(3)
    if any(periodic) and len(positions):
        thickness = math.prod(np.ptp(positions @ box[axis]) + _ATOM_SIZE for axis in range(3) if not periodic[axis])
        volume = min(volume, volume_of(box) * thickness)
    if len(positions) > MAX_DENSITY * volume:
        raise ValueError(
            f"the structure has {len(positions) / volume:.3g} atoms in each Å³, and the limit is {MAX_DENSITY:g}. "
            "Are its positions and its cell in Å?"
        )
    return box


def _search_box(cell: np.ndarray, periodic: Sequence[bool]) -> np.ndarray:
    """Return a basis of the same lattice that is not thin, with unit normals along the open directions."""
    # What follows costs as much as a small structure's search, and the usual cells need none of it.
    a, b, c = (math.hypot(*vector) for vector in cell.tolist())
    if all(periodic) and volume_of(cell) > MIN_PERIOD * max(a * b, b * c, c * a):
        return cell.copy()
    flags = np.array(periodic)
    if np.linalg.matrix_rank(cell[flags]) < flags.sum():
        raise ValueError(f"pbc is {list(periodic)}, but the cell lacks a vector for each periodic direction")
    box = Cell(cell * flags[:, None]).complete()
    if np.linalg.norm(box.reciprocal()[flags], axis=1).max() > 1 / MIN_PERIOD:
        box = Cell(minkowski_reduce(box, flags)[0])
        if (shortest := box.lengths()[flags].min()) < MIN_PERIOD:
            raise ValueError(
                f"the cell is nearly flat: each atom is {shortest:.3g} Å from its own image, and the limit on that "
                f"density is {MIN_PERIOD:g} Å"
            )
    return box.array
