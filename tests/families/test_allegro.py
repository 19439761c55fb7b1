"""Allegro against NequIP's own calculator."""

import numpy as np
import pytest
import torch

import equi_export
from equi_export.ase import Calculator
from equi_export.compiler.passes.unfused import measure_unfused_work
from equi_export.compiler.tracing.trace import trace
from tests.support import assert_matches, frozen_subject, graph, properties, properties_of_outputs, structures
from tests.workloads import allegro_model, nequip_calculator

SPECIES = ["O", "H", "Sr", "C", "Ti"]
NARROW = {"num_scalar_features": 8, "num_tensor_features": 5}


@pytest.mark.filterwarnings("error:equi_export.export")
def test_its_products_are_fused_and_the_package_matches(float64):
    model = allegro_model(SPECIES, "float64", **NARROW)
    ours, reference = Calculator(equi_export.export(model)), nequip_calculator(model)
    manifest = ours.package.manifest
    assert [backend for layer, backend in manifest["backends"].items() if "allegro" in layer] == ["cpp"] * 3
    assert (manifest["layers"], manifest["exchanges"], manifest["unfused_share"]) == (1, [], 0)
    assert np.abs(reference.get_forces(structures()["thin cell"])).max() > 0.5
    for atoms in structures().values():
        assert_matches(properties(ours, atoms), properties(reference, atoms), 1e-9)


@pytest.mark.filterwarnings("error:equi_export")
@pytest.mark.parametrize(
    ("options", "tabulate"),
    [
        ({"num_layers": 3, "l_max": 1, "tp_path_channel_coupling": False, "parity": False}, False),
        ({"num_layers": 1, "avg_num_neighbors": dict(zip(SPECIES, [9.0, 5.0, 7.0, 6.0, 12.0]))}, True),
    ],
)
def test_other_shapes_match(options, tabulate, float64):
    model, atoms = allegro_model(SPECIES, "float64", **NARROW, **options), structures()["thin cell"]
    equi_export.convert(model).load_state_dict(model.state_dict())
    outputs = frozen_subject(model, tabulate)[0].module(*graph(atoms, 5.5))
    expected = properties(nequip_calculator(model), atoms)
    assert_matches(properties_of_outputs(outputs, atoms), expected, 2e-5 if tabulate else 1e-9)


def test_products_that_stay_in_plain_ops_are_reported(float64):
    model = allegro_model(SPECIES, "float64")
    for product in model.model.func.allegro.tps:
        product.register_forward_hook(lambda *_: None)  # a layer with a hook is left as it is
    subject, _ = frozen_subject(model)
    with torch.no_grad(), equi_export.backend("cpp"):
        traced = trace(subject.module, subject.signature, subject.axes)
    with pytest.warns(UserWarning, match=r"left about \d+% of this model's work unfused.*\[32, 9, 9, 9\]"):
        assert measure_unfused_work(traced.graph, traced.traced_sizes)["unfused_share"] > 0.3
