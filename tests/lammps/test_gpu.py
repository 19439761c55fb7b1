"""CUDA packages in LAMMPS against MACECalculator, on a GPU, real or simulated."""

from ase import Atoms

from equi_export.package.archive import read_manifest, write_package
from tests import simulated_gpu
from tests.gpu_support import ON_A_GPU, simulated_only
from tests.lammps.launch import write_data
from tests.lammps.scripts import assert_recorded_matches, needs_lammps, outcomes_of, record, start, without_exchanges
from tests.mace_models import source
from tests.workloads import mace_calculator, perovskite

pytestmark = ON_A_GPU
# What a launcher that we do not know leaves: no rank of its own, and that of the batch script.
UNKNOWN_LAUNCHER = ("env", "-u", "MPI_LOCALRANKID", "SLURM_LOCALID=0")


@needs_lammps
def test_exchanges_and_a_shell_match_on_two_ranks_and_another_gpu_is_refused(plugin, cuda_package, tmp_path):
    cluster = perovskite((2, 1, 1))
    cluster.translate([1, 1, 1])
    cluster.cell = [80, 20, 20]  # the second rank has no atoms
    systems = {"crystal": perovskite((2, 1, 1)), "cluster": cluster}
    for name, atoms in systems.items():
        write_data(tmp_path / name, atoms)
    write_package(cuda_package(), {**read_manifest(cuda_package()), "gpu_architecture": "sm_52"}, tmp_path / "old.pt2")
    scripts = [start("old.pt2", "crystal"), *(start(cuda_package(), name) + record(name) for name in systems)]
    scripts.append(start(without_exchanges(cuda_package(), tmp_path), "crystal") + record("shell"))
    outcomes = outcomes_of(2, plugin, scripts, tmp_path, through=UNKNOWN_LAUNCHER)
    refusal, *others = outcomes[0]["errors"]
    assert "old.pt2 was built for a GPU of architecture sm_52, and GPU 0 is sm_" in refusal
    assert others == ["", "", ""]
    for name in [*systems, "shell"]:
        assert_recorded_matches(tmp_path, name, mace_calculator(source("mp0", "toy")), 5e-5)
    if simulated_gpu.is_active():
        assert [outcome["gpus"] for outcome in outcomes] == [[0], [1]]


@needs_lammps
@simulated_only
def test_replicas_of_one_rank_get_a_gpu_each(plugin, cuda_package, tmp_path):
    write_data(tmp_path / "data", Atoms("OTi", positions=[(1, 1, 1), (3, 1, 1)], cell=[20] * 3, pbc=True))
    # Only one replica loads a package again, and it must not wait for the other.
    script = f"{start(cuda_package(), 'data')}run 0\npartition yes 2 pair_coeff * * {cuda_package()} O Ti Sr\nrun 0"
    options = ["-partition", "2x1", "-in", "none"]
    outcomes = outcomes_of(2, plugin, [script], tmp_path, options, through=UNKNOWN_LAUNCHER)
    assert outcomes == [{"errors": [""], "gpus": [gpu]} for gpu in (0, 1)]
