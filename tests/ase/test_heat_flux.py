"""The calculator's heat flux, against finite differences of MACECalculator's atomic energies."""

import copy
import pickle
import re
import shutil
import zipfile

import pytest
import torch

import equi_export
from equi_export.ase import Calculator
from equi_export.package.archive import read_manifest
from tests.compiler.small_potentials import Assembled, convolution
from tests.flux_support import assert_ase_has_the_flux, energies_by, exact_fluxes, flux_systems
from tests.support import assert_matches, graph, properties, run_python, snippets, subject_of
from tests.workloads import mace_calculator, perovskite

pytestmark = pytest.mark.slow


def test_three_layers_have_the_exact_flux_in_a_cluster_and_in_a_thin_box(flux_package, mace):
    reference = mace_calculator(mace("three layers"))
    expected = exact_fluxes(lambda atoms: reference.get_property("energies", atoms), 18)
    assert_ase_has_the_flux(Calculator(flux_package), expected)


def test_only_a_step_that_asks_for_the_flux_runs_its_model(flux_package, mace):
    atoms, plain, always = (
        flux_systems()["box"],
        Calculator(flux_package),
        Calculator(flux_package, compute_heat_flux=True),
    )
    for calculator in (plain, always):
        assert_matches(properties(calculator, atoms), properties(mace_calculator(mace("three layers")), atoms), 1e-9)
    assert plain.get_property("heat_flux", atoms, allow_calculation=False) is None
    prepared = always.get_property("heat_flux", atoms, allow_calculation=False)
    assert_matches(prepared, plain.get_property("heat_flux", atoms), 1e-12)


def test_the_flux_follows_the_momenta_and_needs_some(flux_package):
    atoms, calculator = flux_systems()["box"], Calculator(flux_package)
    forwards = calculator.get_property("heat_flux", atoms)
    atoms.set_momenta(-atoms.get_momenta())
    assert_matches(calculator.get_property("heat_flux", atoms, allow_calculation=False), -forwards, 1e-12)
    for twin in (copy.deepcopy(calculator), pickle.loads(pickle.dumps(calculator)), Calculator([flux_package] * 2)):
        twin.reset()
        assert_matches(twin.get_property("heat_flux", atoms), -forwards, 1e-12)
    with pytest.raises(ValueError, match="needs momenta"):
        calculator.get_property("heat_flux", perovskite(1))


def test_a_flux_that_would_be_incomplete_is_refused(flux_package, three_layers):
    atoms = flux_systems()["box"]
    assert "heat_flux" not in Calculator(three_layers).implemented_properties
    with pytest.raises(ValueError, match="has no heat flux: export it with heat_flux=True"):
        Calculator(three_layers).get_property("heat_flux", atoms)
    with pytest.raises(ValueError, match="has no heat flux"):
        Calculator(three_layers, compute_heat_flux=True)
    with pytest.raises(ValueError, match="heat flux of D3"):
        Calculator(flux_package, dispersion=True).get_property("heat_flux", atoms)


def test_a_model_is_exported_for_the_flux_when_that_is_first_asked_for(float64):
    model, atoms = Assembled(convolution, convolution, layers=2, elements=(8, 22, 38)), flux_systems()["box"]
    calculator, outdated = Calculator(model, tabulate=False), Calculator(model, tabulate=False)
    with pytest.raises(ValueError, match="copy of a calculator has no model"):
        copy.deepcopy(calculator).get_property("heat_flux", atoms)
    assert_ase_has_the_flux(calculator, exact_fluxes(energies_by(subject_of(model)), 8))
    with torch.no_grad():
        model.embedding.weight *= 2
    with pytest.raises(ValueError, match="model has changed"):
        outdated.get_property("heat_flux", atoms)


def test_the_manuals_lines_give_the_flux(flux_package):
    scope = {"atoms": flux_systems()["box"], "Calculator": lambda _: Calculator(flux_package)}
    exec(snippets("docs/heat-flux.md"), scope)
    assert scope["flux"].shape == (3,)


def test_torchs_own_loader_opens_both_models_of_the_package(flux_package):
    inputs, expected = graph(atoms := flux_systems()["box"], 6.0), Calculator(flux_package)
    plain, of_flux = (torch._inductor.aoti_load_package(flux_package, name)(*inputs) for name in ("model", "heat_flux"))
    assert list(of_flux) == [*plain, "centroid_virials"]
    assert_matches(plain["forces"], expected.get_forces(atoms), 1e-9)
    assert_matches(of_flux["centroid_virials"], expected.get_property("centroid_virials", atoms), 1e-9)


def test_a_flux_model_that_is_altered_or_replaced_is_refused(flux_package, three_layers, tmp_path):
    with zipfile.ZipFile(flux_package) as source, zipfile.ZipFile(tmp_path / "altered.pt2", "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name) + b" " * bool(re.search("heat_flux/.*wrapper_metadata", name)))
    with pytest.raises(equi_export.PackageError, match="altered after export"):
        read_manifest(tmp_path / "altered.pt2")
    calculator = Calculator(shutil.copy(flux_package, tmp_path / "model.pt2"))
    shutil.copy(three_layers, tmp_path / "model.pt2")
    with pytest.raises(equi_export.PackageError, match="replaced after it was loaded"):
        calculator.get_property("heat_flux", flux_systems()["box"])


def test_the_green_kubo_example_gives_a_conductivity_and_a_plot(flux_package, tmp_path):
    perovskite(1).write(tmp_path / "cell.xyz")
    short = ["--runs", 2, "--warm-up", 0.02, "--length", 0.1, "--window", 0.004, "--step", 0.5, "--every", 2]
    arguments = [flux_package, tmp_path / "cell.xyz", *short, "--plot", tmp_path / "plot.png"]
    # A constant flux of 1 in ASE's units, for 4 fs in 1 Å³ at 1 K, checks the example's factors.
    constant = "print(example.running_conductivity(example.np.ones((50, 3)), 1, 1)[-1])"
    *_, result, of_constant = run_python(
        f"import examples.green_kubo as example; {constant}", *arguments
    ).stdout.splitlines()
    assert float(re.fullmatch(r"conductivity: (\S+) ± \S+ W/\(m K\)", result)[1]) > 0
    flux = 1.602177e-19 * 1e-10 / 10.18051e-15  # in W m
    assert float(of_constant) == pytest.approx(flux**2 * 4e-15 / (1e-30 * 1.380649e-23), rel=1e-5)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
