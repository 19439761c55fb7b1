"""Trained SevenNet models, whose weights the sevenn package ships, against SevenNetCalculator."""

from pathlib import Path

import numpy as np
import pytest
import torch
from sevenn.calculator import SevenNetCalculator
from sevenn.util import load_checkpoint, pretrained_name_to_path

import equi_export
from equi_export import cli
from equi_export.aoti.subject import prepare
from equi_export.ase import Calculator
from equi_export.potentials.model_files import load_model
from tests.support import assert_matches, graph, properties, properties_of_outputs, structures


@pytest.mark.parametrize("name", ["7net-0", "7net-l3i5"])
def test_the_package_matches(name, tmp_path):
    assert cli.main(["compile", name, "-o", str(tmp_path / "model.pt2")]) == 0
    ours, reference = Calculator(tmp_path / "model.pt2"), SevenNetCalculator(name, device="cpu")
    manifest = ours.package.manifest
    assert [backend for layer, backend in manifest["backends"].items() if "convolution" in layer] == ["cpp"] * 5
    assert manifest["layers"] == 5
    for label, atoms in structures().items():
        expected = properties(reference, atoms)
        assert len(atoms) < 3 or np.abs(expected["forces"]).max() > 0.1, label
        assert_matches(properties(ours, atoms), expected, 2e-5)
        with_far_edges = ours.package(*graph(atoms, manifest["cutoff"] + 1, torch.float32))
        assert_matches(properties_of_outputs(with_far_edges, atoms), expected, 2e-5)


def test_a_modality_is_a_head():
    model, atoms = load_model(Path(pretrained_name_to_path("7net-mf-0"))), structures()["thin cell"]
    with pytest.raises(ValueError, match="several heads"):
        equi_export.export(model)
    subject = prepare(model, None, None, None, None, None, "R2SCAN", None)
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
