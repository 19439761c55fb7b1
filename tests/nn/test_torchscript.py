"""The drop-ins under torch.jit.script and torch.jit.trace, against cuEquivariance."""

import copy
import io

import cuequivariance as cue
import cuequivariance_torch as cuet
import pytest
import torch
from torch import randint, randn
from torch.utils import _pytree as pytree

import equi_export
from tests.nn.layer_cases import LAYERS, convolution_arguments, twins
from tests.support import assert_matches, derivatives, irreps, run_python

pytestmark = [
    pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"),
    pytest.mark.usefixtures("float64"),
]
# cuEquivariance takes seconds to build a contraction.
NAMES = [pytest.param(name, marks=[pytest.mark.slow] * name.startswith("contraction")) for name in LAYERS]


class OfTensors(torch.nn.Module):
    """A layer as a function of the tensors among its arguments, which is all that a trace can take."""

    def __init__(self, layer, arguments):
        super().__init__()
        self.layer = layer
        self.leaves, self.structure = pytree.tree_flatten(arguments)

    def forward(self, *tensors):
        given = iter(tensors)
        leaves = [next(given) if torch.is_tensor(leaf) else leaf for leaf in self.leaves]
        return tuple(pytree.tree_leaves(self.layer(*pytree.tree_unflatten(leaves, self.structure))))


def tensors_of(arguments):
    return tuple(leaf for leaf in pytree.tree_leaves(arguments) if torch.is_tensor(leaf))


def reopened(module):
    buffer = io.BytesIO()
    torch.jit.save(module, buffer)
    return torch.jit.load(io.BytesIO(buffer.getvalue()))


@pytest.mark.parametrize("name", NAMES)
def test_a_saved_script_matches_to_the_second_derivative(name):
    theirs, ours = twins(name)
    scripted = reopened(torch.jit.script(ours))
    for rows in (6, 1):
        arguments = LAYERS[name][1](ours, rows)
        assert_matches(derivatives(scripted, arguments), derivatives(theirs, arguments))
    arguments = LAYERS[name][1](ours, 0)
    assert_matches(scripted(*arguments), ours(*arguments))


@pytest.mark.filterwarnings("error::torch.jit.TracerWarning")
@pytest.mark.parametrize("name", NAMES)
def test_a_saved_trace_of_one_row_matches_on_many(name):
    theirs, ours = twins(name)
    example, arguments = (LAYERS[name][1](ours, rows) for rows in (1, 6))
    traced = reopened(torch.jit.trace(OfTensors(ours, example), tensors_of(example)))
    assert_matches(derivatives(traced, tensors_of(arguments)), derivatives(theirs, arguments))


def test_the_layers_that_cuet_can_only_trace():
    features = [irreps(text) for text in ("3x0e+2x1o", "0e+1o", "2x0e+2x1o")]
    theirs, ours = (
        library.layers.FullyConnectedTensorProductConv(*features, mlp_channels=[5, 7], layout=cue.ir_mul).eval()
        for library in (cuet, equi_export)
    )
    ours.load_state_dict(theirs.state_dict())
    example, arguments = (
        (randn(4, 9), randn(edges, 4), randn(edges, 5), (randint(4, (2, edges)), (4, 6))) for edges in (5, 12)
    )
    traced = reopened(torch.jit.trace(OfTensors(ours, example), tensors_of(example)))
    assert_matches(traced(*tensors_of(arguments)), theirs(*arguments))


def test_a_script_takes_numbers_for_angles():
    theirs, ours = twins("rotation")
    x = randn(3, 27)
    assert_matches(torch.jit.script(ours)(0.3, 1.1, -0.4, x), theirs(*torch.tensor([[0.3], [1.1], [-0.4]]), x))
    assert_matches(torch.jit.script(equi_export.encode_rotation_angle)(x, 2), cuet.encode_rotation_angle(x, 2))


def test_a_script_follows_the_types_of_its_inputs_and_its_math_dtype():
    polynomial = cue.descriptors.linear(irreps("2x0e"), irreps("2x0e")).polynomial
    inputs = [randn(1, 4).float(), randn(3, 2).float()]
    for mapping, dtype in [(None, torch.float32), ([-1], torch.float64)]:
        layer = equi_export.SegmentedPolynomial(polynomial, math_dtype=torch.float64, output_dtype_map=mapping)
        [output] = torch.jit.script(layer)(inputs)
        assert output.dtype == dtype
        assert_matches(output, inputs[1].double() @ inputs[0].double().view(2, 2) / 2**0.5)


def test_bad_arguments_are_refused():
    layer = twins("convolution")[1]
    x, y, weight, senders, _, receivers, nodes = arguments = convolution_arguments(layer, 20)
    scripted, traced = torch.jit.script(layer), torch.jit.trace(OfTensors(layer, arguments), tensors_of(arguments))
    with pytest.raises(torch.jit.Error, match=r"input 0 must have shape \(batch, 40\)"):
        scripted(x, y, weight[:, 1:], senders, None, receivers, nodes)
    for bad, message in [
        ((x, y[1:], weight, senders, receivers), r"\(20\) must match .* \(19\)"),
        ((x, y, weight, senders - 7, receivers), "out of range"),
        ((x, y, weight, senders, receivers + nodes), "out of"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            scripted(*bad[:4], None, bad[4], nodes)
        with pytest.raises(RuntimeError, match=message):
            traced(*bad)
    with pytest.raises(RuntimeError, match=r"shape '\[20, 40\]' is invalid"):
        traced(x, y, weight.repeat(1, 2), senders, receivers)


def test_a_scripted_model_runs_without_us_and_its_source_keeps_its_kernels(tmp_path):
    linear = equi_export.Linear(irreps("0e+1o+2e+3o"), irreps("2x1o+2x3o"), layout=cue.mul_ir)
    model, x = torch.nn.Sequential(copy.deepcopy(twins("harmonics")[1]), linear), randn(5, 3)
    torch.jit.script(model).save(tmp_path / "model.ts")
    with torch.profiler.profile() as profile:
        torch.save((x, model(x)), tmp_path / "expected.pt")
    assert any(event.name == "equi_export::cpp_polynomial" for event in profile.events())
    code = (
        "import torch; x, y = torch.load(sys.argv[2]); "
        "torch.testing.assert_close(torch.jit.load(sys.argv[1])(x), y, rtol=0, atol=1e-12)"
    )
    run_python(code, tmp_path / "model.ts", tmp_path / "expected.pt", blocked=["equi_export", "cuequivariance"])
