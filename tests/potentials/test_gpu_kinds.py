"""The other kinds of MACE on a GPU, real or simulated."""

import pytest

from equi_export.ase import Calculator
from tests.gpu_support import ON_A_GPU, further_export
from tests.mace_kinds import own_calculator
from tests.potentials.test_mace_kinds import STRUCTURES, assert_same_results, toy

pytestmark = [*ON_A_GPU, further_export, pytest.mark.filterwarnings("ignore:equi_export runs .* in eager mode")]


@pytest.mark.parametrize("kind", ["dielectric", "magnetic", "polar", "self-consistent"])
def test_every_property_matches_the_own_calculator_on_the_cpu(kind):
    ours = Calculator(toy(kind), device="cuda", progress=False)
    assert ours.package.device.type == "cuda"
    assert_same_results(ours, own_calculator(toy(kind), kind), [STRUCTURES["thin cell"], STRUCTURES["water"]])
