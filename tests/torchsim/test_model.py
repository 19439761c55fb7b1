"""torch-sim on the trained 7net-0, against SevenNet's own calculator."""

import copy
import gzip

import numpy as np
import pytest
import torch
import torch_sim as ts
from ase import Atoms
from ase.build import bulk, graphene
from ase.filters import UnitCellFilter
from ase.optimize import BFGS
from ase.stress import voigt_6_to_full_3x3_stress
from ase.units import Bohr
from sevenn.calculator import SevenNetCalculator
from torch_dftd.torch_dftd3_calculator import TorchDFTD3Calculator
from torch_sim.models.interface import validate_model_outputs
from torch_sim.neighbors import torch_nl_linked_cell, torchsim_nl, vesin_nl

import equi_export
from equi_export.ase import Calculator
from equi_export.package.loader import Package
from equi_export.torchsim import Model
from tests.recipes import recipe_in
from tests.support import ROOT, assert_matches, properties, structures, water

pytestmark = pytest.mark.slow


@pytest.fixture(scope="session")
def package(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EQUI_EXPORT_CACHE", str(tmp_path_factory.mktemp("cache")))
        package = Model("7net-0").package
        patch.setattr(equi_export, "export", None)
        assert Calculator("7net-0").package.path == package.path
    return package


@pytest.fixture(scope="session")
def sevennet():
    return SevenNetCalculator("7net-0", device="cpu")


@pytest.fixture(scope="session")
def references(sevennet):
    left_handed = structures()["triclinic"]
    left_handed.set_cell(left_handed.cell[[1, 0, 2]])
    sheet = graphene(size=(2, 1, 1))  # its third cell vector is zero
    sheet.rattle(0.05, seed=1)
    batch = [*(atoms for name, atoms in structures().items() if name != "crystal"), left_handed, sheet]
    return batch, [properties(sevennet, _in_a_box(atoms)) for atoms in batch]


def _in_a_box(atoms):
    boxed = atoms.copy()
    if atoms.pbc.any():
        boxed.cell = atoms.cell.complete() * np.where(atoms.cell.lengths(), 1, 30)[:, None]
    return boxed


def state_of(batch):
    return ts.io.atoms_to_state(batch, torch.device("cpu"), torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_torch_sims_own_validator(package, dtype):
    validate_model_outputs(Model(package, dtype=dtype), torch.device("cpu"), dtype)


@pytest.mark.parametrize("neighbour_list", [torchsim_nl, vesin_nl, torch_nl_linked_cell])
def test_a_batch_of_crystals_slabs_and_molecules_matches(neighbour_list, package, references):
    batch, expected = references
    state = state_of(batch)
    found = Model(package, neighbor_list_fn=neighbour_list)(state)
    assert max(np.abs(one["forces"]).max() for one in expected) > 1
    for i, (atoms, one) in enumerate(zip(batch, expected)):
        own = state.system_idx == i
        ours = [found["energy"][i], found["energies"][own].sum(), found["forces"][own]]
        assert_matches(ours, [one["energy"], one["energy"], one["forces"]], 2e-5)
        if "stress" in one:
            assert_matches(found["stress"][i], voigt_6_to_full_3x3_stress(one["stress"]), 2e-5)
        elif atoms.cell.rank < 3:
            assert not found["stress"][i].any()


def test_d3_is_added_to_each_system_with_sevennets_cutoff(package, references):
    batch = references[0]
    state, d3 = state_of(batch), TorchDFTD3Calculator(damping="bj", cutoff=9000**0.5 * Bohr, dtype=torch.float64)
    found, plain = Model(package, dispersion=True)(state), Model(package)(state)
    for i, atoms in enumerate(batch):
        if len(atoms) < 10 or not atoms.pbc.all():  # torch-dftd takes long over a crystal
            expected, own = properties(d3, _in_a_box(atoms)), state.system_idx == i
            added = {name: found[name] - plain[name] for name in found}
            assert_matches([added["energy"][i], added["forces"][own]], [expected["energy"], expected["forces"]], 5e-5)
            if "stress" in expected:
                assert_matches(added["stress"][i], voigt_6_to_full_3x3_stress(expected["stress"]), 5e-5)


def test_a_committee_gives_its_members_mean_and_variance(package, tmp_path):
    (other := tmp_path / "mace.pt2").write_bytes(gzip.decompress((ROOT / "tests/stored/mace-1.pt2.gz").read_bytes()))
    state = state_of([water(), structures()["thin cell"]])
    found, members = Model([package, other])(state), [Model(one)(state) for one in (package, other)]
    for name in ("energy", "forces", "stress"):
        first, second = (one[name] for one in members)
        assert_matches([found[name], found[f"{name}_var"]], [(first + second) / 2, (first - second) ** 2 / 4], 1e-6)


def test_a_model_that_is_not_local_sees_one_system_at_a_time(package, monkeypatch):
    state, sizes, call = state_of([water(), structures()["thin cell"]]), [], Package.__call__
    monkeypatch.setattr(Package, "__call__", lambda self, *x: sizes.append(len(x[0])) or call(self, *x))
    together = Model(package)(state)
    monkeypatch.setitem(package.manifest, "local", False)
    assert_matches(Model(package)(state), together, 2e-5)
    assert sizes == [8, 3, 5]


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (Atoms("Og"), "118|Og"),
        (Atoms("OH"), "same position"),
        (Atoms("OH", positions=[(0, 0, 0), (np.nan, 0, 1)]), "in system 1, .* are not finite"),
        (Atoms("O", cell=[3, 3, 0], pbc=True), "in system 1, .* lacks a vector"),
    ],
)
def test_a_bad_system_is_an_error(bad, cause, package):
    with pytest.raises(ValueError, match=cause):
        Model(package)(state_of([water(), bad]))


def test_no_argument_is_ignored(package):
    with pytest.raises(ValueError, match="dtype"):
        Model(package, dtype=torch.float16)
    with pytest.raises(ValueError, match="meta"):
        Model(package, device="meta")
    with pytest.raises(TypeError, match="without dispersion=True"):
        Model(package, dispersion_xc="pbe0")
    with pytest.raises(TypeError, match="no keyword dispersoin_xc"):
        Model(package, dispersion=True, dispersoin_xc="pbe0")
    with pytest.raises(TypeError, match="charge"):
        Model(package)(state_of([water()]), charge=1)


def strained_crystals():
    cubic = [bulk(symbol) for symbol in ("Al", "Cu", "Ag", "Au", "Ni", "Pt", "Mo", "W", "Si", "Ge", "C", "Mg")]
    salts = {"NaCl": 5.7, "MgO": 4.25, "LiF": 4.07, "KBr": 6.7, "TiC": 4.33}
    blendes = {"GaAs": 5.75, "SiC": 4.38, "ZnS": 5.45}
    crystals = cubic + [bulk(name, "rocksalt", a) for name, a in salts.items()]
    crystals += [bulk(name, "zincblende", a) for name, a in blendes.items()]
    rng = np.random.default_rng(0)
    for atoms in crystals:
        strain = rng.normal(0, 0.015, (3, 3))
        atoms.set_cell(atoms.cell @ (1.05 * np.eye(3) + (strain + strain.T) / 2), scale_atoms=True)
        atoms.rattle(0.04, rng=rng)
    return crystals


def test_a_batched_relaxation_agrees_with_ases(package, sevennet, tmp_path, monkeypatch):
    """The manual's recipe. ASE relaxes each crystal alone, and SevenNet's own calculator confirms its minimum."""
    starts = strained_crystals()
    monkeypatch.chdir(tmp_path)
    package.save("model.pt2")
    recipe = {"structures": copy.deepcopy(starts)}
    exec(recipe_in("docs/simulators.md", "torch-sim"), recipe)
    relaxed = recipe["relaxed"]
    assert len(starts) == 20
    for start, ours, energy in zip(starts, relaxed.to_atoms(), relaxed.energy.tolist(), strict=True):
        theirs = start.copy()
        theirs.calc = Calculator(package)
        first_energy = theirs.get_potential_energy()
        assert BFGS(UnitCellFilter(theirs), logfile=None).run(fmax=1e-3, steps=200)
        theirs.calc = sevennet
        assert first_energy - theirs.get_potential_energy() > 5e-3
        assert energy == pytest.approx(theirs.get_potential_energy(), abs=1e-4)
        assert ours.cell.cellpar() == pytest.approx(theirs.cell.cellpar(), rel=2e-3)
        assert ours.get_all_distances(mic=True) == pytest.approx(theirs.get_all_distances(mic=True), abs=5e-3)
