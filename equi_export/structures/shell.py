"""The part of a domain and its ghost shell that the owned atoms' energies depend on."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np


class Neighbours(NamedTuple):
    """A full neighbour list. The pairs of `centres[0]` come first, then those of `centres[1]`, and so on."""

    centres: np.ndarray
    counts: np.ndarray
    ends: np.ndarray


def reachable_graph(
    neighbours: Neighbours, tags: np.ndarray, owned: int, layers: int
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The atoms that are nodes, the pairs that are edges, and the edges' index into those nodes.

    Atoms below `owned` are owned, and come first. An edge is kept only if a message along it can reach
    one within `layers` passes. Periodic images share a tag and have the same features, so the one
    that is fewest passes away stands for them all: a single rank computes nothing for its ghosts.
    """
    first, count = np.zeros((2, len(tags)), dtype=np.int64)
    first[neighbours.centres] = np.cumsum(neighbours.counts, dtype=np.int64) - neighbours.counts
    count[neighbours.centres] = neighbours.counts
    _, identity = np.unique(tags, return_inverse=True)
    node = np.full(len(tags), -1)  # by identity

    front = np.arange(owned)
    node[identity[front]] = front
    atoms, pairs, centres = [front], [], []
    for _ in range(layers):
        lengths = count[front]
        pairs.append(np.repeat(first[front] - (np.cumsum(lengths) - lengths), lengths) + np.arange(lengths.sum()))
        centres.append(np.repeat(node[identity[front]], lengths))
        ends = neighbours.ends[pairs[-1]]
        image = np.full(len(tags), -1)
        image[identity[ends]] = ends
        front = image[(image >= 0) & (node < 0)]
        node[identity[front]] = sum(map(len, atoms)) + np.arange(len(front))
        atoms.append(front)
    kept = np.concatenate(pairs)
    return np.concatenate(atoms), kept, np.stack([np.concatenate(centres), node[identity[neighbours.ends[kept]]]])
