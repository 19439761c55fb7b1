"""The part of a domain and its ghost shell that the owned atoms' energies depend on."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial import cKDTree


class ShellGraph(NamedTuple):
    atoms: np.ndarray  # that are its nodes; the owned ones come first
    edge_index: np.ndarray  # into those
    ends: np.ndarray  # the very image that each edge ends on
    vectors: np.ndarray


class Shell:
    """Finds an atom's neighbours when first needed, and keeps them until some atom has moved by half the skin."""

    def __init__(self, cutoff: float, layers: int, skin: float) -> None:
        self.cutoff, self.layers, self.skin = cutoff, layers, skin
        self._start(np.zeros((0, 3)))

    def _start(self, positions: np.ndarray) -> None:
        self.tree = cKDTree(positions, copy_data=True, balanced_tree=False)
        self.first, self.count = np.full((2, len(positions)), -1)
        self.candidates = np.zeros(0, dtype=np.int64)

    def _candidates(self, atoms: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if len(new := atoms[self.count[atoms] < 0]):
            near = cKDTree(self.tree.data[new]).sparse_distance_matrix(
                self.tree, self.cutoff + self.skin, output_type="ndarray"
            )
            near = near[new[near["i"]] != near["j"]]
            self.count[new] = np.bincount(near["i"], minlength=len(new))
            self.first[new] = len(self.candidates) + np.cumsum(self.count[new]) - self.count[new]
            self.candidates = np.concatenate([self.candidates, near["j"][np.argsort(near["i"], kind="stable")]])
        counts = self.count[atoms]
        places = np.repeat(self.first[atoms] - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())
        return np.repeat(atoms, counts), self.candidates[places]

    def graph(self, positions: np.ndarray, tags: np.ndarray, owned: int) -> ShellGraph:
        """The first `owned` atoms are owned. An edge is kept only if a message along it can reach one.

        Periodic images share a tag and have the same features, so the one that is fewest passes away
        stands for them all: a single rank computes nothing for its ghosts.
        """
        if not np.isfinite(positions).all():
            raise ValueError("some positions are not finite")
        old = self.tree.data
        if len(old) != len(positions) or np.square(positions - old).sum(1).max(initial=0) > (self.skin / 2) ** 2:
            self._start(positions)
        _, identity = np.unique(tags, return_inverse=True)
        node = np.full(len(tags), -1)  # by identity
        atoms, edges = [np.arange(owned)], []
        node[identity[:owned]] = atoms[0]
        for _ in range(self.layers):
            centres, ends = self._candidates(atoms[-1])
            vectors = positions.take(ends, 0) - positions.take(centres, 0)
            inside = np.flatnonzero(np.einsum("ij,ij->i", vectors, vectors) < self.cutoff**2)
            edges.append((centres[inside], ends := ends[inside], vectors.take(inside, 0)))
            image = np.full(len(tags), -1)
            image[identity[ends]] = ends
            front = np.sort(image[(image >= 0) & (node < 0)])
            node[identity[front]] = sum(map(len, atoms)) + np.arange(len(front))
            atoms.append(front)
        centres, ends, vectors = map(np.concatenate, zip(*edges))
        return ShellGraph(np.concatenate(atoms), node[identity][np.stack([centres, ends])], ends, vectors)
