"""MACE models as earlier releases stored them: converted and pickled, as state dicts, packages and a calculator."""

import gzip
import pickle

import ase.io
import pytest
import torch
from ase.calculators.mixing import SumCalculator

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from tests.support import ROOT, assert_matches, properties, small_mace, structures
from tests.workloads import mace_calculator, mace_of_shape, perovskite

needs_their_torch = pytest.mark.skipif(not torch.__version__.startswith("2.13."), reason="built with torch 2.13")


def unpacked(name, folder):
    (folder / name).write_bytes(gzip.decompress((ROOT / f"tests/stored/{name}.gz").read_bytes()))
    return folder / name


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


@needs_their_torch
def test_its_package_opens_and_matches(expected, tmp_path):
    path = unpacked("mace-1.pt2", tmp_path)
    assert_matches(properties(Calculator(path), perovskite(1)), expected, 1e-9)
    assert cli.main(["inspect", str(path)]) == 0


@pytest.fixture(scope="module")
def omol():
    """MACE's own calculator for the model from which omol-2.pt2 was made."""
    return mace_calculator(small_mace("omol", "4x0e+4x1o", max_ell=1, correlation=2, radial_MLP=[6]))


def with_info(name, **info):
    atoms = structures()[name]
    atoms.info.update(info)
    return atoms


@needs_their_torch
def test_a_package_with_extra_inputs_and_exchanges_opens_whole_and_matches(omol, float64, tmp_path):
    path = unpacked("omol-2.pt2", tmp_path)
    ours = Calculator(path)
    assert [one["name"] for one in ours.package.manifest["extra_inputs"]] == ["total_charge", "total_spin"]
    assert ours.package.manifest["exchanges"] == [32, 128]
    frames = [with_info("ethanol"), with_info("ethanol", charge=-1, spin=2), with_info("triclinic", charge=2)]
    for atoms in frames:
        assert_matches(properties(ours, atoms), properties(omol, atoms), 1e-9)
        assert_matches(ours.get_descriptors(atoms), omol.get_descriptors(atoms), 1e-9)
    assert cli.main(["inspect", str(path)]) == 0
    ase.io.write(tmp_path / "in.traj", frames)
    assert cli.main(["run", str(path), str(tmp_path / "in.traj"), "-o", str(tmp_path / "out.traj")]) == 0
    for labelled, atoms in zip(ase.io.read(tmp_path / "out.traj", ":"), frames, strict=True):
        assert_matches(properties(labelled.calc, labelled), properties(omol, atoms), 1e-9)


@needs_their_torch
def test_a_pickled_calculator_keeps_its_package_its_keys_and_its_dispersion(omol, float64, tmp_path, monkeypatch):
    from torch_dftd.torch_dftd3_calculator import TorchDFTD3Calculator

    def d3():
        return TorchDFTD3Calculator(dtype=torch.float64, damping="bj", xc="b3-lyp", cutoff=9.0, cnthr=9.0)

    class WithD3(pickle.Unpickler):
        def persistent_load(self, name):
            return d3()

    monkeypatch.chdir(unpacked("omol-2.pt2", tmp_path).parent)  # the pickle names it by a relative path
    with gzip.open(ROOT / "tests/stored/calculator-2.pkl.gz") as file:
        ours = WithD3(file).load()
    assert (ours.r_max, ours.available_heads, ours.parameters["dispersion_xc"]) == (6.0, ["Default"], "b3-lyp")
    # The first is the structure whose results it held when it was pickled.
    for name, charge in [("thin cell", -1), ("thin cell", 1), ("ethanol", 1)]:
        expected = properties(SumCalculator([omol, d3()]), with_info(name, charge=charge, spin=2))
        assert_matches(properties(ours, with_info(name, ion=charge, spin=2)), expected, 1e-9)
