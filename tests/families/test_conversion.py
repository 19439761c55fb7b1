"""`convert` on SevenNet and NequIP: state dicts, and the check of a fused convolution."""

from pathlib import Path

import pytest
import torch
from sevenn.calculator import SevenNetCalculator
from sevenn.util import pretrained_name_to_path

import equi_export
from equi_export.conversion.e3nn_layers import TensorProduct
from equi_export.potentials.model_files import load_model
from tests.conversion.state_dicts import assert_state_dicts_go_both_ways
from tests.families.test_nequip import nequip, reference
from tests.support import properties
from tests.workloads import perovskite

FAMILIES = {
    "SevenNet": (
        lambda: load_model(Path(pretrained_name_to_path("7net-0"))),
        lambda model: SevenNetCalculator(model, file_type="model_instance", device="cpu"),
        2e-5,
    ),
    "NequIP": (lambda: nequip("float64"), reference, 1e-10),
}


@pytest.mark.slow
@pytest.mark.filterwarnings("error:equi_export.convert")
@pytest.mark.parametrize("family", FAMILIES)
def test_state_dicts_load_strictly_both_ways(family):
    build, calculator, tolerance = FAMILIES[family]
    if family == "NequIP":  # its calculator gives forces in torch's default precision
        torch.set_default_dtype(torch.float64)
    atoms = perovskite(1)
    atoms.rattle(0.3)
    with equi_export.backend("aten"):
        assert_state_dicts_go_both_ways(build(), lambda model: properties(calculator(model), atoms), tolerance)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fusion_that_reverses_the_edges_is_not_used(family, monkeypatch):
    convolve = TensorProduct.convolve
    monkeypatch.setattr(TensorProduct, "convolve", lambda *args: convolve(*args[:4], args[5], args[4]))
    report = []
    with pytest.warns(UserWarning, match="not fused, because its replacement gave other values"):
        equi_export.convert(FAMILIES[family][0](), report=report.append)
    assert not any(line.startswith("fused") for line in report)
