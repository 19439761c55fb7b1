"""torch-sim drops `atoms.info`, so an ion must not pass for a neutral molecule."""

import numpy as np
import pytest
import torch
import torch_sim as ts

import equi_export
from equi_export.ase import Calculator
from equi_export.torchsim import Model
from tests.potentials.test_adapter_fields import InAField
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


def test_the_manuals_example_keeps_the_inputs(package, batch, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package.save("model.pt2")
    monkeypatch.setattr(ts, "optimize", lambda *given, run=ts.optimize, **options: run(*given, **options, max_steps=5))
    exec(recipe_in("docs/simulators.md", "torch-sim"), recipe := {"structures": batch})
    for start, end, energy in zip(batch, recipe["relaxed"].to_atoms(), recipe["relaxed"].energy, strict=True):
        end.info = start.info
        assert_matches(energy, Calculator(package).get_potential_energy(end))
