"""The layers under torch's transforms, compiler and distributed wrapper."""

import cuequivariance as cue
import pytest
import torch
from torch import func

import equi_export
from equi_export.kernels.call import arrange
from equi_export.kernels.ops import cpp_polynomial
from equi_export.kernels.triton.grouping import RowIndex
from equi_export.kernels.triton.launch import triton_polynomial
from tests.nn.layer_cases import LAYERS, convolution, convolution_arguments, twins
from tests.support import assert_matches, irreps
from tests.toy_potential import ToyPotential, toy_graph

pytestmark = pytest.mark.usefixtures("float64")


def energy_function():
    model = ToyPotential(3)
    numbers, edge_index, vectors, _ = toy_graph(3)
    return model, lambda vectors: model((numbers == 8).long(), *edge_index, vectors).sum(), vectors.double()


def on_both_backends(function):
    with equi_export.backend("aten"):
        expected = function()
    with equi_export.backend("cpp"):
        assert_matches(function(), expected)
    return expected


def test_gradients_to_the_fourth_order():
    _, energy, vectors = energy_function()

    def nested():
        x = vectors.clone().requires_grad_()
        results = [energy(x)]
        for _ in range(4):
            results += torch.autograd.grad(results[-1].sin().sum(), x, create_graph=True)
        return results

    assert on_both_backends(nested)[-1].abs().max() > 0


def test_derivatives_agree_with_finite_differences():
    layer = convolution(equi_export, "2x1o", "1o")
    x, y, weight, *rest = convolution_arguments(layer, 4, nodes=2)
    inputs = [one.requires_grad_() for one in (x, y, weight)]
    assert torch.autograd.gradcheck(lambda *inputs: layer(*inputs, *rest), inputs, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda *inputs: layer(*inputs, *rest), inputs)


def test_the_hessian_by_each_transform_equals_the_loop():
    _, energy, vectors = energy_function()
    with equi_export.backend("aten"):
        looped = torch.autograd.functional.hessian(energy, vectors)
    assert_matches(func.hessian(energy)(vectors), looped)
    assert_matches(func.jacrev(func.grad(energy))(vectors), looped)
    assert_matches(torch.autograd.functional.hessian(energy, vectors, vectorize=True), looped)


@pytest.mark.parametrize("backend", ["aten", "cpp"])
def test_vmap_over_indices_and_shared_weights(backend):
    layer = equi_export.ChannelWiseTensorProduct(irreps("3x0e+3x1o"), irreps("1o"), layout=cue.ir_mul)
    weights, x, y = torch.randn(4, 1, layer.weight_numel), torch.randn(5, 12), torch.randn(9, 4, 3)
    senders, receivers = torch.randint(5, (4, 9)), torch.randint(6, (9,))

    def loss(weight, y, senders):
        return func.functional_call(layer, {"weight": weight}, (x, y, None, senders, None, receivers, 6)).sin().sum()

    with equi_export.backend(backend):
        looped = [func.grad(loss)(*one) for one in zip(weights, y.unbind(1), senders)]
        assert_matches(func.vmap(func.grad(loss), (0, 1, 0))(weights, y, senders), torch.stack(looped))
        senders[0, 0] = 5
        with pytest.raises((IndexError, RuntimeError), match="out of range"):
            func.vmap(loss, (0, 1, 0))(weights, y, senders)


@pytest.mark.slow
@pytest.mark.parametrize("name", LAYERS)
def test_each_layer_compiles_as_one_graph(name):
    layer = twins(name)[1]
    arguments = LAYERS[name][1](layer, 6)
    torch._dynamo.reset()
    assert_matches(torch.compile(layer, fullgraph=True, backend="aot_eager")(*arguments), layer(*arguments))


@pytest.mark.slow
def test_a_compiled_model_trains_on_the_kernels_at_any_size():
    model = ToyPotential(3)
    compiled = torch.compile(model, fullgraph=True, dynamic=True)
    for atoms in (6, 11):
        numbers, edge_index, vectors, _ = toy_graph(atoms)
        inputs = ((numbers == 8).long(), *edge_index, vectors.double())
        expected = torch.autograd.grad(model(*inputs).square().sum(), list(model.parameters()))
        with torch.profiler.profile() as profile:
            assert_matches(torch.autograd.grad(compiled(*inputs).square().sum(), list(model.parameters())), expected)
    assert sum(event.name == "equi_export::cpp_polynomial" for event in profile.events()) == 5


def test_the_ops_pass_opcheck():
    layer = convolution(equi_export, "3x1o", "1o")
    x, y, weight, senders, _, receivers, nodes = convolution_arguments(layer, 5)
    inputs = [one.requires_grad_() for one in (weight, x, y)]
    call = arrange(layer.f.m.input_sizes, 1, inputs, {1: senders}, {0: nodes}, {0: receivers})
    assert set(torch.library.opcheck(cpp_polynomial, (layer.f.m.kernel_name, *call)).values()) == {"SUCCESS"}
    if not torch.cuda.is_available():
        pytest.importorskip("triton")
        by_receiver = RowIndex(receivers, nodes, "receivers")
        grouped = (1, [by_receiver.visits([RowIndex(senders, len(x), "senders")]), by_receiver.spans()], [1, 96])
        # The last of opcheck's tests hands the kernel to the compiler, which the interpreter rules out.
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        results = torch.library.opcheck(triton_polynomial, (layer.f.m.kernel_name, *call, *grouped), test_utils=checks)
        assert set(results.values()) == {"SUCCESS"}
