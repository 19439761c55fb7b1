"""The drop-ins that do not fit the table in layer_cases.py."""

import cuequivariance as cue
import cuequivariance_torch as cuet
import pytest
import torch
from torch import randint, randn

import equi_export
from tests.support import assert_matches, derivatives, irreps

pytestmark = pytest.mark.usefixtures("float64")


def randomised_twins(build):
    theirs, ours = build(cuet), build(equi_export)
    for weight in theirs.parameters():
        torch.nn.init.normal_(weight)
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


@pytest.mark.parametrize("shape", [(6,), (4, 3)])
@pytest.mark.parametrize("layout", [cue.mul_ir, cue.ir_mul])
@pytest.mark.parametrize(
    "options", [{}, {"reduce": "max"}, {"instance": True}, {"affine": False}, {"include_bias": False, "momentum": 0.3}]
)
def test_batch_norm(options, layout, shape):
    theirs, ours = randomised_twins(
        lambda library: library.layers.BatchNorm(irreps("2x0e+3x1o+1x0e+2x0o"), layout=layout, **options)
    )
    for training in (True, True, False):
        x = 2 * randn(*shape, 14) + 1
        assert_matches(derivatives(ours.train(training), [x]), derivatives(theirs.train(training), [x]))
        assert_matches(ours.state_dict(), {key: theirs.state_dict()[key] for key in ours.state_dict()})


@pytest.mark.parametrize("reduce", ["mean", "sum"])
@pytest.mark.parametrize(("mlp", "scalars"), [(None, 0), ([5, 7], 0), ([9, 7, 6], 2)])
def test_fully_connected_convolution(mlp, scalars, reduce):
    features = [irreps(text) for text in ("3x0e+2x1o", "0e+1o", "2x0e+2x1o")]
    theirs, ours = randomised_twins(
        lambda library: library.layers.FullyConnectedTensorProductConv(*features, mlp_channels=mlp, layout=cue.ir_mul)
    )
    graph = (torch.stack([randint(4, (12,)), randint(5, (12,))]), (4, 6))
    ends = [randn(nodes, scalars) if scalars else None for nodes in (4, 6)]
    arguments = (
        randn(4, 9),
        randn(12, 4),
        randn(12, 5 if mlp else ours.tp.weight_numel),
        graph,
        *ends,
        reduce,
        randn(12),
    )
    assert_matches(derivatives(ours, arguments), derivatives(theirs, arguments))


class Call(torch.nn.Module):
    def forward(self, function, *args):
        return function(*args)


def test_angles():
    vectors = torch.cat([randn(5, 3), torch.eye(3), -torch.eye(3)])
    for name, arguments in [("vector_to_euler_angles", [vectors]), ("encode_rotation_angle", [randn(2, 4), 3])]:
        assert_matches(*(derivatives(Call(), [getattr(library, name), *arguments]) for library in (equi_export, cuet)))


def test_a_polynomial_without_inputs():
    constant = cue.SegmentedTensorProduct.from_subscripts("u+u")
    constant.add_path(None, c=[1.0, 2.0, 3.0])
    constant.add_path(None, c=[4.0])
    layer = equi_export.SegmentedPolynomial(cue.SegmentedPolynomial([], constant.operands, [((0,), constant)]))
    assert_matches(layer([]), [torch.tensor([[1.0, 2.0, 3.0, 4.0]])])
    scattered = layer([], output_shapes={0: torch.empty(2, 1)}, output_indices={0: torch.tensor([1, 1, 1])})
    assert_matches(scattered, [torch.tensor([[0.0] * 4, [3.0, 6.0, 9.0, 12.0]])])


def test_output_dtype_map():
    polynomial = cue.descriptors.linear(irreps("2x0e"), irreps("2x0e")).polynomial
    inputs = [randn(1, 4).float(), randn(3, 2)]
    for mapping, dtype in [(None, torch.float32), ([1], torch.float64)]:
        assert equi_export.SegmentedPolynomial(polynomial, output_dtype_map=mapping)(inputs)[0].dtype == dtype


def test_a_linear_with_no_path_gives_zeros_and_zero_gradients():
    layer = equi_export.Linear(irreps("2x0e"), irreps("3x1o"), layout=cue.mul_ir)
    x = randn(4, 2, requires_grad=True)
    output = layer(x)
    assert_matches([output, *torch.autograd.grad(output.sum(), x)], [torch.zeros(4, 9), torch.zeros(4, 2)])
