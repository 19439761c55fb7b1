"""A converted Allegro as an earlier release stored it, against NequIP's own calculator on the plain model."""

import gzip

import pytest
import torch

import equi_export
from tests.support import ROOT, assert_matches, properties
from tests.workloads import allegro_model, nequip_calculator, perovskite

SHAPE = {
    "l_max": 1,
    "num_scalar_features": 4,
    "num_tensor_features": 3,
    "radial_chemical_embed_dim": 4,
    "scalar_embed_mlp_hidden_layers_width": 4,
    "allegro_mlp_hidden_layers_width": 4,
    "readout_mlp_hidden_layers_width": 4,
}


@pytest.fixture
def source(float64):
    """The model from which the file was made."""
    return allegro_model(["O", "Sr", "Ti"], "float64", **SHAPE)


@pytest.fixture
def stored():
    with gzip.open(ROOT / "tests/stored/allegro-2.pt.gz") as file:
        return torch.load(file, weights_only=False)


def results(model):
    with equi_export.backend("aten"):  # which compiles no kernel
        return properties(nequip_calculator(model), perovskite(1))


def test_a_pickled_converted_allegro_gives_its_sources_results(source, stored):
    assert abs(results(source)["forces"]).max() > 0.01
    assert_matches(results(stored["converted"]), results(source), 1e-10)


def test_its_state_dict_loads_into_a_newly_converted_allegro(source, stored):
    model = equi_export.convert(source)
    expected = results(source)
    for weight in model.parameters():
        weight.data.normal_()
    model.load_state_dict(stored["state_dict"], strict=True)
    assert_matches(results(model), expected, 1e-10)
