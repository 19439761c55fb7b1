"""torch-sim on a CUDA package of a small SevenNet, against SevenNet's own calculator on the CPU.

Without a real GPU: scripts/simulated-gpu.sh torchsim -m pytest tests/torchsim/test_gpu.py
"""

import functools

import numpy as np
import pytest
import torch
import torch_sim as ts
from ase import Atoms, units
from ase.md.verlet import VelocityVerlet
from ase.stress import voigt_6_to_full_3x3_stress
from sevenn.calculator import SevenNetCalculator
from torch_dftd.torch_dftd3_calculator import TorchDFTD3Calculator
from torch_sim.integrators.nve import NVEState
from torch_sim.neighbors import torch_nl_linked_cell, torchsim_nl, vesin_nl

import equi_export
from equi_export.torchsim import Model
from tests.gpu_support import ON_A_GPU, real_only
from tests.support import assert_matches, properties, structures, water
from tests.workloads import perovskite, sevennet_model

pytestmark = [*ON_A_GPU, pytest.mark.slow]
state_of = functools.partial(ts.io.atoms_to_state, device=torch.device("cuda"), dtype=torch.float64)


@pytest.fixture(scope="module")
def package(shared_file):
    def write(path):
        equi_export.export(sevennet_model("toy"), path=path, device="cuda", tabulate=True)

    return equi_export.load(shared_file("toy-cuda.pt2", write))


@pytest.fixture(scope="module")
def sevennet():
    return SevenNetCalculator(sevennet_model("toy"), file_type="model_instance", device="cpu")


# torch-sim's default list has CUDA kernels of its own, which the simulated GPU cannot run.
@pytest.mark.parametrize("neighbour_list", [pytest.param(torchsim_nl, marks=real_only), vesin_nl, torch_nl_linked_cell])
def test_a_batch_of_crystals_slabs_and_molecules_matches(neighbour_list, package, sevennet):
    batch = [atoms for name, atoms in structures().items() if name != "crystal"]
    state, expected = state_of(batch), [properties(sevennet, atoms) for atoms in batch]
    found = Model(package, neighbor_list_fn=neighbour_list)(state)
    assert all(value.is_cuda for value in found.values())
    assert max(np.abs(one["forces"]).max() for one in expected) > 0.5
    for i, one in enumerate(expected):
        assert_matches(
            [found["energy"][i], found["forces"][state.system_idx == i]], [one["energy"], one["forces"]], 5e-5
        )
        if "stress" in one:
            assert_matches(found["stress"][i], voigt_6_to_full_3x3_stress(one["stress"]), 5e-5)


def test_d3_is_added_on_the_gpu(package, sevennet):
    batch, d3 = [perovskite(1), water()], TorchDFTD3Calculator(damping="bj", cutoff=9.0, cnthr=9.0)
    found = Model(package, neighbor_list_fn=vesin_nl, dispersion=True, dispersion_cutoff=9.0)(state_of(batch))
    assert_matches(found["forces"], np.vstack([sevennet.get_forces(x) + d3.get_forces(x) for x in batch]), 5e-5)


def test_batched_dynamics_follows_ases_with_the_source_model(package, sevennet):
    starts, model = [perovskite(1), water()], Model(package, neighbor_list_fn=vesin_nl)
    state = state_of(starts)
    first = {name: value for name, value in model(state).items() if name in ("energy", "forces")}
    state = NVEState.from_state(state, momenta=torch.zeros_like(state.positions), **first)
    for _ in range(10):
        state = ts.nve_step(state, model, dt=units.fs)
    for start, ours in zip(starts, state.to_atoms(), strict=True):
        theirs = start.copy()
        theirs.calc = sevennet
        VelocityVerlet(theirs, units.fs).run(10)
        assert np.abs(theirs.positions - start.positions).max() > 1e-3
        assert_matches(ours.positions - start.positions, theirs.positions - start.positions, 5e-5)


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Atoms("Og"), "118|Og"),
        (Atoms("OH"), "same position"),
        (Atoms("OH", positions=[(0, 0, 0), (np.nan, 0, 1)]), "not finite"),
    ],
)
def test_a_bad_system_is_an_ordinary_error_and_the_gpu_lives_on(bad, cause, package, sevennet):
    model = Model(package, neighbor_list_fn=vesin_nl)
    with pytest.raises(ValueError, match=cause):
        model(state_of([water(), bad]))
    assert_matches(model(state_of([water()]))["forces"], sevennet.get_forces(water()), 5e-5)
