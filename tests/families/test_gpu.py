"""CUDA packages of a small SevenNet against SevenNetCalculator, on a GPU, real or simulated."""

import argparse

import numpy as np
import pytest
import torch
from sevenn.calculator import SevenNetCalculator

from benchmarks import gpu_check
from benchmarks.models import package_file
from equi_export.ase import Calculator
from tests.gpu_support import ON_A_GPU, further_export, simulated_only
from tests.support import assert_matches, properties, structures
from tests.workloads import perovskite, sevennet_model

pytestmark = ON_A_GPU


@pytest.fixture(scope="module")
def cuda_package(tmp_path_factory):
    options = argparse.Namespace(out=tmp_path_factory.mktemp("gpu") / "models", device=torch.device("cuda"), reuse=True)
    options.out.mkdir()
    return lambda tabulate: package_file(options, "sevennet", "toy", tabulate, lambda: sevennet_model("toy"))


@pytest.mark.parametrize("tabulate", [pytest.param(False, marks=further_export), True])
def test_energy_forces_and_stress_match(tabulate, cuda_package):
    ours = Calculator(cuda_package(tabulate))
    reference = SevenNetCalculator(sevennet_model("toy"), file_type="model_instance", device="cpu")
    assert np.abs(reference.get_forces(perovskite(1))).max() > 0.5
    for atoms in structures().values():
        assert_matches(properties(ours, atoms), properties(reference, atoms), 5e-5)


@simulated_only
def test_the_gpu_check_passes_its_rehearsal(cuda_package, tmp_path, capsys):
    folder = cuda_package(True).parents[1]
    assert gpu_check.main(["--rehearse", "--work", str(folder), "--out", str(tmp_path), "--stages", "SevenNet"]) == 0
    assert "SevenNet: passed" in capsys.readouterr().out
