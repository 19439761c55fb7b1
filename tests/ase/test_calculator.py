"""The calculator in the place of MACECalculator: its sources, its cache, its results and its keywords."""

import copy
import gc
import os
import pickle
import shutil
import subprocess
import sys
import types

import ase.db
import ase.io
import numpy as np
import pytest
import torch
from ase.calculators.calculator import PropertyNotImplementedError
from ase.vibrations import Vibrations
from mace.calculators import MACECalculator, mace_mp

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.compiler.verification.recheck import gives_known_answer
from equi_export.opening import cache
from equi_export.potentials.hashing import fingerprint
from tests.global_state import global_state
from tests.memory import resident_bytes
from tests.recipes import recipe_in
from tests.support import ROOT, assert_matches, run_python, small_mace, snippets, structures, water
from tests.workloads import perovskite

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory, model_file):
    """Where two processes have started the README's first example together, with an empty cache."""
    folder = tmp_path_factory.mktemp("calculator")
    shutil.copy(model_file("mp0"), folder / "mace.model")
    perovskite(1).write(folder / "structures.xyz")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("EQUI_EXPORT_CACHE", str(folder / "cache"))
        patch.chdir(folder)
        command, env = [sys.executable, "-c", snippets("README.md", which=0)], {**os.environ, "PYTHONPATH": str(ROOT)}
        runs = [subprocess.Popen(command, env=env, stderr=subprocess.PIPE, text=True) for _ in range(2)]
        (folder / "log").write_text("".join(run.communicate()[1] for run in runs))
        assert [run.returncode for run in runs] == [0, 0], (folder / "log").read_text()
        yield folder


@pytest.fixture(scope="module")
def committee(folder):
    """Two files, of which the second was the first until it was overwritten."""
    for name in ("member_a.model", "member_b.model"):
        shutil.copy(folder / "mace.model", folder / name)
    before = Calculator("member_b.model").package.path
    torch.save(small_mace(seed=1), folder / "member_b.model")
    assert Calculator("member_b.model").package.path != before
    return [str(folder / name) for name in ("member_a.model", "member_b.model")]


def test_processes_that_start_together_export_once_and_later_ones_need_no_mace(folder):
    assert (folder / "log").read_text().count("compiling the package") == 1
    code = "from equi_export.ase import Calculator; Calculator(sys.argv[1])"
    assert run_python(code, folder / "mace.model", blocked=["mace", "e3nn", "torch._inductor"]).stderr == ""


def script(calculator, atoms):
    atoms.calc = calculator
    found = {"energy": atoms.get_potential_energy(), "forces": atoms.get_forces(), "stress": atoms.get_stress()}
    found |= {"energies": atoms.get_potential_energies(), "stresses": atoms.get_stresses()}
    found |= {f"results[{name}]": calculator.results[name] for name in sorted(calculator.results)}
    found["properties"] = [calculator.get_property(name, atoms) for name in sorted(calculator.results)]
    found["descriptors"] = [
        calculator.get_descriptors(atoms),
        calculator.get_descriptors(invariants_only=False),
        calculator.get_descriptors(atoms, num_layers=1),
        calculator.get_descriptors(atoms, False, 1),
    ]
    return found, [calculator.get_hessian(), calculator.get_hessian(water())]


@pytest.mark.parametrize("size", [1, 2])
def test_one_script_gives_the_same_with_both_calculators(size, committee, float64):
    options = {"device": "cpu", "default_dtype": None, "compute_atomic_stresses": True}
    ours = Calculator(model_paths="member_*.model" if size == 2 else committee[0], **options)
    theirs = MACECalculator(model_paths=committee[:size], **options | {"default_dtype": "float64"})
    (actual, hessians), (expected, their_hessians) = (script(one, structures()["triclinic"]) for one in (ours, theirs))
    assert actual.keys() == expected.keys()
    assert ("results[forces_var]" in actual) == (size == 2)
    assert np.abs(expected["forces"]).max() > 0.5
    assert_matches(actual, expected, 1e-9)
    assert_matches(hessians, their_hessians, 1e-5)


def test_stresses_of_atoms_come_on_request_from_any_package(package, mace, float64):
    theirs = MACECalculator(models=mace("mp0"), default_dtype="float64", compute_atomic_stresses=True)
    ours, atoms = Calculator(package), perovskite(1)
    ours.get_forces(atoms)
    assert_matches(ours.get_property("stresses", atoms), theirs.get_property("stresses", atoms), 1e-9)
    with pytest.raises(ValueError, match=r'outputs=\["descriptors"\]'):
        ours.get_descriptors(atoms)


@pytest.mark.parametrize("options", [{}, {"damping": "zero", "dispersion_xc": "b3-lyp", "dispersion_cutoff": 9.0}])
def test_dispersion_is_maces(options, package, model_file, float64):
    ours = Calculator(package, dispersion=True, **options)
    theirs = mace_mp(model_file("mp0"), "cpu", "float64", dispersion=True, **options)
    for atoms, names in ((perovskite(1), ["energy", "forces", "stress"]), (water(), ["energy", "forces"])):
        assert_matches(*([one.get_property(name, atoms) for name in names] for one in (ours, theirs)), 1e-9)
    assert abs(ours.get_potential_energy(water()) - Calculator(package).get_potential_energy(water())) > 1e-6
    atoms = perovskite(1)
    sums = [ours.get_property(name, atoms).sum(0) for name in ("energies", "stresses")]
    assert_matches(sums, [theirs.get_potential_energy(atoms), theirs.get_stress(atoms)], 1e-9)
    moved = [water(), water()]
    moved[0].positions[1, 2] -= 1e-4
    moved[1].positions[1, 2] += 1e-4
    differences = (theirs.get_forces(moved[0]) - theirs.get_forces(moved[1])) / 2e-4
    assert_matches(ours.get_hessian(water())[5], differences, 1e-5)
    assert_matches(pickle.loads(pickle.dumps(ours)).get_forces(perovskite(1)), theirs.get_forces(perovskite(1)), 1e-9)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"head": "other"}, "exported with head='Default'"),
        ({"default_dtype": "float32"}, "exported with dtype='float64'"),
        ({"default_dtype": "half"}, "float32 or float64"),
        ({"tabulate": False}, "exported with tabulate=True"),
        ({"elements": ["Au"]}, "without some of these elements"),
        ({"outputs": ["descriptors"]}, "without some of these elements or outputs"),
        ({"energy_units_to_eV": 27.2}, "only energy_units_to_eV=1.0"),
        ({"model_type": "DipoleMACE"}, "does not fit: the model gives no dipole"),
        ({"model_type": "Dipole"}, "model_type must be one of"),
        ({"pbc_handling": "slab"}, "has no setting pbc_handling"),
        ({"external_field": np.ones(3)}, "only external_field=None"),
        ({"dispersoin": True}, "no keyword dispersoin"),
        ({"model_paths": "other.model"}, "needs one package"),
        ({"dispersion": True, "dispersion_xc": "PBE"}, "no D3 parameters for the functional 'PBE'"),
        ({"dispersion": True, "damping": "dftd2"}, "damping must be one of bj"),
        ({"vdw_cutoff": 900}, "add dispersion=True"),
        ({"dispersion": True, "functional_name": "pbe0", "dispersion_xc": "pbe"}, "another name for dispersion_xc"),
        ({"compute_atomic_virial": True}, "use compute_atomic_stresses=True"),
        ({"file_type": "torchscript"}, "give a checkpoint"),
        ({"device": "gpu"}, "the device must be cpu"),
    ],
)
def test_a_keyword_that_cannot_be_honoured_is_refused(keywords, message, package):
    with pytest.raises((ValueError, TypeError), match=message):
        Calculator(package.path, **keywords)


def test_other_keywords_work_or_say_that_they_do_nothing(package, tmp_path):
    atoms = perovskite(1)
    calculator = Calculator(package, head="Default", default_dtype="float64", atoms=atoms, directory=tmp_path / "run")
    assert atoms.calc is calculator
    assert (calculator.directory, calculator.label) == (str(tmp_path / "run"), f"{tmp_path}/run/")
    with pytest.raises(TypeError, match="head cannot be set"):
        calculator.set(head="other")
    for keywords in ({"enable_cueq": True}, {"dispersion_xc": "pbe0"}):
        with pytest.warns(UserWarning, match="has no effect"):
            Calculator(package, **keywords)
    with pytest.raises(PropertyNotImplementedError):
        Calculator(package, compute_stress=False).get_stress(atoms)


def test_a_database_records_the_model(package, tmp_path):
    atoms = perovskite(1)
    atoms.calc = Calculator(package)
    energy, database = atoms.get_potential_energy(), ase.db.connect(tmp_path / "results.db")
    row = database.get(database.write(atoms))
    [model] = row.calculator_parameters["models"]
    assert (row.calculator, row.energy, model["sha256"]) == (
        "equi_export",
        energy,
        package.manifest["source"]["sha256"],
    )


def test_a_calculator_can_be_copied_and_comes_back_from_a_pool(package):
    atoms = perovskite(1)
    atoms.calc = Calculator(package)
    atoms.get_forces()
    for twin in (copy.deepcopy(atoms), pickle.loads(pickle.dumps(atoms))):
        twin.rattle(0.1)
        assert_matches(twin.get_forces(), Calculator(package).get_forces(twin))
        assert np.abs(twin.get_forces() - atoms.get_forces()).max() > 0.01
    code = """
import multiprocessing, pathlib, shutil, numpy, equi_export
from tests.workloads import perovskite
from equi_export.ase import Calculator
from equi_export.package.loader import temporary_path

def work(seed):
    package = equi_export.load(shutil.copy(sys.argv[1], temporary_path()))
    package._own_its_file()  # as after an export without a path
    atoms = perovskite(1, seed)
    atoms.calc = Calculator(package)
    return atoms, atoms.get_forces()

with multiprocessing.get_context("fork").Pool(2) as pool:
    results = pool.map(work, range(3))
for atoms, forces in results:
    atoms.calc.reset()
    assert numpy.allclose(atoms.get_forces(), forces, rtol=0, atol=1e-12)
assert len({id(atoms.calc.package) for atoms, _ in results}) == 1
"""
    run_python(code, package.path)


def test_dropped_calculators_give_their_memory_back(package):
    atoms, sizes = perovskite(12), []
    for _ in range(4):
        calculator = Calculator(package.path)
        for _ in range(2):
            atoms.rattle(0.001)
            calculator.get_forces(atoms)
        held = resident_bytes("VmRSS")
        del calculator
        gc.collect()
        sizes.append((held, resident_bytes("VmRSS")))
    assert all(held - after > 100e6 for held, after in sizes), sizes
    assert sizes[-1][1] - sizes[1][1] < 20e6, sizes  # malloc settles in the first round


@pytest.fixture(scope="module")
def made(folder):
    return Calculator("mace.model").package


@pytest.fixture
def exports(made, monkeypatch):
    """Records the exports that would be made, and gives each the README's package."""
    calls = []

    def export(model, path, **options):
        calls.append((model, options))
        made.save(path)
        return made

    monkeypatch.setattr(equi_export, "export", export)
    return calls


def test_a_model_in_memory_is_cached_by_its_content_and_the_options(exports, mace, float64):
    Calculator(mace("mp0"))
    Calculator(models=[mace("mp0")])
    assert len(exports) == 1
    Calculator(mace("mp0"), tabulate=True)
    Calculator(MACECalculator(models=mace("mp0"), default_dtype="float64"))
    assert [(options["tabulate"], options["head"]) for _, options in exports[1:]] == [(True, None), (None, "Default")]
    for change in (lambda m: setattr(m.radial_embedding, "apply_cutoff", False), lambda m: m.r_max.add_(1e-9)):
        change(model := mace("mp0"))
        assert fingerprint(model) != fingerprint(mace("mp0"))


def test_run_opens_a_model_file_through_the_calculators_cache(exports, made, tmp_path):
    assert cli.main(["run", "mace.model", "structures.xyz", "-o", str(tmp_path / "out.traj")]) == 0
    assert not exports
    assert_matches(ase.io.read(tmp_path / "out.traj").get_forces(), Calculator(made).get_forces(perovskite(1)), 1e-6)
    assert cli.main(["run", "mace.model", "structures.xyz", "-o", "mace.model", "--force"]) == 1
    flags = ["--no-tabulate", "--head", "Default", "--dtype", "float64"]
    assert cli.main(["run", "mace.model", "structures.xyz", "-o", str(tmp_path / "out.traj"), *flags]) == 0
    Calculator("mace.model", tabulate=False, head="Default", default_dtype=torch.float64, device="auto")
    assert [(one["tabulate"], one["head"], one["dtype"]) for _, one in exports] == [(False, "Default", torch.float64)]


def test_a_full_cache_drops_a_dropped_calculators_package_but_not_a_pickled_ones(made, mace, tmp_path, monkeypatch):
    monkeypatch.setenv("EQUI_EXPORT_CACHE", str(tmp_path))
    monkeypatch.setenv("EQUI_EXPORT_CACHE_GB", "0")
    monkeypatch.setattr(equi_export, "export", lambda _, path, **options: made.save(path) or equi_export.load(path))
    dropped = Calculator(mace("mp0"), elements=["H"]).package.path
    pickled = pickle.dumps(Calculator(mace("mp0"), elements=["O"]))
    alive = Calculator(mace("mp0"), elements=["C"])
    gc.collect()
    Calculator(mace("mp0"), elements=["Ti"])
    assert (dropped.exists(), alive.package.path.exists()) == (False, True)
    assert_matches(pickle.loads(pickled).get_forces(water()), alive.get_forces(water()))


def test_the_manuals_recipe_gives_ases_own_vibrations(package, tmp_path):
    atoms = water()
    atoms.calc = Calculator(package, dispersion=True)
    exec(recipe_in("docs/ase.md", "Vibrations"), names := {"atoms": atoms})
    (theirs := Vibrations(atoms, name=tmp_path / "vib", delta=1e-4)).run()
    assert_matches(*(np.square(one.get_energies()).real for one in (names["vibrations"], theirs)), 1e-5)


def test_a_model_whose_code_has_changed_is_exported_again(exports, mace, package, monkeypatch):
    Calculator(model := mace("mp0"), elements=["H", "C", "O", "Ti", "Sr"])
    assert gives_known_answer(model, package.manifest)
    kind = type(model.scale_shift)
    monkeypatch.setattr(kind, "forward", lambda *arguments, forward=kind.forward: 1.001 * forward(*arguments))
    Calculator(model, elements=["H", "C", "O", "Ti", "Sr"])
    assert len(exports) == 2


OWN_BLOCK = """
from mace.modules.blocks import ScaleShiftBlock

def factor(x):
    return {} if x.shape[0] > 100 else 1  # the known answer, of five atoms, cannot show this

class Block(ScaleShiftBlock):
    def forward(self, x, head):
        return super().forward(x, head) * factor(x)
"""


def test_an_edit_of_a_users_block_inside_a_mace_is_exported_again(exports, mace, tmp_path, monkeypatch):
    def define(factor):
        monkeypatch.setitem(sys.modules, "own_block", module := types.ModuleType("own_block"))
        exec(OWN_BLOCK.format(factor), vars(module))
        return module

    (model := mace("mp0")).scale_shift.__class__ = define(1).Block
    torch.save(model, tmp_path / "own.model")
    for factor, count in [(1, 1), (1, 1), (2, 2)]:
        define(factor)
        Calculator(tmp_path / "own.model")
        assert len(exports) == count


def test_a_patch_of_maces_own_code_is_seen_for_a_file_too(exports, mace, monkeypatch):
    Calculator("mace.model")
    assert not exports
    kind = type(mace("mp0").scale_shift)
    monkeypatch.setattr(kind, "forward", lambda *arguments, forward=kind.forward: 1.002 * forward(*arguments))
    Calculator("mace.model")
    assert len(exports) == 1


def test_an_edit_of_a_librarys_files_is_exported_again(exports, tmp_path, monkeypatch):
    (tmp_path / "allegro").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    for count, line in enumerate(["x = 1", "x = 2"], 1):
        (tmp_path / "allegro/__init__.py").write_text(line)
        Calculator("mace.model")
        assert len(exports) == count


def test_a_file_that_is_replaced_while_it_is_opened_is_exported_as_it_was_hashed(exports, mace, tmp_path, monkeypatch):
    first, second, path = mace("mp0"), mace("mp0"), tmp_path / "training.model"
    first.scale_shift.scale *= 2
    torch.save(first, path)
    load = cache.load_model
    monkeypatch.setattr(cache, "load_model", lambda *arguments: torch.save(second, path) or load(*arguments))
    Calculator(path)
    assert exports[0][0].scale_shift.scale == first.scale_shift.scale != second.scale_shift.scale


def test_a_start_changes_no_global_state(exports, mace):
    model = mace("mp0")
    torch.serialization.add_safe_globals([slice])
    before = global_state()
    for source in ("mace.model", model, model):
        Calculator(source, elements=["H", "C", "O", "Ti", "Sr"], head="Default").get_forces(water())
    assert global_state() == before


def test_a_damaged_entry_is_replaced(exports, mace):
    Calculator("mace.model", elements=["O"])
    max(cache.cache_directory().glob("*.pt2"), key=os.path.getmtime).write_bytes(b"PK")
    with pytest.warns(UserWarning, match="exports the model again"):
        Calculator("mace.model", elements=["O"])
    assert len(exports) == 2


def test_a_published_name_goes_through_maces_loader(exports, model_file, monkeypatch):
    from mace.calculators import foundations_models

    names = []
    monkeypatch.setattr(
        foundations_models, "download_mace_mp_checkpoint", lambda x: names.append(x) or model_file("mp0")
    )
    for _ in range(2):
        Calculator("medium-omat-0")
    assert ({*names}, len(exports), type(exports[0][0]).__name__) == ({"medium-omat-0"}, 1, "ScaleShiftMACE")
