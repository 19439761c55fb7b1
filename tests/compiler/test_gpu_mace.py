"""CUDA packages of MACE models against MACECalculator, on a GPU, real or simulated."""

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms

import equi_export
from benchmarks import gpu_cost
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.compiler.radial import tables
from tests.gpu_support import (
    ON_A_GPU,
    allowing_tf32,
    check_compile_and_run,
    further_export,
    narrow_offsets,
    recording,
    simulated_only,
    stderr_of_failure,
)
from tests.mace_models import source
from tests.potentials.test_mace import run_with_torch_alone
from tests.support import assert_matches, graph, properties, structures, to_device, water, with_short_tables
from tests.workloads import mace_calculator, perovskite

pytestmark = ON_A_GPU
FULL_SIZE = ("mpa0", "medium", True)


@pytest.mark.parametrize(
    "kind",
    [
        ("mp0", "toy", False),
        ("mp0", "toy", True),
        pytest.param(("mpa0", "toy", False), marks=further_export),
        pytest.param(("mpa0", "toy", True), marks=further_export),
        FULL_SIZE,
    ],
    ids=str,
)
def test_energy_forces_and_stress_match(kind, cuda_package):
    reference, ours = mace_calculator(source(*kind[:2])), Calculator(cuda_package(*kind))
    assert "triton" in ours.package.manifest["backends"].values()
    assert ours.package.manifest["size_limits"] == []
    assert np.abs(reference.get_forces(perovskite(1))).max() > 0.5
    known = [atoms for atoms in structures().values() if set(atoms.numbers) <= set(ours.package.manifest["elements"])]
    for atoms in [perovskite(1), Atoms("O")] if kind == FULL_SIZE else known:
        assert_matches(properties(ours, atoms), properties(reference, atoms), 5e-5)
    assert ours.get_potential_energy(Atoms()) == 0


def test_charge_and_spin_match_with_tables_that_each_call_computes(mace, monkeypatch):
    monkeypatch.setattr(tables, "MAX_STORED_BYTES", 0)
    with allowing_tf32():  # which must change neither the tables nor what the package is verified against
        ours = Calculator(mace("omol"), device="cuda", tabulate=True, elements=["H", "O"])
        assert torch.get_float32_matmul_precision() == "high"
    reference, atoms = mace_calculator(mace("omol")), water()
    for state in ({"charge": 1, "spin": 2}, {"charge": -2}):
        atoms.info.update(state)
        assert_matches(properties(ours, atoms), properties(reference, atoms), 1e-5)
    assert_matches(ours.get_descriptors(atoms), reference.get_descriptors(atoms), 1e-5)
    atoms.info["charge"] = 6
    with pytest.raises(ValueError, match="from -5 to 5"):
        ours.get_forces(atoms)
    assert ours.get_potential_energy(Atoms()) == 0


@further_export
def test_compile_and_run_label_a_file_as_the_source_does(tmp_path):
    """The main job, through the two commands."""
    torch.save(source("mpa0", "toy"), model := tmp_path / "mace.model")
    check_compile_and_run(model, mace_calculator(source("mpa0", "toy")), tmp_path)


def test_a_system_past_32767_edges_matches(cuda_package):
    atoms, ours = perovskite((5, 5, 4)), Calculator(cuda_package(), skin=0)
    assert_matches(properties(ours, atoms), properties(mace_calculator(source("mp0", "toy")), atoms), 5e-5)
    assert ours._members[0].neighbours.pairs.shape[1] > 35_000


def test_a_pair_at_a_tenth_of_an_angstrom_matches(cuda_package):
    atoms = pair("OTi", 0.1)
    assert_matches(
        Calculator(cuda_package()).get_forces(atoms), mace_calculator(source("mp0", "toy")).get_forces(atoms), 5e-5
    )


def test_a_bad_edge_past_the_32767th_fails_the_packages_own_assertion(cuda_package, tmp_path):
    torch.save(inputs := graph(perovskite((5, 5, 4)), 6.0, torch.float32), tmp_path / "inputs.pt")
    assert len(inputs[2]) > 35_000
    code = """
import sys, torch, torch._inductor.codecache
numbers, ends, vectors, owned = (x.cuda() for x in torch.load(sys.argv[2]))
ends[0, -1] = 500
torch._inductor.aoti_load_package(sys.argv[1])(numbers, ends, vectors, owned)["forces"].cpu()
"""
    assert "range" in stderr_of_failure(code, cuda_package(), tmp_path / "inputs.pt")


def test_a_cuda_package_needs_only_torch_and_leaves_its_inputs_alone(cuda_package, tmp_path):
    package = equi_export.load(cuda_package())
    calls = [to_device(graph(atoms, 6.5, torch.float32)) for atoms in (Atoms(), perovskite(1))]
    calls.append([x.int() if x.dtype == torch.int64 else x.mT.contiguous().mT if x.ndim > 1 else x for x in calls[1]])
    kept = [x.clone() for x in calls[1]]
    results, _ = run_with_torch_alone(package.path, calls, tmp_path)
    assert_matches(results, [package(*inputs) for inputs in (calls[0], calls[1], calls[1])], 2e-5)
    assert all(map(torch.equal, calls[1], kept))


def pair(symbols, distance):
    return Atoms(symbols, positions=[(1, 1, 1), (1 + distance, 1, 1)], cell=[20] * 3, pbc=True)


def test_bad_input_is_an_ordinary_error_and_the_gpu_lives_on(cuda_package, tmp_path, capsys):
    calculator = Calculator(path := with_short_tables(cuda_package(), tmp_path / "short.pt2"))
    expected = calculator.get_forces(pair("OTi", 0.21))
    for atoms, message in [
        (pair("OTi", 0.19), "tables end at 0.2"),  # with no new neighbour list
        (pair("OTi", 0.2), "tables end at 0.2"),
        (pair("OTi", 0), "atoms . and . are at the same position"),
        (pair("OAu", 2), "the model lacks"),
    ]:
        for _ in range(2):
            with pytest.raises(ValueError, match=message):
                calculator.get_forces(atoms)
        ase.io.write(tmp_path / "bad.extxyz", atoms)
        assert cli.main(["run", str(path), str(tmp_path / "bad.extxyz"), "-o", str(tmp_path / "o.extxyz")])
        assert message.split()[-1] in capsys.readouterr().err
    assert_matches(calculator.get_forces(pair("OTi", 0.21)), expected, 2e-5)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_loading_on_another_gpu_leaves_the_current_one(cuda_package):
    calculators = [Calculator(cuda_package(), device=device) for device in ("cuda:0", "cuda:1")]
    assert torch.cuda.current_device() == 0
    assert_matches(*(calculator.get_forces(perovskite(1)) for calculator in calculators), 2e-5)
    assert torch.cuda.current_device() == 0


@simulated_only
def test_an_ase_step_sends_positions_and_cell_and_waits_once(cuda_package):
    atoms, ours = perovskite(2), Calculator(cuda_package())
    properties(ours, atoms)
    atoms.set_cell(atoms.cell * 0.995, scale_atoms=True)
    atoms.rattle(0.02, seed=5)
    with recording() as activity:
        found = properties(ours, atoms)
    assert (activity.waits, activity.uploaded_bytes) == (1, atoms.positions.nbytes + atoms.cell.array.nbytes)
    assert_matches(found, properties(mace_calculator(source("mp0", "toy")), atoms), 5e-5)


@simulated_only
def test_a_call_of_the_full_size_package_is_lean(cuda_package):
    package, inputs = equi_export.load(cuda_package(*FULL_SIZE)), to_device(graph(pair("OTi", 2), 6.0, torch.float32))
    with recording() as activity:
        package(*inputs)
    assert len(activity.triton_launches) <= 50, [kernel.name for kernel, _ in activity.triton_launches]
    assert set(activity.aten_launches) <= {"sort"}
    assert activity.waits == 0


@simulated_only
@pytest.mark.parametrize("kind", [FULL_SIZE, ("mp0", "toy", False)], ids=str)
def test_no_offset_can_overflow(kind, cuda_package):
    few, many = (to_device(graph(atoms, 4.0, torch.float32)) for atoms in (pair("OTi", 2), perovskite(1)))
    assert narrow_offsets(equi_export.load(cuda_package(*kind)), few, many) == []


@simulated_only
def test_the_full_size_kernels_stay_within_their_counts(cuda_package):
    package = equi_export.load(cuda_package(*FULL_SIZE))
    cost = gpu_cost.cost_of(package, channels=128)
    convolutions = [row for row in cost["kernels"] if "convolution" in row["kernel"]]
    # The least is one product for each term, and for each coefficient of a table.
    assert 400 < cost["instructions_per_edge"] <= 950
    assert cost["instructions_per_skin_edge"] < cost["instructions_per_edge"] / 12
    assert cost["table_bytes_per_edge"] == 2 * 14 * 128 * 16  # both ways, for each path and channel
    assert cost["spilled_bytes"] == 0
    assert min(row["warps_an_sm"] for row in convolutions) >= 12
    assert [row["kernel"] for row in convolutions] == [choice["kernel"] for choice in package.manifest["kernel_forms"]]
    assert {row["tensor_cores"] for row in cost["kernels"] if row["kernel"] == "multiply_blocks"} == {True}


@pytest.mark.parametrize("tabulate", [False, True])
def test_a_package_gives_the_same_results_if_the_process_allows_tf32(tabulate, cuda_package):
    expected = properties(Calculator(cuda_package(tabulate=tabulate)), perovskite(1))
    with allowing_tf32():
        assert_matches(properties(Calculator(cuda_package(tabulate=tabulate)), perovskite(1)), expected, 2e-6)
