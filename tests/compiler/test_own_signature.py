"""MACE models that are no potentials, exported with MACE's own batch as the example."""

import pytest
import torch

import equi_export
from equi_export.compiler.tracing import trace
from tests.support import ELEMENTS, assert_matches, subject_of, water
from tests.training.running import batch_of
from tests.workloads import TOY_SHAPE, mace_model, perovskite


def with_charge_and_spin():
    specs = {
        name: {"type": "categorical", "per": "graph", "in_dim": 1, "emb_dim": 4, "num_classes": 11, "offset": offset}
        for name, offset in (("total_charge", 5), ("total_spin", 0))
    }
    return mace_model(**TOY_SHAPE, embedding_specs=specs)


def with_dipoles(readout="4x1o"):
    from e3nn import o3
    from mace import modules

    block = modules.RealAgnosticResidualInteractionBlock
    irreps = {"hidden_irreps": o3.Irreps("4x0e+4x1o"), "MLP_irreps": o3.Irreps(readout)}
    return modules.AtomicDipolesMACE(
        **{"r_max": 4.0, "num_bessel": 4, "num_polynomial_cutoff": 5, "max_ell": 1, "num_interactions": 2},
        **{"interaction_cls": block, "interaction_cls_first": block, "correlation": 2, "radial_MLP": [8], **irreps},
        **{"num_elements": len(ELEMENTS), "atomic_numbers": list(ELEMENTS), "atomic_energies": None},
        avg_num_neighbors=3.0,
        gate=torch.nn.functional.silu,
    )


@pytest.mark.filterwarnings("error:equi_export")
def test_a_readout_of_dipoles_whose_gate_has_no_vectors_matches(float64):
    model = with_dipoles(readout="4x0e").eval()
    batch = batch_of(model, [water()])
    expected = model(dict(batch))
    assert expected["dipole"].abs().max() > 1e-3
    with equi_export.backend("aten"):
        assert_matches(equi_export.convert(model)(dict(batch)), expected)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:equi_export")
@pytest.mark.parametrize("build", [with_charge_and_spin, with_dipoles])
def test_it_takes_two_traces_at_most(build, float64, monkeypatch):
    model, traces = build(), []
    one_trace = trace._trace
    monkeypatch.setattr(trace, "_trace", lambda *arguments: traces.append(None) or one_trace(*arguments))
    subject = subject_of(model, (batch_of(model, [perovskite(1)]),))
    traced = trace.trace(subject.module, subject.signature, subject.axes)
    assert len(traces) <= 2
    shapes = dict(zip(subject.signature.tensors, map(traced.describe, traced.shapes)))
    assert isinstance(shapes["data['positions']"][0], str)
    assert isinstance(shapes["data['edge_index']"][1], str)


@pytest.mark.slow
def test_its_package_matches_on_another_structure_and_charge(float64):
    model = with_charge_and_spin().eval()
    package = equi_export.export(model, (batch_of(model, [perovskite(1)]),))
    batch = batch_of(model, [water()])
    batch["total_charge"] = torch.full_like(batch["total_charge"], -1)
    with torch.jit.optimized_execution(False):
        actual, expected = package(batch), model(dict(batch))
    assert_matches(*([outputs[name] for name in ("energy", "forces")] for outputs in (actual, expected)), 1e-9)
