"""A crystal from the part of it that a file lists."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from vesin import ase_neighbor_list

# In Å. Copies nearer than the first are one atom on a symmetry element. No two atoms are nearer than the second.
_SAME_SITE, _OVERLAP = 0.05, 0.7


def filled_cell(atoms: Atoms, operations: Sequence[np.ndarray], group: str) -> Atoms:
    """`atoms`, followed by their copies under each operation, which is a Cartesian 3 × 4 matrix."""
    if not operations:
        return atoms
    count = len(atoms)
    crystal = atoms[np.tile(np.arange(count), len(operations) + 1)]
    crystal.positions[count:] = np.concatenate([atoms.positions @ one[:, :3].T + one[:, 3] for one in operations])
    first, second, distances = ase_neighbor_list("ijd", crystal, _OVERLAP)
    of_two_copies = first // count < second // count
    first, second, distances = first[of_two_copies], second[of_two_copies], distances[of_two_copies]
    for pair in np.flatnonzero((distances > _SAME_SITE) | (crystal.numbers[first] != crystal.numbers[second])):
        raise ValueError(
            f"its space group {group} puts a copy of atom {second[pair] % count + 1} at {distances[pair]:.2f} Å from "
            f"atom {first[pair] % count + 1}: write P 1 if the file lists every atom of the cell"
        )
    # An atom on a symmetry element is listed with a share of itself, which its copies make whole.
    occupancy = crystal.arrays["occupancy"]
    shares = occupancy * (1 + np.bincount(first, minlength=len(crystal)))
    occupancy[np.abs(shares - 1) < 0.03] = 1
    return crystal[np.setdiff1d(np.arange(len(crystal)), second)]
