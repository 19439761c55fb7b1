"""Finding gather, product and sum in a traced graph, however a model spells them. Nothing here is compiled."""

import pytest
import torch

import equi_export
from equi_export.compiler.indexing.convolutions import fuse_traced_convolutions
from equi_export.compiler.indexing.spellings import rows_of
from equi_export.compiler.passes.unfused import measure_unfused_work
from equi_export.compiler.tracing.rewrites import simplify
from tests.own_convolutions import SUMS, OwnPotential, WithForces
from tests.support import (
    DEVICE,
    assert_matches,
    frozen_subject,
    fused_convolutions,
    graph,
    irreps,
    subject_of,
    to_device,
)
from tests.workloads import perovskite

SPELLINGS = [
    ("ir_mul", "x[senders]", "index_add"),
    ("mul_ir", "index_select", "scatter_add"),
    ("e3nn", "x[senders]", "scatter_reduce"),
    ("e3nn", "gather", "index_put"),
]


def traced(model, example, backend="cpp"):
    with equi_export.backend(backend), torch.no_grad():
        found = subject_of(model, example).trace()[0]
        simplify(found.graph)
        fuse_traced_convolutions(found.graph)
    return found


def kernels(module):
    ours = torch.ops.equi_export
    return [
        node
        for node in module.graph.nodes
        if node.target in (ours.cpp_polynomial.default, ours.triton_polynomial.default)
    ]


def widest_of_an_edge(module, edge_input):
    edges = rows_of(module.graph.find_nodes(op="placeholder")[edge_input])
    values = [node.meta["val"] for node in module.graph.nodes if rows_of(node) == edges]
    return max(x.shape[1:].numel() for x in values if torch.is_tensor(x))


def own_inputs(atoms):
    numbers, (centres, neighbours), vectors, _ = graph(atoms, OwnPotential.cutoff)
    return (
        torch.searchsorted(torch.tensor(OwnPotential.elements), numbers),
        centres.clone(),
        neighbours.clone(),
        vectors,
    )


@pytest.mark.parametrize("spelling", SPELLINGS, ids="-".join)
def test_a_potential_gets_the_kernels_of_one_that_passes_its_indices(spelling):
    model = OwnPotential(*spelling).double()
    subject, manifest = frozen_subject(model, tabulate=True)
    assert fused_convolutions(subject) == 2
    assert len(manifest["exchanges"]) == 1
    inputs = graph(perovskite(1), model.cutoff)
    assert_matches(subject.module(*inputs), subject.reference(*inputs), 1e-5)


@pytest.mark.parametrize("spelling", SPELLINGS, ids="-".join)
def test_a_module_that_takes_its_own_derivative_has_no_message_of_an_edge(spelling):
    model = WithForces(OwnPotential(*spelling, channels=8)).double()
    module = traced(model, own_inputs(perovskite(1))).graph
    assert sum(len(node.args[3]) == 2 for node in kernels(module)) == 4
    assert widest_of_an_edge(module, 3) < model.potential.convolutions[0].irreps_out.dim
    inputs = own_inputs(perovskite((2, 1, 1)))
    with equi_export.backend("aten"):
        assert_matches(module(*inputs), model(*inputs))


class Around(torch.nn.Module):
    """One product, and whatever `use` does around it."""

    def __init__(self, use):
        super().__init__()
        features, harmonics = irreps("4x0e+4x1o"), irreps("0e+1o")
        self.use = use
        self.product = equi_export.ChannelWiseTensorProduct(features, harmonics, layout="mul_ir", shared_weights=False)

    def forward(self, x, y, w, i, j):
        return self.use(lambda features: self.product(features, y, w), x, y, i, j)

    def inputs(self, atoms, edges, lowest=0):
        floats = [torch.randn(*shape, dtype=torch.float64) for shape in ((atoms, 16), (edges, 4), (edges, 24))]
        return *floats, *(torch.randint(lowest, atoms, (edges,)) for _ in range(2))


def total(messages, i, x):
    return SUMS["index_add"](messages, i, x.shape[0])


def _also_returned(tp, x, y, i, j):
    messages = tp(x[j])
    return total(messages, i, x), messages


def _some_columns(tp, x, y, i, j):
    messages = tp(x[j])
    return messages.new_zeros(x.shape[0], messages.shape[1]).scatter_add(0, i[:, None], messages)


def _largest(tp, x, y, i, j):
    messages = tp(x[j])
    return total(messages * 0, i, x).scatter_reduce(0, i[:, None].expand_as(messages), messages, "amax")


def _index_from_the_messages(tp, x, y, i, j):
    messages = tp(x[j])
    return total(messages, torch.where(messages[:, 0] > 0, i, j), x)


# Each with whether the kernel gathers, and whether it sums.
USES = {
    "constant factors": (lambda tp, x, y, i, j: total(-tp(2 * x[j]) / 7, i, x), True, True),
    "an envelope": (lambda tp, x, y, i, j: total(y[:, :1].cos() * tp(x[j]) * y[:, 1:2], i, x), True, True),
    "onto other values": (lambda tp, x, y, i, j: x[:, :1].repeat(1, 64).index_add(0, i, tp(x[j])), True, True),
    "beside other values": (lambda tp, x, y, i, j: total(torch.cat([y, tp(x[j])], 1), i, x), True, True),
    "32-bit indices": (lambda tp, x, y, i, j: total(tp(x[j.int()]), i.int(), x), True, True),
    "one index for both": (lambda tp, x, y, i, j: total(tp(x[i]), i, x), True, True),
    "both ends": (lambda tp, x, y, i, j: total(tp(x[j] + x[i]), i, x), False, True),
    "a function of the features": (lambda tp, x, y, i, j: total(tp(x[j] * y[:, :1]), i, x), False, True),
    "a function of the messages": (lambda tp, x, y, i, j: total(tp(x[j]).tanh(), i, x), True, False),
    "a shift of the messages": (lambda tp, x, y, i, j: total(tp(x[j]) + 1, i, x), True, False),
    "padding with ones": (lambda tp, x, y, i, j: total(torch.constant_pad_nd(tp(x[j]), (0, 1), 1), i, x), True, False),
    "the edges in another order": (lambda tp, x, y, i, j: total(tp(x[j].flip(0)).roll(1, 0), i, x), False, False),
    "messages that are also returned": (_also_returned, True, False),
    "an index for the first column alone": (_some_columns, True, False),
    "the largest message": (_largest, True, False),
    "an index from the messages": (_index_from_the_messages, True, False),
}


@pytest.mark.parametrize("name", USES)
def test_only_what_commutes_with_the_gather_and_the_sum_is_moved(name):
    use, gathers, sums = USES[name]
    model = Around(use).double()
    module = traced(model, model.inputs(5, 23)).graph
    [kernel] = kernels(module)
    assert (kernel.args[1][1] >= 0, kernel.args[1][-1] >= 0) == (gathers, sums)
    for inputs in (model.inputs(9, 40), model.inputs(3, 0)):
        with equi_export.backend("aten"):
            assert_matches(torch.utils._pytree.tree_leaves(module(*inputs)), model(*inputs))


@pytest.mark.parametrize("backend", ["cpp", pytest.param("triton", marks=[pytest.mark.gpu, pytest.mark.interpreted])])
def test_a_negative_index_still_counts_from_the_end(backend):
    place = to_device if backend == "triton" else lambda tree: tree
    model = Around(lambda tp, x, y, i, j: SUMS["index_put"](tp(x[j]), i.maximum(j), x.shape[0]))
    model = model.to(DEVICE if backend == "triton" else "cpu", torch.float64)
    module = traced(model, place(model.inputs(5, 23)), backend).graph
    assert [len(node.args[3]) for node in kernels(module)] == [2]
    inputs = place(model.inputs(6, 30, lowest=-6))
    with equi_export.backend("aten"):
        assert_matches(module(*inputs), [model(*inputs)])


def test_messages_that_cannot_be_fused_raise_a_warning():
    model = WithForces(OwnPotential("ir_mul", "x[senders]", "index_add", channels=128, degree=3))
    for convolution in model.potential.convolutions:
        convolution.product.register_forward_hook(lambda _module, _inputs, messages: messages.tanh())
    *indices, vectors = own_inputs(perovskite(1))
    found = traced(model, (*indices, vectors.float()))
    with pytest.warns(UserWarning, match="unfused, most of all a sum over edges"):
        assert measure_unfused_work(found.graph, found.traced_sizes)["unfused_share"] > 0.3
