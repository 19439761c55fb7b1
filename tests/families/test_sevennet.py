"""Trained SevenNet models, whose weights the sevenn package ships, against SevenNetCalculator."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from ase.calculators.mixing import SumCalculator
from ase.units import Bohr
from sevenn.calculator import SevenNetCalculator
from sevenn.util import load_checkpoint, pretrained_name_to_path
from torch_dftd.torch_dftd3_calculator import TorchDFTD3Calculator

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.potentials.model_files import load_model
from tests.lammps.launch import write_data
from tests.lammps.scripts import assert_systems_match, build_plugin, needs_lammps, run, start
from tests.support import (
    assert_matches,
    frozen_subject,
    fused_convolutions,
    graph,
    properties,
    properties_of_outputs,
    run_python,
    structures,
    subject_of,
)
from tests.workloads import perovskite


@pytest.fixture(scope="session")
def package_file(shared_file):
    def by_example(path):
        done = run_python("import examples.relax_sevennet", path)
        theirs, ours = map(float, re.findall(r"lattice constant (\S+)", done.stdout))
        assert ours == pytest.approx(theirs, abs=1e-3)
        assert ours == pytest.approx(5.43, abs=0.06)  # as measured; the PBE functional gives a little more

    def by_command(path):
        assert cli.main(["compile", "7net-l3i5", "-o", str(path), "--outputs", "descriptors"]) == 0

    return lambda name: shared_file(f"{name}.pt2", by_example if name == "7net-0" else by_command)


@pytest.mark.parametrize("name", ["7net-0", "7net-l3i5"])
def test_the_package_matches(name, package_file):
    ours, reference = Calculator(package_file(name)), SevenNetCalculator(name, device="cpu")
    manifest = ours.package.manifest
    assert [backend for layer, backend in manifest["backends"].items() if "convolution" in layer] == ["cpp"] * 5
    assert manifest["layers"] == 5
    for label, atoms in structures().items():
        expected = properties(reference, atoms)
        assert len(atoms) < 3 or np.abs(expected["forces"]).max() > 0.1, label
        assert_matches(properties(ours, atoms), expected, 2e-5)
        with_far_edges = ours.package(*graph(atoms, manifest["cutoff"] + 1, torch.float32))
        assert_matches(properties_of_outputs(with_far_edges, atoms), expected, 2e-5)


def test_descriptors_are_the_features_after_each_layer(package_file):
    ours, theirs, features = Calculator(package_file("7net-l3i5")), SevenNetCalculator("7net-l3i5", device="cpu"), []
    for name, module in theirs.model.named_children():
        if name.endswith("equivariant_gate"):
            module.register_forward_hook(lambda _, __, data: features.append(data["x"].detach().numpy()))
    theirs.get_forces(atoms := structures()["triclinic"])
    assert_matches(ours.get_descriptors(atoms, invariants_only=False), np.hstack(features), 2e-5)
    assert_matches(ours.get_descriptors(atoms, num_layers=2), np.hstack([x[:, :128] for x in features[:2]]), 2e-5)


@pytest.mark.parametrize(
    ("keywords", "settings"),
    [
        ({}, {"damping": "bj", "cutoff": 9000**0.5 * Bohr, "cnthr": 40 * Bohr}),
        (
            {"damping_type": "damp_zero", "functional_name": "PBE0", "vdw_cutoff": 400, "cn_cutoff": 100},
            {"damping": "zero", "xc": "pbe0", "cutoff": 20 * Bohr, "cnthr": 10 * Bohr},
        ),
    ],
)
def test_d3_has_the_defaults_and_the_keywords_of_sevennets(keywords, settings, package_file):
    ours = Calculator(model=package_file("7net-0"), file_type="checkpoint", device="auto", dispersion=True, **keywords)
    plain, d3 = Calculator(ours.package), TorchDFTD3Calculator(dtype=torch.float64, **settings)
    theirs = SumCalculator([SevenNetCalculator("7net-0", device="cpu"), d3])
    for atoms in map(structures().get, ["thin cell", "slab", "ethanol"]):
        assert_matches(properties(ours, atoms), properties(theirs, atoms), 5e-5)
        added = ours.get_potential_energy(atoms) - plain.get_potential_energy(atoms)
        assert added == pytest.approx(d3.get_potential_energy(atoms), rel=5e-5)


def test_atomic_stresses_differ_from_sevennets_as_the_manual_says(package_file):
    atoms, theirs = structures()["triclinic"], SevenNetCalculator("7net-0", device="cpu", compute_atomic_virial=True)
    expected = theirs.get_property("stresses", atoms)[:, [0, 1, 2, 4, 5, 3]] / -atoms.get_volume()
    stresses = Calculator(package_file("7net-0")).get_property("stresses", atoms)
    assert_matches(stresses.sum(0), expected.sum(0), 5e-5)
    assert np.abs(stresses - expected).max() > 0.01 * np.abs(expected).max()


def test_a_checkpoint_opens_whatever_torchs_default_type(float64):
    assert {weight.dtype for weight in load_model(Path("7net-0")).parameters()} == {torch.float32}
    assert torch.get_default_dtype() == torch.float64


def test_a_modality_is_a_head():
    model, atoms = load_model(Path(pretrained_name_to_path("7net-mf-0"))), structures()["thin cell"]
    with pytest.raises(ValueError, match="several heads"):
        equi_export.export(model)
    subject = subject_of(model, head="R2SCAN")
    expected = properties(SevenNetCalculator("7net-mf-0", modal="R2SCAN", device="cpu"), atoms)
    inputs = graph(atoms, 5.0, torch.float32)
    for function in (subject.module, subject.reference):
        assert_matches(properties_of_outputs(function(*inputs), atoms), expected, 2e-5)


def test_a_converted_model_runs_in_sevennets_own_calculator():
    model, report = load_checkpoint("7net-0").build_model(), []
    converted = equi_export.convert(model, report=report.append)
    assert sum(line.startswith("fused") for line in report) == 5
    atoms = structures()["thin cell"]
    ours, theirs = (SevenNetCalculator(one, file_type="model_instance", device="cpu") for one in (converted, model))
    assert_matches(properties(ours, atoms), properties(theirs, atoms), 2e-5)


def test_tables_put_a_knot_on_the_kink_of_its_envelope():
    subject, manifest = frozen_subject(load_model(Path("7net-0")), tabulate=True)
    assert fused_convolutions(subject) == 5
    assert manifest["tables"]["intervals"] < 1000
    atoms = structures()["triclinic"]
    expected = properties(SevenNetCalculator("7net-0", device="cpu"), atoms)
    assert_matches(properties_of_outputs(subject.module(*graph(atoms, 6.0, torch.float32)), atoms), expected, 2e-5)


@needs_lammps
@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_five_layers_match_through_the_lammps_plugin(ranks, package_file, shared_file, tmp_path):
    plugin, reference = shared_file("equi_export_plugin.so", build_plugin), SevenNetCalculator("7net-0", device="cpu")
    assert len(equi_export.load(package_file("7net-0")).manifest["exchanges"]) == 4
    assert_systems_match(ranks, plugin, package_file("7net-0"), reference, 2e-5, tmp_path)


@needs_lammps
def test_the_plugin_conserves_energy_on_two_ranks_as_on_one_with_flat_memory(package_file, shared_file, tmp_path):
    write_data(tmp_path / "data", perovskite((3, 1, 1)))
    script = """velocity all create 600 1 loop geom
velocity all set 7 0 0 sum yes
fix 1 all nve
timestep 0.0005
thermo_style custom step pe etotal
thermo_modify format float %.12g
thermo 20
compute rank all property/atom proc
dump ranks all custom 1000 ranks.dump id c_rank
dump_modify ranks sort id
run 300
info memory
run 700
info memory
"""
    plugin, spreads = shared_file("equi_export_plugin.so", build_plugin), []
    for ranks in (1, 2):
        log = run(ranks, plugin, start(package_file("7net-0"), "data") + script, tmp_path)
        history = np.array(re.findall(r"^ +\d+ +(-\d\S+) +(-\d\S+) *$", log, re.MULTILINE), dtype=float)
        assert len(history) > 50
        spreads.append(np.ptp(history, axis=0))
        early, late = map(float, re.findall(r"Maximum resident set size: (\S+) Mbyte", log))
        assert late < early + 2
    frames = (tmp_path / "ranks.dump").read_text().split("ITEM: TIMESTEP")[1:]
    before, after = (np.loadtxt(frame.splitlines()[9:]) for frame in frames)
    assert (before != after).any()  # atoms have crossed between the ranks
    [(potential, on_one), (_, on_two)] = spreads
    assert potential > 0.3
    assert on_two == pytest.approx(on_one, rel=0.1)
    assert on_two < 2e-3 * potential
