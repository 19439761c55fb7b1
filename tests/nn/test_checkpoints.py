"""State dicts, copies, pickles and casts."""

import copy
import io
import pickle

import cuequivariance as cue
import cuequivariance_torch as cuet
import numpy as np
import pytest
import torch
from torch.utils import _pytree as pytree

import equi_export
from tests.nn.layer_cases import LAYERS, convolution, twins
from tests.support import assert_matches, irreps

pytestmark = pytest.mark.usefixtures("float64")


def test_cuets_state_dict_loads_with_and_without_its_coefficients():
    theirs = twins("fully connected")[0]
    state, x = theirs.state_dict(), LAYERS["fully connected"][1](theirs, 4)
    assert any(".graphs." in key for key in state)
    values = torch.cat([value.flatten() for key, value in state.items() if ".graphs." in key])
    fused = {
        "f.m.tps.0.tp._tensor_product_info_fwd.path_cg_values": values[values != 0].flip(0).float().view(torch.int32),
        "f.m.tps.0.tp._tensor_product_info_fwd.path_offsets": torch.zeros(3, 8, dtype=torch.int32),
    }
    for coefficients in (state, {}, fused):
        ours = LAYERS["fully connected"][0](equi_export)
        ours.load_state_dict({**coefficients, "weight": state["weight"]}, strict=True)
        assert_matches(ours(*x), theirs(*x))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state["f.m.graphs.0.graph.c1"].neg_(), r"graph\.c1 differs"),
        (lambda state: state.update({"f.m.graphs.7.graph.c0": torch.ones(1)}), "differs"),
        (
            lambda state: state.update({"f.m.tps.0.tp.info.path_cg_values": torch.tensor([0.123])}),
            "path_cg_values differs",
        ),
        (lambda state: state.pop("weight"), 'Missing key.*"weight"'),
        (lambda state: state.update({"f.m.other": torch.ones(1)}), "Unexpected key.*other"),
    ],
)
def test_a_wrong_state_dict_is_refused(change, message):
    state = copy.deepcopy(twins("fully connected")[0].state_dict())
    change(state)
    with pytest.raises(RuntimeError, match=message):
        LAYERS["fully connected"][0](equi_export).load_state_dict(state)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["linear", "contraction in the original basis"])
def test_the_way_back_to_cuet(name):
    theirs, ours = copy.deepcopy(twins(name)[0]), LAYERS[name][0](equi_export)
    trained = ours.state_dict()
    theirs.load_state_dict({key: trained.get(key, value) for key, value in theirs.state_dict().items()})
    arguments = LAYERS[name][1](ours, 4)
    assert_matches(theirs(*arguments), ours(*arguments))


@pytest.mark.parametrize("name", LAYERS)
def test_copies_and_pickles_work_and_hold_no_backend(name):
    layer = twins(name)[1]
    arguments = LAYERS[name][1](layer, 4)
    pickles = []
    for backend in ("aten", "cpp"):
        with equi_export.backend(backend):
            expected = layer(*arguments)
            pickles.append(pickle.dumps(layer))
    assert pickles[0] == pickles[1]
    buffer = io.BytesIO()
    torch.save(layer, buffer)
    for clone in (
        copy.deepcopy(layer),
        pickle.loads(pickles[0]),
        torch.load(io.BytesIO(buffer.getvalue()), weights_only=False),
    ):
        assert_matches(clone(*arguments), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["linear", "convolution", "contraction in the original basis", "harmonics"])
def test_half_precision(name, dtype):
    theirs, ours = twins(name)
    arguments = LAYERS[name][1](ours, 6)
    halves = pytree.tree_map(lambda x: x.to(dtype) if torch.is_tensor(x) and x.is_floating_point() else x, arguments)
    output = copy.deepcopy(ours).to(dtype)(*halves)
    assert output.dtype == dtype
    assert_matches(output, theirs(*arguments), 4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("backend", ["aten", "cpp"])
def test_built_in_float32_then_doubled_is_equivariant(backend):
    torch.set_default_dtype(torch.float32)
    features, out = 2 * irreps("0e+1o+2e"), 2 * irreps("0e+1o")
    layer = equi_export.SymmetricContraction(
        features, out, 3, 1, layout=cue.ir_mul, math_dtype=torch.float32, original_mace=True
    )
    layer.double()
    before, after = (
        torch.tensor(cue.IrrepsAndLayout(one, cue.ir_mul).exp_map(np.array([0.3, 1.0, -0.5]), np.array([1])))
        for one in (features, out)
    )
    x, element = torch.randn(5, features.dim, dtype=torch.float64), torch.zeros(5, dtype=torch.int64)
    with equi_export.backend(backend):
        assert_matches(layer(x @ before.T, element), layer(x, element) @ after.T, 1e-12)


def test_built_on_the_meta_device():
    with torch.device("meta"):
        layer = convolution(equi_export)
    arguments = LAYERS["convolution"][1](layer, 5)
    with equi_export.backend("aten"):
        assert_matches(layer.to_empty(device="cpu")(*arguments), twins("convolution")[0](*arguments))


@pytest.mark.parametrize("method", ["naive", "uniform_1d", "fused_tp", "indexed_linear"])
@pytest.mark.parametrize("math_dtype", [None, torch.float32, "float64", "tensor_float32", "CUBLAS_COMPUTE_32F"])
def test_every_method_and_math_dtype_is_accepted(method, math_dtype):
    layer = equi_export.Linear(
        irreps("4x1o"), irreps("2x1o"), layout=cue.ir_mul, method=method, math_dtype=math_dtype
    ).float()
    x = torch.randn(3, 12).float()
    assert layer.method == method
    assert_matches(layer(x), (x.view(3, 3, 4) @ layer.weight.view(4, 2)).flatten(1) / 2)


def test_every_name_of_cuet_is_here_or_says_where_to_go():
    for name in cuet.__all__:
        if name in equi_export.__all__:
            assert getattr(equi_export, name)
        else:
            with pytest.raises(ImportError, match=f"{name}.*(cuequivariance_torch|SegmentedPolynomial)"):
                getattr(equi_export, name)
