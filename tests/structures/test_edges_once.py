"""The edges of a structure that is seen only once, against ASE's own neighbour list."""

import numpy as np
import pytest
from ase import Atoms
from ase.neighborlist import neighbor_list
from hypothesis import given, settings
from hypothesis import strategies as st

from equi_export.structures.limits import volume_of
from equi_export.structures.neighbours import edges_once


def in_order(centres, neighbours, vectors):
    rows = np.column_stack([centres, neighbours, vectors])
    return rows[np.lexsort(rows.round(6).T)]


@settings(max_examples=40)
@given(st.integers(0, 2**32 - 1), st.integers(1, 12), st.lists(st.booleans(), min_size=3, max_size=3))
def test_any_cell_and_periodicity(seed, count, pbc):
    rng = np.random.default_rng(seed)
    cell = np.diag(rng.choice([-1, 1], 3) * rng.uniform(2.5, 6, 3)) + rng.normal(0, 0.4, (3, 3))
    atoms = Atoms(f"H{count}", rng.normal(0, 4, (count, 3)), cell=cell, pbc=pbc)
    edge_index, vectors = edges_once(atoms, 4.5, "float64")
    assert in_order(*edge_index, vectors) == pytest.approx(in_order(*neighbor_list("ijD", atoms, 4.5)), abs=1e-10)
    assert volume_of(cell) == pytest.approx(atoms.get_volume())
