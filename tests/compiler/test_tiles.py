"""A convolution and its linear layer, run for a tile of receivers at a time. No package is compiled."""

import functools

import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st

import equi_export
from equi_export.compiler.indexing.spellings import rows_of
from equi_export.compiler.passes.tiles import tile_messages
from equi_export.compiler.tracing.rewrites import simplify
from tests.own_convolutions import OwnPotential
from tests.support import assert_matches, subject_of


class ByElement(OwnPotential):
    """The first linear layer has a matrix for each element, so that a tile has to keep to one.

    A gate cuts the result of the second into pieces, which have to come from one product.
    """

    def __init__(self):
        super().__init__(channels=16)
        irreps = self.linears[0].irreps_in, self.linears[0].irreps_out
        self.by_element = equi_export.Linear(*irreps, layout="ir_mul", weight_classes=len(self.elements))

    def mix(self, layer, messages, species):
        if not layer:
            return self.by_element(messages, weight_indices=species)
        gates, vectors = self.linears[layer](messages).split([16, 48], 1)
        return gates.sigmoid().repeat(1, 3) * vectors


@functools.cache
def tiled(tabulate):
    with equi_export.backend("cpp"), torch.no_grad():
        subject = subject_of(ByElement().double(), tabulate=tabulate)
        module = subject.trace()[0].graph
        simplify(module)
        tile_messages(module)
    return subject, module


def test_no_array_has_the_messages_of_all_atoms_or_their_gradients():
    subject, module = tiled(True)
    ours = module.graph.find_nodes(op="call_function", target=torch.ops.equi_export.cpp_polynomial_in_tiles.default)
    assert len(ours) == 4
    messages = {one.irreps_out.dim for one in subject.reference.model.convolutions}
    values = [node.meta["val"] for node in module.graph.nodes if rows_of(node)]
    assert not messages & {x.shape[-1] for x in values if torch.is_tensor(x) and x.ndim > 1}


@pytest.mark.sanitized
@pytest.mark.parametrize("tabulate", [False, True])
@given(atoms=st.integers(1, 130), edges=st.integers(0, 2500), threads=st.integers(1, 5), seed=st.integers(0, 9))
@example(atoms=3, edges=0, threads=2, seed=0)
@example(atoms=2, edges=2500, threads=5, seed=0)
@example(atoms=130, edges=2500, threads=2, seed=0)
def test_tiles_match_for_any_edges_and_threads(tabulate, atoms, edges, threads, seed):
    subject, module = tiled(tabulate)
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    numbers = torch.tensor(OwnPotential.elements)[
        torch.randint(3, (atoms,)).sort()[0] if seed % 2 else torch.randint(3, (atoms,))
    ]
    ends = (atoms * torch.rand(2, edges) ** 3).long()  # which leaves some atoms with no edge
    inputs = (numbers, ends, 2.5 * torch.randn(edges, 3, dtype=torch.float64), torch.ones(atoms, dtype=torch.bool))
    assert_matches(module(*inputs), list(subject.reference(*inputs).values()), 1e-5 if tabulate else 1e-10)
