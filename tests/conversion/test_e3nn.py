"""`convert` on e3nn's modules. This file runs under e3nn 0.4.4 and under 0.6."""

import itertools

import cuequivariance as cue
import pytest
import torch
from e3nn import nn, o3
from torch import randn

import equi_export
from tests.support import assert_matches, derivatives, irreps

pytestmark = pytest.mark.usefixtures("float64")


def product(mode, muls, weighted=True, degrees=("1o", "2e", "2o"), **options):
    first, second, out = (f"{mul}x0e+{mul}x{ir}" for mul, ir in zip(muls, degrees))
    return o3.TensorProduct(first, second, out, [(0, 0, 0, mode, weighted), (1, 1, 1, mode, weighted, 0.7)], **options)


MODULES = {
    "linear": lambda: o3.Linear("4x0e+3x1o+2x0e", "5x0e+2x1o+1x2e"),
    "linear with biases": lambda: o3.Linear("4x0e+3x1o", "5x0e+2x1o+2x0e", biases=True),
    "linear with given weights": lambda: o3.Linear("4x0e+3x1o", "5x0e+2x1o", shared_weights=False),
    "uvw": lambda: product("uvw", (2, 3, 4)),
    "uvu": lambda: product("uvu", (5, 1, 5), shared_weights=False),
    "uvu over several v": lambda: product("uvu", (5, 2, 5)),
    "uvu without weights": lambda: product("uvu", (5, 2, 5), False),
    "uvv": lambda: product("uvv", (2, 3, 3), irrep_normalization="norm"),
    "uuw": lambda: product("uuw", (3, 3, 2), path_normalization="path"),
    "uuw without weights": lambda: product("uuw", (3, 3, 1), False),
    "uuu": lambda: product("uuu", (3, 3, 3), degrees=("1o", "1o", "1e")),
    "uvuv": lambda: product("uvuv", (2, 3, 6), degrees=("1o", "3o", "3e")),
    "uvu<v": lambda: product("uvu<v", (4, 4, 6)),
    "u<vw": lambda: product("u<vw", (4, 4, 2)),
    "fully connected": lambda: o3.FullyConnectedTensorProduct("3x0e+2x1o", "2x0e+1x1o", "4x0e+3x1o+2x2e"),
    "elementwise": lambda: o3.ElementwiseTensorProduct("3x0e+2x1o", "2x0e+3x1o"),
    "full": lambda: o3.FullTensorProduct("3x0e+2x1o", "2x1o"),
    "square": lambda: o3.TensorSquare("3x0e+2x1o"),
    **{
        f"harmonics, {kind}": lambda kind=kind: o3.SphericalHarmonics([0, 2, 1, 4], kind != "norm", kind)
        for kind in ("component", "integral", "norm")
    },
    "gate": lambda: nn.Gate("3x0e+2x0o", [torch.nn.functional.silu, torch.tanh], "5x0e", [torch.sigmoid], "3x1o+2x2e"),
    "fully connected net": lambda: nn.FullyConnectedNet([3, 8, 5], torch.nn.functional.silu),
}


def arguments_for(module, *batch):
    if isinstance(module, nn.FullyConnectedNet):
        return [randn(*batch, 3)]
    names = ["irreps_in"] if hasattr(module, "irreps_in") else ["irreps_in1", "irreps_in2"]
    sizes = [getattr(module, name).dim for name in names]
    if not getattr(module, "shared_weights", True):
        sizes.append(module.weight_numel)
    return [randn(*batch, size) for size in sizes]


@pytest.mark.filterwarnings("error:equi_export.convert")
@pytest.mark.parametrize("name", MODULES)
def test_matches_its_source(name):
    source = MODULES[name]()
    for weight in source.parameters():
        torch.nn.init.normal_(weight)
    converted = equi_export.convert(source)
    assert not any(isinstance(module, torch.jit.ScriptModule) for module in converted.modules())
    torch.testing.assert_close(converted.state_dict(), source.state_dict(), rtol=0, atol=0)
    converted.load_state_dict(source.state_dict(), strict=True)
    arguments = arguments_for(source, 2, 5)
    expected = derivatives(source, arguments)
    for backend in ("aten", "cpp"):
        with equi_export.backend(backend):
            assert_matches(derivatives(converted, arguments), expected)
    single = arguments_for(source, *[] if getattr(source, "shared_weights", True) else [1])
    assert_matches(converted(*single), source(*single))


def test_coefficients_come_from_the_source_module():
    source = product("uvu", (5, 1, 5))
    source._compiled_main_left_right._w3j_1_2_2.neg_()  # as in a model pickled under the other e3nn
    arguments = arguments_for(source, 4)
    converted = equi_export.convert(source)
    assert type(converted) is not type(source)
    assert_matches(converted(*arguments), source(*arguments))


def test_reports_what_it_left_and_why():
    model = torch.nn.Sequential(
        o3.Linear("2x0e", "2x0e"), o3.Linear("2x0e", "2x0e"), o3.Linear("2x0e", "2x0e", f_in=3, f_out=2)
    )
    model[1].register_forward_hook(lambda module, args, output: 2 * output)
    report = []
    with pytest.warns(UserWarning, match="left 1"):
        converted = equi_export.convert(model, report=report.append)
    assert report == [
        "swapped 0 (Linear)",
        "left 1 (Linear): it has hooks, or its forward method was replaced",
        "left 2 (Linear): its f_in and f_out axes are not supported",
    ]
    x = randn(4, 3, 2)
    assert_matches(converted(x), model(x))


def test_a_module_that_computes_something_else_is_left():
    source = o3.Linear("2x0e", "2x0e")
    source.instructions = [step._replace(path_weight=3.0) for step in source.instructions]
    with pytest.warns(UserWarning, match="gave other values"):
        assert type(equi_export.convert(source)) is o3.Linear


def test_weights_of_zero_hide_no_difference():
    source = o3.Linear("2x0e", "2x0e")
    source.instructions = [step._replace(path_weight=3.0) for step in source.instructions]
    torch.nn.init.zeros_(source.weight)
    with pytest.warns(UserWarning, match="gave other values"):
        assert not equi_export.convert(source).weight.any()


class NeedsGpu(torch.nn.Module):
    def forward(self, *_):
        raise NotImplementedError("this op is for CUDA only")


def test_a_layer_whose_source_cannot_run_is_reported_as_unchecked():
    source, x, report = o3.Linear("2x0e", "2x0e"), randn(4, 2), []
    expected = source(x)
    source._compiled_main = NeedsGpu()
    with pytest.warns(UserWarning, match="unchecked the model"):
        converted = equi_export.convert(source, report=report.append)
    assert report == [
        "unchecked the model (Linear): it was swapped, but its source failed on made-up input "
        "(NotImplementedError: this op is for CUDA only)"
    ]
    assert_matches(converted(x), expected)


def test_a_converted_model_passes_stock_export():
    source = product("uvu", (5, 1, 5))
    arguments = tuple(arguments_for(source, 4))
    assert_matches(torch.export.export(equi_export.convert(source), arguments).module()(*arguments), source(*arguments))


def test_tied_and_frozen_weights_stay_so():
    model = torch.nn.Sequential(*(o3.Linear("2x0e", "2x0e") for _ in range(3)))
    model[1].weight = model[0].weight
    model[2].weight.requires_grad_(False)
    converted = equi_export.convert(model)
    assert converted[0].weight is converted[1].weight is not model[0].weight
    assert [layer.weight.requires_grad for layer in converted] == [True, True, False]


@pytest.mark.parametrize(
    ("layout_in", "layout_out"), list(itertools.product(["mul_ir", "ir_mul", cue.ir_mul], repeat=2))
)
def test_every_pair_of_layouts_equals_e3nn(layout_in, layout_out):
    def laid_out(x, layout):
        return x if layout == "mul_ir" else x[:, [0, 1, 2, 5, 8, 3, 6, 9, 4, 7, 10]]

    theirs = o3.Linear("2x0e+3x1o", "2x0e+3x1o")
    ours = equi_export.Linear(irreps("2x0e+3x1o"), irreps("2x0e+3x1o"), layout_in=layout_in, layout_out=layout_out)
    ours.load_state_dict({"weight": theirs.weight[None]})
    x = randn(4, 11)
    assert_matches(ours(laid_out(x, layout_in)), laid_out(theirs(x), layout_out))
