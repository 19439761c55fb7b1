"""The Triton kernels against cuEquivariance: on the GPU if there is one, else under Triton's interpreter."""

import copy

import pytest
import torch
from hypothesis import given, settings
from torch.utils import _pytree as pytree

import equi_export
from equi_export.kernels.triton import launch
from equi_export.kernels.triton.passes import PLAINEST_FORM, Form
from tests.nn.layer_cases import LAYERS, convolution, convolution_arguments, products, twins
from tests.support import DEVICE, assert_matches, derivatives, to_device

pytest.importorskip("triton")
pytestmark = [pytest.mark.usefixtures("float64"), pytest.mark.gpu, pytest.mark.interpreted, pytest.mark.slow]

WITH_KERNELS = [name for name in LAYERS if not name.startswith(("linear", "fully", "transpose"))]


@pytest.fixture(autouse=True)
def _default_algorithms():
    yield
    torch.use_deterministic_algorithms(False)


def on_triton(layer, arguments):
    with equi_export.backend("triton"):
        return derivatives(copy.deepcopy(layer).to(DEVICE), to_device(arguments))


def sources_during(function, monkeypatch):
    sources, define = [], launch.define
    launch.kernel_of.cache_clear()
    monkeypatch.setattr(launch, "define", lambda name, source: sources.append(source) or define(name, source))
    return function(), "".join(sources)


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_matches_cuet_to_the_second_derivative(name):
    theirs, ours = twins(name)
    arguments = LAYERS[name][1](ours, 3 if DEVICE == "cpu" else 500)
    assert_matches(on_triton(ours, arguments), derivatives(theirs, arguments))


@pytest.mark.parametrize("name", ["convolution", "contraction in the reduced basis", "polynomial with two outputs"])
def test_deterministic_mode_has_no_atomics(name, monkeypatch):
    theirs, ours = twins(name)
    arguments = LAYERS[name][1](ours, 4 if DEVICE == "cpu" else 5000)
    assert "atomic" in sources_during(lambda: on_triton(ours, LAYERS[name][1](ours, 2)), monkeypatch)[1]
    torch.use_deterministic_algorithms(True, warn_only=True)
    results, source = sources_during(lambda: on_triton(ours, arguments), monkeypatch)
    assert "tl.store" in source
    assert "atomic" not in source
    assert_matches(results, derivatives(theirs, arguments))
    if DEVICE == "cuda":
        torch.testing.assert_close(on_triton(ours, arguments), results, rtol=0, atol=0)


@pytest.mark.parametrize(("features", "form"), [("66x0e+17x1o", PLAINEST_FORM), ("64x0e+17x1o", Form(4, 8))], ids=str)
def test_float32_and_odd_channel_counts(features, form, monkeypatch):
    """The second form has two channels a thread, and too few registers for one pass."""
    monkeypatch.setattr(launch, "PLAINEST_FORM", form)
    torch.set_default_dtype(torch.float32)
    layer = convolution(equi_export, features, "0e+1o")
    arguments = convolution_arguments(layer, 6, nodes=3)
    with equi_export.backend("aten"):
        expected = derivatives(layer, arguments)
    assert_matches(on_triton(layer, arguments), expected)


@settings(max_examples=6)
@given(products(rows=[2, 5]))
def test_random_products_match_aten(product):
    layer, arguments = product
    with equi_export.backend("aten"):
        expected = derivatives(layer, arguments)
    assert_matches(on_triton(layer, arguments), expected)


def test_sums_over_more_rows_than_one_program_takes():
    for name, rows in [("harmonics", 300), ("polynomial with two outputs", 40)]:
        theirs, ours = twins(name)
        arguments = LAYERS[name][1](ours, rows)
        assert_matches(on_triton(ours, arguments), derivatives(theirs, arguments))


@pytest.mark.parametrize("name", WITH_KERNELS)
def test_no_rows(name):
    ours = twins(name)[1]
    assert not any(x.any() for x in pytree.tree_leaves(on_triton(ours, LAYERS[name][1](ours, 0))))


@pytest.mark.skipif(DEVICE == "cuda", reason="a failed assertion ends a CUDA context")
@pytest.mark.parametrize("position", [3, 5])
def test_a_bad_index_is_an_error(position):
    layer = convolution(equi_export)
    arguments = convolution_arguments(layer, 4)
    arguments[position][2] = 10**9
    with equi_export.backend("triton"), pytest.raises(RuntimeError, match="is out of range"):
        layer(*arguments)


@pytest.mark.parametrize("nodes", [0, 3])
def test_a_bad_index_that_reaches_a_kernel_stays_in_bounds(nodes, monkeypatch):
    """On a GPU the assertion does not stop the kernel. An access this far out would end the process."""
    monkeypatch.setattr("equi_export.kernels.triton.grouping.require", lambda *_: None)
    layer = convolution(equi_export, "4x0e", "0e+1o")
    far = torch.tensor([-(2**40), 2**40, 0, nodes])
    arguments = (torch.randn(nodes, 4), torch.randn(4, 4), torch.randn(4, 8), far, None, far.flip(0), nodes)
    outputs, first, _ = on_triton(layer, arguments)
    assert outputs[0].shape == (nodes, 16)
    assert first[0].shape == (nodes, 4)


class ThreeLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.ModuleList(convolution(equi_export, "4x0e", "0e") for _ in range(3))

    def forward(self, x, y, weight, edge_index):
        for layer in self.layers:
            x = layer(x, y, weight, edge_index[0], None, edge_index[1], x.shape[0])
        return x


def test_edges_are_sorted_once_for_all_layers_and_again_when_they_change():
    model = ThreeLayers().to(DEVICE)
    x, y, weight, edge_index = to_device(
        [torch.randn(3, 4), torch.randn(5, 1), torch.randn(5, 4), torch.randint(3, (2, 5))]
    )
    with equi_export.backend("triton"), torch.profiler.profile() as profile:
        earlier = model(x.requires_grad_(), y, weight, edge_index)
        torch.autograd.grad(earlier.sum(), x, retain_graph=True)
    assert sum(event.name == "aten::searchsorted" for event in profile.events()) == 1
    for _ in range(2):  # once after a backward pass, once with none between
        edge_index.data.copy_((edge_index + 1) % 3)
        with equi_export.backend("triton"):
            earlier = model(x, y, weight, edge_index)
        with equi_export.backend("aten"):
            assert_matches(earlier, model(x, y, weight, edge_index))
