"""Our D3 against torch-dftd's, on the CPU and on a GPU, real or simulated. No test here needs a package."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.build import bulk, graphene
from hypothesis import assume, given
from hypothesis import strategies as st

from benchmarks.dispersion import torch_dftd
from equi_export.dispersion import correction
from equi_export.dispersion.correction import Dispersion
from tests.gpu_support import ON_A_GPU, recording, simulated_only
from tests.support import assert_matches, properties, run_python, structures, water
from tests.workloads import perovskite

pytest.importorskip("torch_dftd")
pytestmark = pytest.mark.filterwarnings("ignore:Creating a tensor from a list")

BOUNDS = {torch.float64: 1e-9, torch.float32: 5e-5}
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=ON_A_GPU)])


def d3(device="cpu", dtype=torch.float64, **settings):
    return Dispersion({f"dispersion_{name}": value for name, value in settings.items()}, torch.device(device), dtype)


def assert_like_torch_dftd(ours, batch):
    for atoms, found in zip(batch, ours.results(batch), strict=True):
        expected = properties(theirs := torch_dftd(ours.settings), atoms)
        if atoms.pbc.any():
            expected["stress"] = theirs.get_stress(atoms)
        assert_matches({name: found[name] for name in expected}, expected, BOUNDS[ours.dtype])


@devices
@pytest.mark.parametrize("dtype", BOUNDS)
@pytest.mark.parametrize("damping", ["bj", "bjm", "zero", "zerom"])
def test_a_batch_of_crystals_slabs_and_molecules_matches(damping, dtype, device):
    batch = [atoms for name, atoms in structures().items() if name != "crystal"]
    assert_like_torch_dftd(d3(device, dtype, damping=damping, xc="b2-plyp", cutoff=9.0, coord_cutoff=7.0), batch)


@devices
@pytest.mark.parametrize("dtype", BOUNDS)
def test_the_far_pairs_of_sevennets_cutoff_are_not_lost_to_rounding(dtype, device):
    atoms = bulk("Si")
    atoms.rattle(0.2, seed=1)
    assert_like_torch_dftd(d3(device, dtype, cutoff=50.2), [atoms])


@given(st.integers(0, 2**32 - 1), st.tuples(*[st.booleans()] * 3), st.floats(3, 40), st.floats(1, 14))
def test_any_cell_any_elements_and_any_periodic_directions_match(seed, pbc, side, cutoff):
    rng = np.random.default_rng(seed)
    cell, count = side * (np.eye(3) + rng.uniform(-0.6, 0.6, (3, 3)))[rng.permutation(3)], int(min(side**2 / 6, 200))
    assume(abs(np.linalg.det(cell)) > 0.3 * side**3)
    atoms = Atoms(rng.integers(1, 95, count), cell=cell, pbc=pbc, scaled_positions=rng.uniform(0, 1, (count, 3)))
    atoms.positions += rng.integers(-3, 4, (count, 3)) * pbc @ cell
    ours = d3(cutoff=cutoff, coord_cutoff=cutoff * rng.uniform(0.5, 1.2))
    [found], theirs = ours.results([atoms]), torch_dftd(ours.settings)
    assert found["energy"] == pytest.approx(theirs.get_potential_energy(atoms), rel=1e-9)
    assert found["forces"] == pytest.approx(theirs.get_forces(atoms), rel=1e-9, abs=1e-11)


def test_each_atom_of_a_large_supercell_has_the_results_of_its_small_cell():
    small, large = d3(dtype=torch.float32).results([perovskite(1), perovskite(1).repeat((12, 5, 7))])
    for name in ("energies", "forces", "virials"):
        assert_matches(large[name], np.concatenate([small[name]] * 420), 5e-5)


def test_molecules_far_apart_keep_their_precision_and_a_sheet_needs_no_third_vector():
    far, sheet = water(), graphene(size=(2, 1, 1))
    far.positions += 9e6
    alone, both, empty = d3(dtype=torch.float32).results([water(), water() + far, Atoms()])
    assert_matches(both["forces"], np.vstack([alone["forces"]] * 2), 5e-5)
    assert (empty["energy"], empty["forces"].shape) == (0, (0, 3))
    (boxed := sheet.copy()).center(vacuum=3, axis=2)
    assert d3().results([sheet])[0]["energy"] == pytest.approx(torch_dftd(d3().settings).get_potential_energy(boxed))


def test_the_result_does_not_depend_on_the_threads():
    found = []
    for count in (1, 2):
        torch.set_num_threads(count)
        found.append(d3(dtype=torch.float32).forces([perovskite(2)]))
    assert np.array_equal(*found)


@devices
def test_without_a_compiler_it_warns_and_gives_the_same(device, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    monkeypatch.setattr(correction, "missing_triton", lambda _: "Triton is not installed")
    monkeypatch.setattr(correction, "_backend", correction._backend.__wrapped__)
    with pytest.warns(RuntimeWarning, match="many times slower"):
        assert_like_torch_dftd(d3(device, cutoff=9.0, coord_cutoff=7.0), [perovskite(1), water()])


@pytest.mark.parametrize(
    ("atoms", "cutoff", "message"),
    [(Atoms("Am"), 9, "none for Am"), (Atoms("X"), 9, "none for X"), (bulk("Cu"), 9000, "limit .* is 200 Å")],
)
def test_what_d3_cannot_compute_is_refused(atoms, cutoff, message):
    with pytest.raises(ValueError, match=message):
        d3(cutoff=cutoff).results([atoms])


def test_a_missing_library_is_named():
    code = "from equi_export.cli import main; main(['run', 'model.pt2', 'README.md', '-o', 'out.xyz', '--dispersion'])"
    assert "pip install torch-dftd" in run_python(code, blocked=["torch_dftd"]).stderr


@pytest.mark.gpu
@simulated_only
def test_a_batch_takes_three_launches_and_waits_once():
    ours, batch = d3("cuda", torch.float32, cutoff=6.0), [perovskite(1), water(), perovskite(1)]
    ours.results(batch)
    with recording() as activity:
        ours.results(batch)
    assert (len(activity.triton_launches), activity.waits) == (3, 1)
