"""C++ convolutions that read their weights from a table, against cuEquivariance with those weights written out."""

import cuequivariance_torch as cuet
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import equi_export
from equi_export.compiler.tiling.programs import tile_convolutions
from equi_export.kernels.cpp.compiler import vector_bytes
from equi_export.kernels.ops import cpp_polynomial
from equi_export.kernels.registry import lookup, register
from equi_export.polynomial.form import PER_ROW
from equi_export.polynomial.weights import DEGREE, ColumnOrder, RadialWeights
from tests.nn.layer_cases import convolution
from tests.support import assert_matches

pytestmark = pytest.mark.slow
ATOMS, EDGES, INTERVALS = 50, 1500, 150


def in_tiles(name, addressing, inputs, indices, rows, output_rows):
    """A table's convolution as a program, which reads the table in an order of its own."""

    def call(inputs, indices):
        return cpp_polynomial(name, addressing, inputs, indices, rows, output_rows)

    module = make_fx(call, tracing_mode="fake")(inputs, indices)
    tile_convolutions(module)
    assert "run_in_tiles" in module.code
    return module(inputs, indices)


@pytest.mark.parametrize(
    ("features", "harmonics", "senders_have_rows"),
    [
        pytest.param("21x0e+21x1o", "1o+3o", True, id="a partial tile", marks=pytest.mark.sanitized),
        pytest.param("88x0e+88x1o", "0e+1o+2e+3o", True, id="several loops and sweeps", marks=pytest.mark.sanitized),
        pytest.param("16x3o", "3o", True, id="paths that overflow the registers"),
        pytest.param("16x1o", "1o+3o", False, id="features for each edge"),
    ],
)
def test_a_table_gives_the_messages_and_the_gradients_of_its_weights(features, harmonics, senders_have_rows, float64):
    torch.manual_seed(0)
    source = convolution(cuet, features, harmonics)
    product = lookup(convolution(equi_export, features, harmonics).f.m.kernel_name)
    layout = ColumnOrder(product, 0, vector_bytes() // 8, DEGREE + 1)
    coefficients = torch.randn(INTERVALS, DEGREE + 1, source.weight_numel)
    table = torch.empty(INTERVALS, layout.size)
    table[:, torch.tensor(layout.places)] = coefficients[:, :, layout.columns]
    indices = rows, senders, receivers = [torch.randint(count, (EDGES,)) for count in (INTERVALS, ATOMS, ATOMS)]
    x = torch.randn(ATOMS if senders_have_rows else EDGES, source.irreps_in1.dim)
    y, places = torch.randn(EDGES, source.irreps_in2.dim), torch.rand(EDGES, 1)

    def messages_of(x, y, places):
        weights = sum(coefficients[rows, power] * places**power for power in range(DEGREE + 1))
        each = source(x[senders] if senders_have_rows else x, y, weights)
        return each.new_zeros(ATOMS, each.shape[1]).index_add(0, receivers, each)

    cotangent = torch.randn(ATOMS, source.irreps_out.dim)
    messages, gradients = torch.autograd.functional.vjp(messages_of, (x, y, places), cotangent)

    radial, of_x, inputs = RadialWeights(product, 0, layout), 1 if senders_have_rows else PER_ROW, [table, x, y, places]
    addressing = [0, of_x, PER_ROW, PER_ROW, 2]
    forward = (register(radial.forward()), addressing, inputs, indices, EDGES, [ATOMS])
    backward = (register(radial.backward([1, 2])), [*addressing, of_x, PER_ROW, PER_ROW], [*inputs, cotangent])
    backward += (indices, EDGES, [len(x), EDGES, EDGES])
    for call, expected in ((forward, messages), (backward, gradients)):
        assert_matches(cpp_polynomial(*call), expected)
        assert_matches(in_tiles(*call), expected)
