"""torch-sim drops `atoms.info`, so an ion must not pass for a neutral molecule."""

import numpy as np
import pytest
import torch
import torch_sim as ts
from ase.stress import voigt_6_to_full_3x3_stress

import equi_export
from equi_export.ase import Calculator
from equi_export.torchsim import Model
from tests.potentials.test_adapter_fields import InAField
from tests.potentials.test_geometry_inputs import Waves
from tests.recipes import recipe_in
from tests.support import assert_matches, water

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def package():
    """Its extra input, `field`, has a default, as a charge has."""
    torch.manual_seed(0)
    return equi_export.export(InAField().double())


@pytest.fixture
def batch():
    """Only the first has the input. torch-sim's own `system_extras_map` then drops it for both."""
    structures = [water(), water()]
    structures[0].info["field"] = np.array([0.3, -1.0, 2.0])
    for atoms in structures:
        atoms.center(vacuum=5.0)
        atoms.pbc = True
    return structures


def test_each_system_has_its_own_extra_inputs(package, batch):
    model = Model(package)
    in_a_field, without = (Calculator(package).get_forces(atoms) for atoms in batch)
    assert np.abs(in_a_field - without).max() > 1e-2
    batch[1].info["field"] = np.zeros(3)
    state = ts.io.atoms_to_state(batch, torch.device("cpu"), torch.float64, system_extras_map={"field": "field"})
    assert_matches(model(state)["forces"], np.concatenate([in_a_field, without]))
    del batch[1].info["field"]
    assert_matches(model(model.state_of(batch))["forces"], np.concatenate([in_a_field, without]))
    bare = ts.io.atoms_to_state(batch[1], torch.device("cpu"), torch.float64)
    assert_matches(Model(package, use_defaults=True)(bare)["forces"], without)


def test_an_input_that_torch_sim_has_dropped_is_an_error_that_gives_the_line_to_write(package, batch):
    with pytest.raises(ValueError, match=r"needs field.*model\.state_of\(structures\)"):
        ts.static(batch, Model(package))


def test_a_model_with_no_energy_is_refused(package, monkeypatch):
    monkeypatch.setitem(package.manifest, "has_energy", False)
    with pytest.raises(ValueError, match="torch-sim needs forces"):
        Model(package)


def test_a_long_range_model_gets_the_positions_and_the_cell_of_each_system(batch):
    package = equi_export.export(Waves().double(), tabulate=False)
    batch[1].set_cell(batch[1].cell + np.tri(3))
    model, calculator = Model(package), Calculator(package)
    found = model(ts.io.atoms_to_state(batch, torch.device("cpu"), torch.float64))
    assert_matches(found["forces"], np.concatenate([calculator.get_forces(atoms) for atoms in batch]))
    assert_matches(found["stress"][1], voigt_6_to_full_3x3_stress(calculator.get_stress(batch[1])))
    assert_matches(calculator.get_stresses(batch[1]).sum(0), calculator.get_stress(batch[1]))


def test_the_manuals_example_keeps_the_inputs(package, batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package.save("model.pt2")
    monkeypatch.setattr(ts, "optimize", lambda *given, run=ts.optimize, **options: run(*given, **options, max_steps=5))
    exec(recipe_in("docs/simulators.md", "torch-sim"), recipe := {"structures": batch})
    for start, end, energy in zip(batch, recipe["relaxed"].to_atoms(), recipe["relaxed"].energy, strict=True):
        end.info = start.info
        assert_matches(energy, Calculator(package).get_potential_energy(end))
