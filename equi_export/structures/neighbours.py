"""The edges of a structure."""

import numpy as np
import vesin
from ase import Atoms

from equi_export.structures.limits import checked_box

# Their vectors then stay in the cache, and those of the whole list never exist in float64.
_PAIRS_AT_A_TIME = 2**13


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
        self.builds = 0

    def update(self, atoms: Atoms) -> np.ndarray:
        """Make `pairs` and `images` hold every edge of `atoms`. Returns the cell that the images count in."""
        box = _checked_box(atoms)
        if self._is_stale(atoms, box):
            self._build(atoms, box)
        return box

    def edges(self, atoms: Atoms, dtype: str = "float64") -> tuple[np.ndarray, np.ndarray]:
        box = self.update(atoms)
        parts = [slice(start, start + _PAIRS_AT_A_TIME) for start in range(0, len(self.images) or 1, _PAIRS_AT_A_TIME)]
        pairs, vectors = zip(*(self._within_cutoff(part, atoms.positions, box, dtype) for part in parts))
        return np.concatenate(pairs, axis=1, dtype=np.int64), np.concatenate(vectors)

    def _within_cutoff(self, part: slice, positions: np.ndarray, box: np.ndarray, dtype: str) -> tuple[np.ndarray, ...]:
        pairs = self.pairs[:, part]
        vectors = positions.take(pairs[1], 0)
        vectors -= positions.take(pairs[0], 0)
        if any(self.pbc):
            vectors += self.images[part].astype(np.float64) @ box
        squares = np.square(vectors) @ np.ones(3)
        if not squares.all():
            raise _same_position(*pairs[:, squares.argmin()])
        kept = np.flatnonzero(squares < self.cutoff**2)
        return pairs.take(kept, 1), vectors.astype(dtype, copy=False).take(kept, 0)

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
        search = _search(atoms, self.cutoff + self.skin)  # it must stay alive, as in `edges_once`
        if len(atoms):
            pairs, images = search.compute(atoms.positions, box, atoms.pbc, "PS", copy=False)
        # Narrow integers, since the list would otherwise take a third as much memory as a package's whole call.
        is_near = images.min(initial=0) >= -128 and images.max(initial=0) < 128
        self.pairs, self.images = pairs.T.astype(np.int32, order="C"), images.astype(np.int8 if is_near else np.int32)
        self.positions, self.box, self.pbc = atoms.positions.copy(), box, atoms.pbc.tolist()
        self.builds += 1
