"""A MACE as the first release stored it: converted and pickled, as a state dict, and as a package."""

import gzip

import pytest
import torch

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from tests.support import ROOT, assert_matches, properties
from tests.workloads import mace_calculator, mace_of_shape, perovskite


@pytest.fixture(scope="module")
def stored():
    with gzip.open(ROOT / "tests/stored/mace-1.pt.gz") as file:
        return torch.load(file, weights_only=False)


@pytest.fixture
def expected(float64):
    """The results of the e3nn model from which the files were made."""
    return properties(mace_calculator(mace_of_shape("mpa0", "toy")), perovskite(1))


def test_a_pickled_converted_mace_gives_its_sources_results(stored, expected):
    assert_matches(properties(mace_calculator(stored["converted"]), perovskite(1)), expected, 1e-10)


def test_its_state_dict_loads_into_a_newly_converted_mace(stored, expected):
    model = equi_export.convert(mace_of_shape("mpa0", "toy"))
    for weight in model.parameters():
        weight.data.normal_()
    model.load_state_dict(stored["state_dict"], strict=True)
    assert_matches(properties(mace_calculator(model), perovskite(1)), expected, 1e-10)


@pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="it was built with torch 2.13")
def test_its_package_opens_and_matches(expected, tmp_path):
    path = tmp_path / "mace.pt2"
    path.write_bytes(gzip.decompress((ROOT / "tests/stored/mace-1.pt2.gz").read_bytes()))
    assert_matches(properties(Calculator(path), perovskite(1)), expected, 1e-9)
    assert cli.main(["inspect", str(path)]) == 0
