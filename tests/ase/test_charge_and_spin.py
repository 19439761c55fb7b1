"""MACE models with more inputs than the structure, against MACECalculator."""

import itertools

import ase.io
import numpy as np
import pytest
import torch
from mace.modules.embeddings import GenericJointEmbedding

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.compiler.radial import tables
from equi_export.structures.extras import extras_of
from tests.lammps.launch import write_data
from tests.lammps.scripts import assert_recorded_matches, build_plugin, needs_lammps, record, run, start
from tests.potentials.test_mace import run_with_torch_alone
from tests.support import (
    assert_matches,
    frozen_subject,
    graph,
    properties,
    properties_of_outputs,
    small_mace,
    structures,
)
from tests.workloads import mace_calculator, perovskite

pytestmark = pytest.mark.slow
STATES = [{"charge": charge, "spin": spin} for charge, spin in itertools.product((-2, 0, 1), (1, 2))]


@pytest.fixture(scope="module")
def reference(mace):
    return mace_calculator(mace("omol"))


@pytest.fixture(scope="module")
def packages(mace):
    """The tabulated one computes its tables' rows in each call, as one for every element does."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tables, "MAX_STORED_BYTES", 0)
        return {tabulate: equi_export.export(mace("omol"), tabulate=tabulate) for tabulate in (False, True)}


def ethanol(**info):
    atoms = structures()["ethanol"]
    atoms.info.update(info)
    return atoms


@pytest.mark.parametrize("tabulate", [False, True])
def test_each_charge_and_spin_matches_and_a_change_is_noticed(tabulate, packages, reference):
    ours, atoms, forces = Calculator(packages[tabulate]), ethanol(), []
    for state in [{}, *STATES]:
        atoms.info.update(state)
        assert_matches(properties(ours, atoms), properties(reference, atoms), 1e-5 if tabulate else 1e-9)
        forces.append(ours.get_forces(atoms))
    assert min(np.abs(first - second).max() for first, second in itertools.combinations(forces[1:], 2)) > 1e-3


@pytest.mark.parametrize("tabulate", [False, True])
def test_run_takes_different_charges_in_one_batch(tabulate, packages, reference, tmp_path, capsys):
    frames = [ethanol(**state) for state in STATES]
    ase.io.write(tmp_path / "in.extxyz", [*frames, ethanol(charge=6)])
    arguments = [packages[tabulate].path, tmp_path / "in.extxyz", "-o", tmp_path / "out.extxyz", "--keep-going"]
    assert cli.main(["run", *map(str, arguments)]) == 1
    assert "total_charge must be a whole number from -5 to 5" in capsys.readouterr().err
    for atoms, state in zip(ase.io.read(tmp_path / "out.extxyz", ":"), STATES, strict=True):
        assert atoms.info.items() >= state.items()
        assert_matches(properties(atoms.calc, atoms), properties(reference, atoms), 1e-5 if tabulate else 1e-6)


def test_an_ion_keeps_its_charge_and_spin_through_each_format_and_spelling(packages, reference, tmp_path):
    ethanol(charge=-1, spin=2).write(tmp_path / "in.xyz")
    ethanol(Charge=-1, multiplicity=2).write(tmp_path / "typed.xyz")
    expected = reference.get_forces(ethanol(charge=-1, spin=2))
    for names in (["in.xyz", "1.db", "2.db", "3.traj", "4.extxyz"], ["typed.xyz", "5.db", "6.extxyz"]):
        for source, output in itertools.pairwise(tmp_path / name for name in names):
            assert cli.main(["run", *map(str, [packages[False].path, source, "-o", output])]) == 0
            assert_matches(ase.io.read(output).get_forces(), expected, 1e-6)


def test_computed_rows_do_not_depend_on_earlier_calls(packages):
    ours = Calculator(packages[True], skin=0)
    assert not ours.package.manifest["tables"]["stored"]
    first = ours.get_forces(ethanol())
    for atoms in structures().values():
        ours.get_forces(atoms)
    assert np.array_equal(ours.get_forces(ethanol()), first)


@pytest.mark.parametrize(
    ("info", "message"),
    [
        ({"charge": -6}, "from -5 to 5 for this model, got -6"),
        ({"spin": 1.5}, "total_spin must be a whole number"),
        ({"charge": np.nan}, "got nan"),
        ({"charge": "plus one"}, r"atoms.info\['charge'\] must be a number"),
        ({"charge": 1, "total_charge": 2}, "has both 'charge' and 'total_charge'"),
    ],
)
def test_a_value_that_the_model_cannot_take_is_an_error(info, message, packages):
    ours = Calculator(packages[False])
    ours.get_forces(ethanol())
    for _ in range(2):
        with pytest.raises(ValueError, match=message):
            ours.get_forces(ethanol(**info))


def test_the_place_of_an_input_can_be_named(packages, reference):
    ours = Calculator(packages[False], info_keys={"total_charge": "q"})
    assert_matches(ours.get_forces(ethanol(q=1, charge=3)), reference.get_forces(ethanol(charge=1)), 1e-9)


def test_the_package_itself_checks_the_range(packages, tmp_path):
    inputs, ones = graph(ethanol(), 6.0), torch.ones(9, dtype=torch.float64)
    calls = [(*inputs, charge * ones, ones) for charge in (-6, 1)]
    (refused, accepted), log = run_with_torch_alone(packages[False].path, calls, tmp_path)
    assert (refused, "total_charge must be a whole number from -5 to 5" in log) == ("error", True)
    assert_matches(accepted, packages[False](*inputs, total_spin=ones, total_charge=ones))


def test_continuous_inputs_and_those_of_each_atom():
    specs = {
        "elec_temp": {"type": "continuous", "per": "graph", "in_dim": 1, "emb_dim": 3},
        "moment": {"type": "continuous", "per": "atom", "in_dim": 3, "emb_dim": 3},
        "site": {"type": "categorical", "per": "atom", "in_dim": 1, "emb_dim": 3, "num_classes": 4},
    }
    model = small_mace(max_ell=1, correlation=2)
    model.embedding_specs = specs
    model.joint_embedding = GenericJointEmbedding(base_dim=8, embedding_specs=specs).double()
    atoms = ethanol(elec_temp=0.7)
    atoms.arrays |= {"moment": np.random.default_rng(0).normal(size=(9, 3)), "site": np.arange(9) % 4}
    keys = {"info_keys": {"elec_temp": "elec_temp"}, "arrays_keys": {"moment": "moment", "site": "site"}}
    subject, manifest = frozen_subject(model)
    extras = map(torch.tensor, extras_of(atoms, manifest | {"dtype": "float64"}, {}))
    outputs = subject.module(*graph(atoms, 6.5), *extras)
    assert_matches(properties_of_outputs(outputs, atoms), properties(mace_calculator(model, **keys), atoms), 1e-9)
    with pytest.raises(ValueError, match=r"needs moment, and atoms\.arrays has no 'moment'"):
        extras_of(ethanol(), manifest | {"dtype": "float64"}, {})


@needs_lammps
def test_the_pair_style_takes_them_on_two_ranks(packages, mace, shared_file, tmp_path):
    plugin = shared_file("equi_export_plugin.so", build_plugin)
    write_data(tmp_path / "data", perovskite((4, 1, 1)))

    def script(settings):
        return start(packages[False].path, "data").replace("style equi_export", f"style equi_export {settings}")

    run(2, plugin, script("total_spin 2 total_charge -1") + record("ion") + script("") + record("plain"), tmp_path)
    for name, keys in (("ion", {"total_charge": "q", "total_spin": "s"}), ("plain", {})):
        calculator = mace_calculator(mace("omol"), info_keys=keys)

        class Reference:
            def get_property(self, name, atoms, calculator=calculator, keys=keys):
                atoms.info.update({"q": -1, "s": 2} if keys else {})
                # MACE leaves the embedding's energy out of each atom's, and has it in the total.
                ours = Calculator(packages[False], info_keys=calculator.info_keys)
                return (ours if name == "energies" else calculator).get_property(name, atoms)

        assert_recorded_matches(tmp_path, name, Reference(), 1e-8)
    for settings, message in [("total_charge 9", "from -5 to 5, and got 9"), ("charge 1", "has no input charge")]:
        assert message in run(2, plugin, script(settings) + "run 0", tmp_path, succeeds=False)
