"""The graph that a rank builds from its domain and ghost shell."""

import numpy as np
from ase import Atoms
from ase.neighborlist import neighbor_list
from hypothesis import given
from hypothesis import strategies as st

from equi_export.structures.shell import Shell


def passed_messages(values, centres, neighbours, layers):
    for _ in range(layers):
        values = np.sin(values + np.bincount(centres, values[neighbours], len(values)))
    return values


@given(st.integers(0, 10**6), st.integers(1, 3), st.sampled_from([0.0, 0.2, 0.5, 1.0]), st.sampled_from([3.0, 14.0]))
def test_owned_atoms_get_the_features_that_they_have_in_the_whole_cell(seed, layers, share, length):
    generator, cutoff = np.random.default_rng(seed), 1.5
    atoms = Atoms("H30", generator.random((30, 3)) * [length, 2, 2], cell=[length, 9, 9], pbc=(True, False, False))
    values = generator.normal(size=30)
    expected = passed_messages(values, *neighbor_list("ij", atoms, cutoff), layers)

    tags = np.tile(np.arange(30), 5)
    images = atoms.positions[tags] + np.repeat([0, -2, -1, 1, 2], 30)[:, None] * atoms.cell[0]
    outside = np.maximum(-images[:, 0], images[:, 0] - share * length)
    held = np.argsort(outside, kind="stable")[: (outside < layers * cutoff).sum()]
    owned = int((outside < 0).sum())
    shell, positions, tags = Shell(cutoff, layers, 0.4), images[held], tags[held]
    for shaken in (0.5, 0.1):  # lists from elsewhere are dropped, and lists from nearby are used again
        shell.graph(positions + generator.uniform(-shaken, shaken, positions.shape), tags, owned)
        graph = shell.graph(positions, tags, owned)
        found = passed_messages(values[tags[graph.atoms]], *graph.edge_index, layers)
        np.testing.assert_allclose(found[:owned], expected[tags[:owned]], atol=1e-12)
        np.testing.assert_array_equal(
            graph.vectors, positions[graph.ends] - positions[graph.atoms[graph.edge_index[0]]]
        )
        assert len(set(tags[graph.atoms])) == len(graph.atoms)
        assert layers > 1 or (graph.edge_index[0] < owned).all()
