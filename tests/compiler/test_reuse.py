"""An export reuses what was compiled for the same architecture, and never another model's weights."""

from unittest import mock

import pytest
import torch

import equi_export
from equi_export.compiler.inductor import compile as compiling
from equi_export.potentials.contract import source_outputs
from tests.support import assert_matches, run_python
from tests.toy_potential import ToyAdapter, ToyPotential, toy_graph

pytestmark = pytest.mark.slow


def exported(model, *args, **options):
    """The package, and whether its code was compiled anew."""
    lines = []
    package = equi_export.export(model, *args, progress=lines.append, **options)
    assert ("compiling the package" in lines) != any("reusing" in line for line in lines)
    return package, "compiling the package" in lines


def test_a_potential_with_other_weights_is_not_compiled_again_in_a_new_process(tmp_path):
    first, inputs = ToyPotential(), toy_graph(30)
    package = equi_export.export(first)
    assert not torch._inductor.config.aot_inductor.metadata  # which is part of the cache's key
    code = """
import torch, equi_export
from tests.toy_potential import ToyPotential
torch.manual_seed(1)
equi_export.export(ToyPotential(), path=sys.argv[1], progress=print)
"""
    lines = run_python(code, tmp_path / "second.pt2").stdout
    assert "reusing the compiled code" in lines and "verifying" in lines
    torch.manual_seed(1)
    for model, one in ((ToyPotential(), equi_export.load(tmp_path / "second.pt2")), (first, package)):
        assert one.manifest["radial_form"] == "tables"
        with equi_export.backend("aten"):
            assert_matches(one(*inputs), source_outputs(ToyAdapter(model, None), model, *inputs), 2e-5)


class EveryConstant(torch.nn.Module):
    """Constants that Inductor would write into its code, fold, or store in an order of its own."""

    def __init__(self, value, power=2, picks=(0, 1)):
        super().__init__()
        self.power = power
        self.scalar, self.pair = torch.nn.Buffer(torch.tensor(value)), torch.nn.Buffer(torch.tensor([value, 1.0]))
        self.uniform, self.picks = torch.nn.Buffer(torch.full((40,), value)), torch.nn.Buffer(torch.tensor(picks))
        self.transposed, self.mask = torch.nn.Buffer(torch.randn(200, 40).T), torch.nn.Buffer(torch.rand(200) < 0.5)

    def forward(self, x):
        wide = ((x * self.uniform + self.scalar) @ self.transposed).masked_fill(self.mask, 0)
        return wide**self.power, x[:, self.picks] * self.pair


def test_only_the_same_graph_and_an_intact_entry_are_reused(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUI_EXPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "inductor"))
    x = torch.randn(5, 40)
    for value in (1.0, 0.0, -2.5):
        package, is_new = exported(model := EveryConstant(value), x, verify=False)
        assert is_new == (value == 1.0)
        assert_matches(package(x), model(x))
    assert not list((tmp_path / "inductor").rglob("*.wrapper.*"))  # they would hold the weights, and pile up

    def is_reused(model, **options):
        with monkeypatch.context() as patch:
            patch.setattr(compiling, "_compile", mock.Mock(side_effect=InterruptedError))
            try:
                return bool(equi_export.export(model, x, verify=False, **options))
            except InterruptedError:
                return False

    assert not is_reused(EveryConstant(1.0, power=3))
    assert not is_reused(EveryConstant(1.0, picks=(1, 0)))
    assert not is_reused(EveryConstant(1.0), dtype=torch.float64)
    assert not is_reused(EveryConstant(1.0), dynamic_shapes=[{0: torch.export.Dim("rows", max=9)}])
    with monkeypatch.context() as patch:
        patch.setattr("equi_export.compiler.inductor.reuse._OUR_SOURCE", "edited")
        assert not is_reused(EveryConstant(1.0))
    [entry] = (tmp_path / "cache").glob("*.compiled")
    intact = entry.read_bytes()
    for damaged in (intact[: len(intact) // 2], intact[:5000] + bytes([intact[5000] ^ 1]) + intact[5001:], b""):
        entry.write_bytes(damaged)
        assert not is_reused(EveryConstant(1.0))
    entry.write_bytes(intact)
    assert is_reused(EveryConstant(1.0))
