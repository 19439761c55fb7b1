"""NequIP models against NequIP's own calculator."""

import numpy as np
import pytest
import torch
from nequip.model import NequIPGNNModel
from nequip.utils.global_state import set_global_state

import equi_export
from equi_export.ase import Calculator
from tests.support import (
    assert_matches,
    frozen_subject,
    fused_convolutions,
    graph,
    properties,
    properties_of_outputs,
    structures,
    subject_of,
)
from tests.workloads import nequip_calculator as reference

SPECIES = ["O", "H", "Sr", "C", "Ti"]


def nequip(dtype, type_names=SPECIES, **options):
    set_global_state()
    return NequIPGNNModel(
        seed=1,
        model_dtype=dtype,
        type_names=type_names,
        r_max=4.5,
        num_layers=3,
        l_max=2,
        num_features=[8, 5, 3],
        radial_mlp_width=16,
        avg_num_neighbors=3.0,
        per_type_energy_scales=dict.fromkeys(type_names, 3.0),
        per_type_energy_shifts={name: -1000.0 - i for i, name in enumerate(type_names)},
        **options,
    ).eval()


def test_the_package_matches(float64):
    zbl = {"_target_": "nequip.nn.pair_potential.ZBL", "units": "metal", "chemical_species": SPECIES}
    model = nequip("float64", pair_potential=zbl, parity=False)
    ours = Calculator(equi_export.export(model))
    assert [backend for layer, backend in ours.package.manifest["backends"].items() if "tp_scatter" in layer] == [
        "cpp"
    ] * 3
    assert len(ours.package.manifest["exchanges"]) == 2
    assert np.abs(reference(model).get_forces(structures()["thin cell"])).max() > 0.5
    for atoms in structures().values():
        assert_matches(properties(ours, atoms), properties(reference(model), atoms), 1e-9)


@pytest.mark.parametrize("dtype", [None, torch.float64])
def test_a_float32_model_with_cutoffs_for_each_pair(dtype):
    model, atoms = nequip("float32", per_edge_type_cutoff={"O": 3.5, "Ti": {"Sr": 3.0}}), structures()["thin cell"]
    subject = subject_of(model, dtype=dtype)
    expected = properties(reference(model), atoms)
    torch.set_default_dtype(torch.float32)
    outputs = subject.module(*graph(atoms, 5.0, subject.dtype))
    assert outputs["forces"].dtype == (dtype or torch.float32)
    assert_matches(properties_of_outputs(outputs, atoms), expected, 2e-5)


def test_cutoffs_for_each_pair_can_be_tabulated():
    model = nequip("float32", per_edge_type_cutoff={"H": 2.0, "C": 1.83, "O": 4.5})
    subject, manifest = frozen_subject(model, tabulate=True, elements=["H", "C", "O"])
    assert (manifest["layers"], manifest["tables"]["pairs"]) == (3, 3)
    assert fused_convolutions(subject) == 3
    atoms = structures()["ethanol"]
    outputs = subject.module(*graph(atoms, 5.0, subject.dtype))
    assert_matches(properties_of_outputs(outputs, atoms), properties(reference(model), atoms), 2e-5)


def test_types_that_are_not_elements_are_refused():
    with pytest.raises(equi_export.ExportError, match="'bead' is not an element"):
        equi_export.export(nequip("float32", ["H", "bead"]))
