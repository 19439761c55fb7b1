"""Geometries that are refused before a neighbour search, and odd ones that are not."""

import numpy as np
import pytest
from ase import Atoms
from ase.build import bulk
from hypothesis import given
from hypothesis import strategies as st

from equi_export.structures.neighbours import NeighbourList, edges_once
from tests.workloads import perovskite

SEARCHES = [lambda atoms: edges_once(atoms, 6.0, "float64"), lambda atoms: NeighbourList(6.0, 0.5).edges(atoms)]


def changed(positions=1.0, cell=1.0, pbc=True, shift=0.0):
    atoms = perovskite(2)
    atoms.positions *= positions
    atoms.cell *= cell
    atoms.pbc = pbc
    atoms.positions[7, 0] += shift
    return atoms


@pytest.mark.parametrize("search", SEARCHES)
@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (changed(0.1, 0.1), "84 atoms in each Å³.*in Å"),
        (changed(0.1), "atoms in each Å³"),
        (changed(0.1, 0.1, False), "atoms in each Å³"),
        (changed(1, 0.05, [True, True, False]), "atoms in each Å³"),
        (changed(cell=np.array([[1], [1], [1e-4]])), "nearly flat"),
        (Atoms("H", cell=[(90, 0, 0), (0, 90, 0), (90, 90, 0.01)], pbc=True), "nearly flat: each atom is 0.01 Å"),
        (Atoms("H", cell=[0.01, 0, 0], pbc=[True, False, False]), "nearly flat"),
        (changed(shift=2e9 * 7.81), r"atoms \[7\] are more than 1e\+07 Å"),
    ],
)
def test_what_is_no_matter_is_refused(atoms, message, search):
    with pytest.raises(ValueError, match=message):
        search(atoms)


@pytest.mark.parametrize("search", SEARCHES)
def test_the_densest_hydrogen_is_computed(search):
    atoms = bulk("H", "fcc", a=(4 / 3) ** (1 / 3))  # three atoms in each Å³
    assert search(atoms)[0].shape[1] == pytest.approx(3 * 4 / 3 * np.pi * 6**3, rel=0.05)


@pytest.mark.parametrize("search", SEARCHES)
@given(st.integers(-300, 300), st.integers(-300, 300), st.integers(-(10**5), 10**5), st.booleans())
def test_a_sheared_basis_or_a_distant_image_gives_the_same_edges(search, first, second, cells_away, is_slab):
    plain = changed(pbc=[True, True, not is_slab])
    odd = changed(pbc=plain.pbc, shift=cells_away * plain.cell[0, 0])
    odd.cell = np.array([[1, first, 0], [0, 1, 0], [0, second * (not is_slab), 1]]) @ plain.cell
    ours, theirs = (np.sort(np.linalg.norm(search(atoms)[1], axis=1)) for atoms in (odd, plain))
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-8)
