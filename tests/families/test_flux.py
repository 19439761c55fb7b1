"""The heat flux of trained 7net-0 in float64, against finite differences of its atomic energies."""

import os

import pytest
import torch

import equi_export
from equi_export.ase import Calculator
from equi_export.potentials.sources import model_of
from tests.flux_support import assert_ase_has_the_flux, assert_lammps_has_the_flux, energies_by, exact_fluxes
from tests.lammps.scripts import build_plugin, needs_lammps
from tests.support import subject_of

pytestmark = pytest.mark.skipif(
    not os.environ.get("EQUI_EXPORT_EVERY_PACKAGE"), reason="two more compiles: set EQUI_EXPORT_EVERY_PACKAGE=1"
)


@needs_lammps
def test_five_layers_have_the_exact_flux_in_ase_and_on_one_and_two_ranks(tmp_path, float64):
    model = model_of("7net-0", None)[0].double()
    package = equi_export.export(model, elements=["O", "Ti", "Sr"], heat_flux=True, dtype=torch.float64)
    expected = exact_fluxes(energies_by(subject_of(model)), 25)
    assert_ase_has_the_flux(Calculator(package), expected)
    build_plugin(tmp_path / "plugin.so")
    for ranks in (1, 2):
        assert_lammps_has_the_flux(ranks, tmp_path / "plugin.so", package.path, expected, tmp_path)
