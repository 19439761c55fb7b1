"""State dicts between a MACE and its converted copy, and those that the release stored."""

import copy
import gzip
import io

import pytest
import torch

import equi_export
from tests.conversion.state_dicts import assert_state_dicts_go_both_ways
from tests.mace_models import cuet_config
from tests.support import ROOT, assert_matches, properties, small_mace, water
from tests.workloads import mace_calculator, perovskite


@pytest.fixture(autouse=True)
def _nothing_to_compile():
    with equi_export.backend("aten"):
        yield


def results(model, atoms=None):
    return properties(mace_calculator(model, head=model.heads[-1]), atoms or perovskite(1))


def tiny(library):
    options = {"cueq_config": cuet_config()} if library == "cuet" else {}
    return small_mace("mp0", "2x0e+2x1o", max_ell=1, correlation=2, radial_MLP=[4], **options)


@pytest.mark.parametrize("name", ["mp0", "multi-head", "nonlinear"])
def test_each_loads_strictly_into_the_other(name, mace):
    assert_state_dicts_go_both_ways(mace(name), results)


def test_a_model_on_cuet_does_too():
    assert_state_dicts_go_both_ways(tiny("cuet"), results)


def test_copies_pickles_and_casts_keep_the_sources_keys(mace):
    source = mace("mp0")
    buffer = io.BytesIO()
    torch.save(copy.deepcopy(equi_export.convert(source)).float(), buffer)
    reopened = torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)
    rounded = copy.deepcopy(source).float()
    reopened.load_state_dict(rounded.state_dict())
    source.load_state_dict(reopened.state_dict())
    assert_matches(results(source), results(mace("mp0")), 2e-5)


@pytest.mark.parametrize(
    "key",
    [
        "products.0.symmetric_contractions.contractions.1.U_matrix_3",
        "interactions.1.conv_tp._compiled_main_left_right._w3j_1_1_2",
    ],
)
def test_another_basis_is_refused(key, mace):
    converted = equi_export.convert(mace("mp0"))
    state = converted.state_dict()
    state[key].neg_()
    with pytest.raises(RuntimeError, match=key.rpartition(".")[2] + " differs"):
        converted.load_state_dict(state)


@pytest.mark.parametrize("library", ["e3nn", "cuet"])
def test_what_the_release_stored_gives_its_stored_results(library):
    with gzip.open(ROOT / "tests/stored/converted-mace-1.pt.gz") as file:
        pickled, state, expected = torch.load(file, weights_only=False)[library]
    assert any(".conv_tp.product." in key and key.endswith("coefficients") for key in state)
    fresh = equi_export.convert(tiny(library))
    fresh.load_state_dict(state)
    assert_matches([results(one, water()) for one in (pickled, fresh)], [expected] * 2)
