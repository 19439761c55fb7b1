"""The drop-ins under stock torch.export and AOTInductor, with no option set."""

import runpy

import cuequivariance as cue
import pytest
import torch
from torch.export import Dim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import equi_export
from tests.nn.layer_cases import LAYERS, contraction
from tests.support import ROOT, assert_matches, irreps, run_python

pytestmark = pytest.mark.slow


def linear(library, **options):
    return library.Linear(irreps("32x0e"), irreps("32x0e"), layout=cue.ir_mul, **options)


def stock_package(module, arguments, dynamic_shapes, path):
    program = torch.export.export(module, arguments, dynamic_shapes=dynamic_shapes)
    return torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def test_the_example_shows_cuets_linear_failing(capsys):
    runpy.run_path(str(ROOT / "examples/founding_bug.py"))
    theirs, ours = capsys.readouterr().out.splitlines()[-2:]
    if torch.__version__ < "2.14":  # which mended its handling of rank-0 buffers
        assert "fails" in theirs
        assert "'Constant' object has no attribute 'data'" in theirs
    assert ours == "equi_export compiles, and its package matches"


@pytest.mark.parametrize("math_dtype", [torch.float32, None])
def test_our_linear_passes(math_dtype, tmp_path):
    layer = linear(equi_export, math_dtype=math_dtype)
    path = stock_package(layer, (torch.randn(5, 32),), ({0: Dim("rows")},), tmp_path / "linear.pt2")
    package = torch._inductor.aoti_load_package(path)
    for rows in (1, 2, 100):
        x = torch.randn(rows, 32)
        assert_matches(package(x), x @ layer.weight.view(32, 32) / 32**0.5)


class EveryLayer(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.names = [name for name in LAYERS if "unequal" not in name and "reduced" not in name]
        self.layers = torch.nn.ModuleList(LAYERS[name][0](equi_export) for name in self.names)

    def arguments(self, rows):
        return [LAYERS[name][1](layer, rows) for name, layer in zip(self.names, self.layers)]

    def forward(self, arguments):
        return [layer(*own) for layer, own in zip(self.layers, arguments)]


def test_every_drop_in_passes_and_needs_only_torch(tmp_path):
    model = EveryLayer()
    example = model.arguments(11)
    shapes = pytree.tree_map(lambda x: {0: Dim.DYNAMIC} if torch.is_tensor(x) and len(x) == 11 else None, example)
    path = stock_package(model, (example,), (shapes,), tmp_path / "layers.pt2")
    calls = [model.arguments(rows) for rows in (1, 2, 100)]
    torch.save(calls, tmp_path / "calls.pt")
    code = """
import sys, torch, torch._inductor.codecache
package = torch._inductor.aoti_load_package(sys.argv[1])
torch.save([package(arguments) for arguments in torch.load(sys.argv[2])], sys.argv[2])
"""
    run_python(code, path, tmp_path / "calls.pt", blocked=["equi_export", "cuequivariance"])
    assert_matches(torch.load(tmp_path / "calls.pt"), [model(arguments) for arguments in calls])


def test_rows_stay_dynamic_without_opt_einsum_fx():
    code = """
import cuequivariance as cue, equi_export, torch
layer = equi_export.Linear(*[cue.Irreps("O3", "32x0e")] * 2, layout=cue.ir_mul)
program = torch.export.export(layer, (torch.randn(5, 32),), dynamic_shapes=({0: torch.export.Dim("rows")},))
x = torch.randn(100, 32)
torch.testing.assert_close(program.module()(x), x @ layer.weight.view(32, 32) / 32**0.5)
"""
    run_python(code, blocked=["opt_einsum_fx", "e3nn", "cuequivariance_torch"])


def test_a_contraction_is_a_small_graph_of_plain_ops():
    layer = contraction(equi_export, original=True)
    arguments = (torch.randn(5, layer.irreps_in.dim), torch.randint(4, (5,)))
    for traced in (torch.export.export(layer, arguments), make_fx(layer)(*arguments)):
        assert len(traced.graph.nodes) < 200
        assert not any("equi_export" in str(node.target) for node in traced.graph.nodes)
