"""The edges of a structure."""

import numpy as np
import vesin
from ase import Atoms

from equi_export.structures.limits import checked_box


def edges_once(atoms: Atoms, cutoff: float, dtype: str) -> tuple[np.ndarray, np.ndarray]:
    """The edge index and edge vectors of a structure that will not be seen again, so that no list is kept."""
    box = _checked_box(atoms)
    if not len(atoms):
        return np.zeros((2, 0), np.int64), np.zeros((0, 3), dtype)
    search = _search(atoms, cutoff)  # it must stay alive, because the arrays below are views of its memory
    pairs, vectors = search.compute(atoms.positions, box, atoms.pbc, "PD", copy=False)
    if not (squares := np.square(vectors) @ np.ones(3)).all():
        raise _same_position(*pairs[squares.argmin()])
    return pairs.T.astype(np.int64, order="C"), vectors.astype(dtype)


def _search(atoms: Atoms, cutoff: float) -> vesin.NeighborList:
    threads = 1 if len(atoms) < 200 else 0  # 0 is all of them, and waking those takes longer than a small search
    return vesin.NeighborList(cutoff=cutoff, full_list=True, sorted=True, n_threads=threads)


def _same_position(first: int, second: int) -> ValueError:
    return ValueError(f"atoms {first} and {second} are at the same position")


def _checked_box(atoms: Atoms) -> np.ndarray:
    return checked_box(atoms.positions, atoms.cell.array, atoms.pbc.tolist())


class NeighbourList:
    """The pairs within the cutoff, picked from a wider list that is rebuilt only when it may miss one."""

    def __init__(self, cutoff: float, skin: float) -> None:
        self.cutoff, self.skin = cutoff, skin
        self.builds, self.shifted_by = 0, np.eye(3)

    def update(self, atoms: Atoms) -> np.ndarray:
        """Make `pairs` and `images` hold every edge of `atoms`. Returns the cell that the images count in."""
        box = _checked_box(atoms)
        if self._is_stale(atoms, box):
            self._build(atoms, box)
        return box

    def edges(self, atoms: Atoms, dtype: str = "float64") -> tuple[np.ndarray, np.ndarray]:
        box = self.update(atoms)
        if not np.array_equal(box, self.shifted_by):
            self.shifts, self.shifted_by = self.images @ box, box
        vectors = atoms.positions.take(self.pairs[1], 0)
        vectors -= atoms.positions.take(self.pairs[0], 0)
        vectors += self.shifts
        squares = np.square(vectors) @ np.ones(3)
        if not squares.all():
            raise _same_position(*self.pairs[:, squares.argmin()])
        kept = np.flatnonzero(squares < self.cutoff**2)
        return self.pairs.take(kept, 1), vectors.astype(dtype, copy=False).take(kept, 0)

    def _is_stale(self, atoms: Atoms, box: np.ndarray) -> bool:
        if not self.builds or len(self.positions) != len(atoms) or self.pbc != atoms.pbc.tolist():
            return True
        listed, positions = self.cutoff + self.skin, self.positions
        # An unlisted pair has been scaled by the cell's strain, and its two atoms have moved on top of that.
        if not np.array_equal(box, self.box):
            deformation = np.linalg.solve(self.box, box)
            listed, positions = listed * np.linalg.svd(deformation, compute_uv=False)[-1], positions @ deformation
        moved = np.sqrt((np.square(atoms.positions - positions) @ np.ones(3)).max(initial=0))
        return bool(listed - 2 * moved < self.cutoff)

    def _build(self, atoms: Atoms, box: np.ndarray) -> None:
        pairs, images = np.zeros((0, 2)), np.zeros((0, 3))
        if len(atoms):
            pairs, images = _search(atoms, self.cutoff + self.skin).compute(atoms.positions, box, atoms.pbc, "PS")
        self.pairs, self.images = np.ascontiguousarray(pairs.T, dtype=np.int64), images.astype(np.float64)
        self.shifts, self.shifted_by = self.images @ box, box
        self.positions, self.box, self.pbc = atoms.positions.copy(), box, atoms.pbc.tolist()
        self.builds += 1
