"""The other kinds of MACE on a GPU, real or simulated."""

import importlib.util

import pytest

from equi_export.ase import Calculator
from tests import simulated_gpu
from tests.gpu_support import ON_A_GPU, further_export
from tests.mace_kinds import own_calculator
from tests.potentials.test_mace_kinds import STRUCTURES, assert_same_results, toy

pytestmark = [*ON_A_GPU, further_export, pytest.mark.filterwarnings("ignore:equi_export runs .* in eager mode")]


@pytest.fixture(autouse=True)
def _harmonics_of_e3nn(monkeypatch):
    """Even on the CPU, sphericart asks CUDA's driver for functions that the simulated one lacks."""
    from e3nn import o3

    def forward(self, xyz):
        return o3.spherical_harmonics(list(range(self.l_max() + 1)), xyz[:, [1, 2, 0]], False, "integral")

    if simulated_gpu.is_active() and importlib.util.find_spec("sphericart"):
        monkeypatch.setattr("sphericart.torch.SolidHarmonics.forward", forward)


@pytest.mark.parametrize("kind", ["dielectric", "magnetic", "polar", "self-consistent"])
def test_every_property_matches_the_own_calculator_on_the_cpu(kind):
    pytest.importorskip({"dielectric": "mace", "polar": "graph_longrange"}.get(kind, "sphericart.torch"))
    ours = Calculator(toy(kind), device="cuda", progress=False)
    assert ours.package.device.type == "cuda"
    assert_same_results(ours, own_calculator(toy(kind), kind), [STRUCTURES["thin cell"], STRUCTURES["water"]])
