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


def in_float64(name):
    """SevenNet makes its one-hot vectors in float32, whatever the type of its weights."""

    def widen(module, inputs, data):
        data.update({key: x.double() for key, x in data.items() if x.is_floating_point()})

    model = model_of(name, None)[0].double()
    model.onehot_idx_to_onehot.register_forward_hook(widen)
    return model


@needs_lammps
def test_five_layers_have_the_exact_flux_in_ase_and_on_one_and_two_ranks(tmp_path):
    expected = exact_fluxes(energies_by(subject_of(in_float64("7net-0"))), 25)
    package = equi_export.export("7net-0", elements=["O", "Ti", "Sr"], heat_flux=True, dtype=torch.float64)
    assert_ase_has_the_flux(Calculator(package), expected)
    build_plugin(tmp_path / "plugin.so")
    for ranks in (1, 2):
        assert_lammps_has_the_flux(ranks, tmp_path / "plugin.so", package.path, expected, tmp_path)
