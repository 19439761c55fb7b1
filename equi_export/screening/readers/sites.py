"""One whole atom on each site of a crystal. A file that has anything else stands for many structures, not for one."""

from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.geometry import get_distances
from vesin import ase_neighbor_list

# In Å. Copies nearer than the first are one atom on a symmetry element. No two atoms are nearer than the second.
_SAME_SITE, _OVERLAP = 0.05, 0.7


def check_ordered(atoms: Atoms) -> None:
    """Refuse partly occupied sites, for which ASE puts in a whole atom of the commonest element."""
    sites = atoms.info.get("occupancy")
    for site in sites.values() if isinstance(sites, dict) else ():
        if isinstance(site, dict) and (len(site) > 1 or any(abs(share - 1) > 1e-3 for share in site.values())):
            shares = " and ".join(f"{symbol} {share:g}" for symbol, share in site.items())
            raise ValueError(f"a site has the occupancy {shares}: order the structure, with whole atoms")
    # Simulation programs write an occupancy of 0 into PDB files for want of one.
    column = atoms.arrays.get("occupancy")
    if column is not None and column.dtype.kind == "f":
        for atom in np.flatnonzero((column > 0) & (column < 0.999)):
            raise ValueError(f"atom {atom + 1} has the occupancy {column[atom]:g}: keep one whole atom on each site")


def check_merged_sites(sites: Atoms, crystal: Atoms) -> None:
    """Of two sites that symmetry maps onto each other, ASE keeps the first, even if their elements differ."""
    if "spacegroup_kinds" not in crystal.arrays:
        return
    for i in set(range(len(sites))) - set(crystal.arrays["spacegroup_kinds"].tolist()):
        nearest = get_distances(sites.positions[i], crystal.positions, crystal.cell, True)[1].argmin()
        if crystal.numbers[nearest] != sites.numbers[i]:
            raise ValueError(f"{crystal.symbols[nearest]} and {sites.symbols[i]} share a site: order the structure")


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
