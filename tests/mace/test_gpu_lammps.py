"""CUDA packages in LAMMPS against MACECalculator, on a GPU, real or simulated."""

import numpy as np
import pytest
from ase import Atoms

from benchmarks.lammps_launch import missing_lammps, write_data
from benchmarks.workloads import mace_calculator, perovskite
from tests.gpu_support import ON_A_GPU
from tests.mace.models import source
from tests.support import assert_matches, run_lammps

pytestmark = ON_A_GPU


@pytest.mark.skipif(bool(missing_lammps()), reason=str(missing_lammps()))
def test_lammps_refuses_a_close_pair_and_then_runs(cuda_package, tmp_path):
    write_data(tmp_path / "close", Atoms("OTi", positions=[(1, 1, 1), (1.1, 1, 1)], cell=[20] * 3, pbc=True))
    write_data(tmp_path / "crystal", perovskite(2))
    refusal, found = run_lammps(1, cuda_package(), [{"data": "close"}, {"data": "crystal"}], tmp_path)
    assert "compute_forces failure" in refusal
    expected = mace_calculator(source("mp0", "toy")).get_forces(perovskite(2))
    assert_matches(np.reshape(found["forces"], (-1, 3)), expected, 5e-5)
