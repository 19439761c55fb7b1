"""Convolutions and the ops around them, run for a tile of atoms at a time. No package is compiled."""

import functools

import pytest
import torch
from hypothesis import assume, example, given
from hypothesis import strategies as st

import equi_export
from equi_export.compiler.indexing.spellings import rows_of
from equi_export.compiler.tiling.programs import tile_convolutions
from equi_export.compiler.tracing.rewrites import simplify
from equi_export.kernels.tiles import PROGRAMS, run_in_tiles
from tests.nn.layer_cases import convolution
from tests.own_convolutions import OwnPotential
from tests.support import assert_matches, subject_of
from tests.workloads import mace_model


class ByElement(OwnPotential):
    """The first linear layer has a matrix for each element, and a tile may hold several.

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


MODELS = {
    "own": lambda: ByElement().double(),
    "mace": lambda: mace_model("mpa0", "8x0e+8x1o", OwnPotential.elements, max_ell=2, correlation=2, radial_MLP=[8]),
}


@functools.cache
def tiled(name, tabulate):
    model = MODELS[name]()
    with equi_export.backend("cpp"), torch.no_grad():
        subject = subject_of(model, tabulate=tabulate)
        module = subject.trace()[0].graph
        simplify(module)
        tile_convolutions(module)
    return subject, module


def programs(module):
    return module.graph.find_nodes(op="call_function", target=torch.ops.equi_export.run_in_tiles.default)


def widths(module, rows):
    values = [node.meta["val"] for node in module.graph.nodes if rows_of(node)]
    return [x.shape[1] for x in values if torch.is_tensor(x) and x.ndim == 2 and str(x.shape[0]) == str(rows)]


def sizes(module):
    """The edges, and the atoms that are computed."""
    _, _, vectors, owned = module.graph.find_nodes(op="placeholder")
    return vectors.meta["val"].shape[0], owned.meta["val"].shape[0]


def test_no_array_has_the_messages_of_all_atoms_or_their_gradients():
    subject, module = tiled("own", True)
    assert len(programs(module)) == 4
    messages = {one.irreps_out.dim for one in subject.reference.model.convolutions}
    assert not messages & set(widths(module, sizes(module)[1]))


@pytest.mark.slow
def test_the_last_layer_of_a_mace_runs_forward_and_backward_on_each_tile():
    _, module = tiled("mace", True)
    assert len(programs(module)) == 3
    assert [width for width in widths(module, sizes(module)[1]) if width > 32] == [72]  # the first contraction's input


@pytest.mark.slow
def test_no_array_has_the_harmonics_of_all_edges_or_their_gradients():
    _, module = tiled("mace", True)
    assert max(widths(module, sizes(module)[0])) == 3


def test_a_program_refuses_an_index_or_a_tensor_that_does_not_fit():
    _, module = tiled("own", True)
    name, nodes, *_ = programs(module)[0].args
    receivers, examples = PROGRAMS[name].receivers, [node.meta["val"] for node in nodes]
    zeros = [torch.zeros([n if isinstance(n, int) else 5 for n in x.shape], dtype=x.dtype) for x in examples]
    inputs = [getattr(module, node.target) if node.op == "get_attr" else x for node, x in zip(nodes, zeros)]
    rows = [5] * len(PROGRAMS[name].output_sizes)
    assert len(run_in_tiles(name, inputs, 5, 5, rows)[0]) == 5
    with pytest.raises(RuntimeError, match="has the wrong size"):
        run_in_tiles(name, inputs, 6, 5, rows)
    inputs[receivers][3] = 5
    with pytest.raises(IndexError, match="entry 3 is 5, and there are 5 rows"):
        run_in_tiles(name, inputs, 5, 5, rows)


@pytest.mark.parametrize(
    ("name", "tabulate"),
    [("own", False), ("own", True), pytest.param("mace", True, marks=[pytest.mark.sanitized, pytest.mark.slow])],
)
@given(atoms=st.integers(1, 130), edges=st.integers(0, 2500), threads=st.integers(1, 5), seed=st.integers(0, 9))
@example(atoms=1, edges=0, threads=2, seed=0)
@example(atoms=3, edges=0, threads=2, seed=0)
@example(atoms=2, edges=2500, threads=5, seed=0)
@example(atoms=130, edges=2500, threads=2, seed=0)
def test_tiles_match_for_any_edges_and_threads(name, tabulate, atoms, edges, threads, seed):
    assume(atoms > 1 or not edges or name == "own")  # a lone MACE atom's force is 0, so its reference is only rounding
    subject, module = tiled(name, tabulate)
    torch.manual_seed(seed)
    torch.set_num_threads(threads)
    numbers = torch.tensor(OwnPotential.elements)[
        torch.randint(3, (atoms,)).sort()[0] if seed % 2 else torch.randint(3, (atoms,))
    ]
    ends = (atoms * torch.rand(2, edges) ** 3).long()  # which leaves some atoms with no edge
    inputs = (numbers, ends, 2.5 * torch.randn(edges, 3, dtype=torch.float64), torch.ones(atoms, dtype=torch.bool))
    assert_matches(module(*inputs), list(subject.reference(*inputs).values()), 1e-5 if tabulate else 1e-10)


class AroundAConvolution(torch.nn.Module):
    """Has each kind of operand that a formula takes, and reads its messages both in the tile and at neighbours."""

    def __init__(self):
        super().__init__()
        self.harmonics = equi_export.SphericalHarmonics([0, 1, 2])
        self.product = convolution(equi_export, "3x0e+3x1o", "0e+1o+2e")
        self.bias = torch.nn.Parameter(torch.randn(self.product.irreps_out.dim))

    def forward(self, x, vectors, weights, senders, receivers):
        messages = self.product(x, self.harmonics(vectors), weights, senders, None, receivers, x.shape[0])
        hidden = torch.nn.functional.silu(messages - self.bias) / (2 + (messages * messages).sum(1, keepdim=True))
        return -hidden * x.mean(), hidden + messages.roll(1, 0), messages[senders]


class OfOtherEdges(AroundAConvolution):
    """Each edge takes the harmonics of another, which may lie in any tile."""

    def forward(self, x, vectors, weights, senders, receivers):
        others = torch.arange(vectors.shape[0]).flip(0)
        return torch.nn.functional.silu(
            self.product(x, self.harmonics(vectors), weights, senders, others, receivers, x.shape[0])
        )


@pytest.mark.parametrize("kind", [AroundAConvolution, OfOtherEdges])
def test_the_ops_around_a_convolution_of_any_module_join_it(kind, float64):
    model = kind().requires_grad_(False)
    ends = torch.randint(40, (2, 300))
    inputs = (torch.randn(40, 12), torch.randn(300, 3), torch.randn(300, model.product.weight_numel), *ends)
    with equi_export.backend("cpp"):
        module = subject_of(model, inputs).trace()[0].graph
    simplify(module)
    tile_convolutions(module)
    assert len(programs(module)) == 1
    assert "silu" not in module.code and "sum" not in module.code
    with equi_export.backend("aten"):
        assert_matches(module(*inputs), model(*inputs))
