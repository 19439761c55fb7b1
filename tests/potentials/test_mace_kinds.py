"""The MACEs that have a `forward` of their own, against their own calculators."""

import copy
import functools
import pickle
import warnings
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.potentials.model_files import load_model
from equi_export.structures.extras import extras_of
from tests.mace_kinds import TOY, model_of_kind, own_calculator, own_results, with_inputs
from tests.support import assert_matches, frozen_subject, graph, properties_of_outputs, structures

pytestmark = pytest.mark.filterwarnings("ignore:equi_export runs .* in eager mode")
STRUCTURES = {name: with_inputs(atoms) for name, atoms in structures().items()}
SOME = [STRUCTURES[name] for name in ("triclinic", "slab", "outside the cell", "ethanol", "lone atom")]


@functools.cache
def toy(kind, **overrides):
    return model_of_kind(kind, **TOY | overrides)


@pytest.fixture
def plain_ops():
    """For a test that is not about kernels, which take seconds to compile."""
    with equi_export.backend("aten"):
        yield


def assert_same_results(ours, theirs, structures=SOME, tolerance=1e-9):
    for atoms in structures:
        expected = own_results(theirs, atoms)
        ours.calculate(atoms)
        for name, value in expected.items():
            if "stress" in name and not atoms.pbc.any():  # MACE gives zeros
                continue
            if np.abs(value).max() < 1e-12:
                assert np.abs(ours.results[name]).max() < 1e-12, name
            else:
                assert_matches(ours.results[name], value, tolerance)


def run(source, frames, output, *options):
    ase.io.write(given := output.with_name("given.extxyz"), frames)
    return cli.main(["run", str(source), str(given), "-q", "-o", str(output), *options]), ase.io.read(given, ":")


def written(frame):
    return {**frame.info, **frame.arrays, **frame.calc.results}


@pytest.mark.parametrize(
    ("kind", "overrides", "backend"),
    [
        ("dipole", {}, "aten"),
        ("energy and dipole", {}, "cpp"),
        ("dielectric", {"use_polarizability": False}, "aten"),
        ("time-reversed", {"max_m_ell": 3}, "aten"),
    ],
)
def test_the_graph_of_a_package_matches_the_own_calculator(kind, overrides, backend):
    model, atoms = toy(kind, **overrides), STRUCTURES["triclinic"]
    subject, manifest = frozen_subject(model, backend=backend)
    extras = extras_of(atoms, {**manifest, "dtype": "float64"}, {})
    inputs = (*graph(atoms, 5.5), *map(torch.from_numpy, extras))  # with edges past the cutoff
    with equi_export.backend(backend):
        outputs = subject.module(*inputs)
    assert_matches(outputs, subject.reference(*inputs))
    ours = outputs | properties_of_outputs(outputs, atoms) | {name: outputs[name].sum(0) for name in manifest["totals"]}
    theirs = own_results(own_calculator(model, kind), atoms)
    names = sorted(theirs.keys() - {"free_energy", "energies", "node_energy"})
    assert_matches([ours[name] for name in names], [theirs[name] for name in names])
    assert (manifest["has_energy"], manifest["local"]) == ("energy" in theirs, kind != "dielectric")


@pytest.fixture(scope="module")
def dielectric(shared_file):
    return shared_file("dielectric.pt2", lambda path: equi_export.export(toy("dielectric"), path=path, tabulate=False))


@pytest.mark.slow
def test_a_package_gives_dipole_charges_and_polarizability_and_their_derivatives(dielectric):
    ours = Calculator(dielectric, model_type="DipolePolarizabilityMACE")
    theirs = own_calculator(toy("dielectric"), "dielectric")
    assert sorted(ours.implemented_properties) == sorted(theirs.implemented_properties)
    assert_same_results(ours, theirs)
    atoms = STRUCTURES["water"]
    # Central differences with a step of 1e-5 Å, as for a Hessian.
    assert_matches(ours.get_dielectric_derivatives(atoms), theirs.get_dielectric_derivatives(atoms), 1e-7)
    pair = Calculator([dielectric] * 2)
    assert_matches(pair.get_property("dipole_comm", atoms), np.stack([ours.get_dipole_moment(atoms)] * 2))
    assert not pair.results["dipole_var"].any()


@pytest.mark.slow
def test_a_model_with_no_energy_is_refused_where_forces_are_needed(dielectric, tmp_path, capsys):
    calculator, atoms = Calculator(dielectric), STRUCTURES["water"]
    for ask in (calculator.get_forces, calculator.get_potential_energy, lambda x: calculator.calculate(x, ["forces"])):
        with pytest.raises(PropertyNotImplementedError):
            ask(atoms)
    for options in ({"dispersion": True}, {"model_type": "MACE"}, {"compute_atomic_stresses": True}):
        with pytest.raises(ValueError, match="no energy"):
            Calculator(dielectric, **options)
    with pytest.raises(ValueError, match="no energy"):
        calculator.get_hessian(atoms)
    assert run(dielectric, atoms, tmp_path / "out.extxyz", "--relax")[0] == 1
    assert "--relax needs forces" in capsys.readouterr().err


@pytest.mark.slow
@pytest.mark.parametrize("suffix", [".extxyz", ".traj", ".db"])
def test_run_writes_the_properties_and_keeps_labels_of_the_same_names(dielectric, tmp_path, suffix):
    frames, output = [STRUCTURES["water"].copy(), STRUCTURES["thin cell"]], tmp_path / f"out{suffix}"
    frames[0].info.update(dipole=np.array([1.0, 2.0, 3.0]), polarizability=7.0)
    for _ in range(2):  # the second run knows the file for its own, and replaces it
        status, given = run(dielectric, frames, output)
        assert status == 0
    if suffix == ".db":
        found = [
            {**row.key_value_pairs, **row.data, **row.toatoms().calc.results} for row in ase.db.connect(output).select()
        ]
    else:
        found = list(map(written, ase.io.read(output, ":")))
    for labels, atoms in zip(found, given, strict=True):
        assert not {"energy", "forces", "energies"} & labels.keys()
        for name, value in own_results(own_calculator(toy("dielectric"), "dielectric"), atoms).items():
            assert labels[name] == pytest.approx(value, abs=1e-8)  # a text file has 8 decimals
    assert (list(found[0]["input_dipole"]), found[0]["input_polarizability"]) == ([1, 2, 3], 7)
    assert cli.main(["run", str(dielectric), str(output), "-q", "-o", str(tmp_path / "again.extxyz")]) == 0
    again = written(ase.io.read(tmp_path / "again.extxyz", 0))
    assert list(again["input_dipole"]) == [1, 2, 3]
    assert_matches([again["input2_dipole"], again["input_charges"]], [again["dipole"], again["charges"]], 1e-7)


@pytest.mark.slow
def test_a_magnetic_calculator_becomes_a_package_that_reads_the_moments(tmp_path):
    theirs = own_calculator(toy("magnetic"), "magnetic", magmom_key="m")
    ours, frames = Calculator(theirs, tabulate=False, progress=False), [atoms.copy() for atoms in SOME]
    for atoms in frames:
        atoms.arrays["m"] = 2 * atoms.arrays["REF_magmom"]  # some are past their element's largest
    assert ours.package.manifest["local"] and ours.package.manifest["unfused_share"] < 0.5
    assert_same_results(ours, theirs, frames)
    atoms = frames[0]
    assert_matches(ours.get_descriptors(atoms), theirs.get_descriptors(atoms))
    before = ours.get_potential_energy(atoms)
    atoms.arrays["m"][0] *= 0.1
    assert abs(ours.get_potential_energy(atoms) - before) > 1e-3
    with pytest.raises(ValueError, match="the model needs magmom"):
        ours.get_forces(SOME[0])
    for options in ([], ["--outputs", "descriptors"]):
        assert run(ours.package.path, SOME[0], tmp_path / "out.extxyz", *options)[0] == 0
        labels = written(ase.io.read(tmp_path / "out.extxyz"))
        assert ("descriptors" in labels) == bool(options)
    assert labels["descriptors"].shape == ours.get_descriptors(atoms, invariants_only=False).shape


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["polar", "self-consistent"])
def test_a_model_that_no_package_can_hold_runs_on_fused_kernels_and_says_so(kind):
    with pytest.raises(equi_export.ExportError, match="cannot go into a package, because"):
        equi_export.export(toy(kind))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        ours = Calculator(toy(kind))
    [ours_said] = [str(one.message) for one in said if "equi_export" in str(one.message)]
    assert "converted, in eager mode" in ours_said
    assert_same_results(ours, own_calculator(toy(kind), kind), SOME[:4])
    assert_same_results(pickle.loads(pickle.dumps(ours)), own_calculator(toy(kind), kind), SOME[:1])


@pytest.mark.parametrize(
    ("way", "name"), [("pbc", "water"), ("molecule_in_box", "water"), ("realspace", "far apart"), ("slab", "slab")]
)
def test_polar_sums_in_the_way_that_its_calculator_names(way, name, plain_ops):
    theirs = own_calculator(copy.deepcopy(toy("polar")), "polar", pbc_handling=way, compute_atomic_stresses=True)
    ours = Calculator(theirs, compute_atomic_stresses=True)
    assert_same_results(ours, theirs, [STRUCTURES[name]])
    if way != "pbc":
        with pytest.raises(ValueError, match="cannot sum the electrostatics"):
            ours.get_forces(STRUCTURES["thin cell"])


@pytest.mark.parametrize(("of_charges", "of_field"), [(0, 0), (0, 1), (1, 0)])
def test_polar_matches_for_other_multipoles_and_self_interactions(of_charges, of_field, plain_ops):
    options = {"field_si": not of_field, "include_electrostatic_self_interaction": False, "num_interactions": 2}
    model = toy("polar", atomic_multipoles_max_l=of_charges, field_feature_max_l=of_field, **options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "equi_export left")
        assert_same_results(Calculator(model), own_calculator(model, "polar"), [STRUCTURES["ethanol"]])


def test_polar_gives_its_polarizability_and_hessian(plain_ops):
    ours, theirs = Calculator(toy("polar"), model_type="PolarMACE"), own_calculator(toy("polar"), "polar")
    atoms = STRUCTURES["water"]
    for method in ("dipole", "energy"):
        assert_matches(ours.get_polarizability(atoms, method), theirs.get_polarizability(atoms, method), 1e-9)
    assert_matches(ours.get_hessian(atoms), theirs.get_hessian(atoms), 1e-6)  # from central differences
    with pytest.raises(ValueError, match="periodic"):
        ours.get_polarizability(STRUCTURES["slab"])


def test_polar_in_float32_is_within_that_bound_of_float64(plain_ops):
    ours = Calculator(toy("polar"), default_dtype="float32")
    assert_same_results(ours, own_calculator(toy("polar"), "polar"), [SOME[0], SOME[3]], 5e-5)


@pytest.mark.parametrize(("kind", "options"), [("polar", ["--relax", "--steps", "1"]), ("self-consistent", [])])
def test_run_writes_every_result_of_an_eager_model(kind, options, tmp_path, plain_ops):
    torch.save(toy(kind), tmp_path / "a.model")
    output = tmp_path / "out.traj"
    assert run(tmp_path / "a.model", [STRUCTURES["water"], STRUCTURES["thin cell"]], output, *options)[0] == 0
    for frame in ase.io.read(output, ":"):
        labels, frame.arrays["REF_magmom"] = written(frame), frame.info["REF_magmom"]
        for name, value in own_results(own_calculator(toy(kind), kind), frame).items():
            if name != "node_energy" and (name != "stress" or frame.pbc.any()):
                assert_matches(labels[name], value, 1e-9)


def test_what_an_eager_model_cannot_give_is_refused(plain_ops):
    model = toy("self-consistent")
    for options, message in (
        ({"tabulate": True}, "need a package"),
        ({"compute_heat_flux": True}, "need a package"),
        ({"compute_atomic_stresses": True}, "no stresses"),
        ({"pbc_handling": "slab"}, "has no setting pbc_handling"),
        ({"model_type": "PolarMACE"}, "gives no dipole"),
    ):
        with pytest.raises(ValueError, match=message):
            Calculator(model, **options)
    calculator = Calculator(model)
    with pytest.raises(NotImplementedError, match="Hessian"):
        calculator.get_hessian(STRUCTURES["water"])
    with pytest.raises(ValueError, match="no atoms"):
        calculator.get_forces(with_inputs(Atoms()))


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_forward_that_is_not_known_is_refused(wrapped):
    from mace.modules.extensions import MagneticScaleShiftMACE, TimeReversalSymmetrizedMACE

    model = copy.deepcopy(toy("magnetic"))
    model.__class__ = type("Other", (MagneticScaleShiftMACE,), {"forward": lambda self, data: data})
    with pytest.raises(equi_export.ExportError, match="Other has a forward method of its own"):
        equi_export.export(TimeReversalSymmetrizedMACE(model) if wrapped else model)


def test_a_converted_magnetic_model_shares_its_state_dict_and_its_gradients_with_the_source(plain_ops, float64):
    source = copy.deepcopy(toy("magnetic"))
    converted, batch = equi_export.convert(source), own_calculator(source, "magnetic")._atoms_to_batch(SOME[0])
    converted.load_state_dict(source.state_dict())
    source.load_state_dict(converted.state_dict())

    def gradients(model):
        results = model.requires_grad_(True)(batch.clone().to_dict(), training=True)
        weights = [x for _, x in sorted(model.named_parameters()) if x.numel()]
        loss = results["forces"].square().sum() + results["magforces"].square().sum()
        return torch.autograd.grad(loss, weights, materialize_grads=True)

    assert_matches(gradients(converted), gradients(source))


def test_the_published_names_go_to_their_loaders(monkeypatch):
    from mace.calculators import foundations_models

    for loader in ("mace_polar", "mace_mdp"):
        monkeypatch.setattr(foundations_models, loader, lambda name, loader=loader, **_: (loader, name))
    assert [load_model(Path(name)) for name in ("polar-1-m", "mdp")] == [
        ("mace_polar", "polar-1-m"),
        ("mace_mdp", None),
    ]
