"""The heat flux of a CUDA package, on a GPU, real or simulated."""

import torch

from equi_export.ase import Calculator
from tests.flux_support import assert_ase_has_the_flux, exact_fluxes
from tests.gpu_support import ON_A_GPU, further_export
from tests.mace_models import source
from tests.workloads import mace_calculator

pytestmark = ON_A_GPU


@further_export
def test_a_tabulated_float32_package_has_the_exact_flux():
    reference = mace_calculator(model := source("mp0", "toy"))
    ours = Calculator(model, device="cuda", default_dtype=torch.float32, compute_heat_flux=True)
    assert ours.package.manifest["tables"]
    assert_ase_has_the_flux(ours, exact_fluxes(lambda atoms: reference.get_property("energies", atoms), 12), 5e-5)
