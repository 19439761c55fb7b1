"""MACE on our layers without a compile: as the `cuet` import, converted, and behind the adapter."""

import copy

import pytest
import torch
from mace import modules
from mace.modules import wrapper_ops

import equi_export
from equi_export.compiler.tracing.trace import trace
from equi_export.conversion.fusion import MaceConvolution
from tests.mace_models import VARIANTS, cuet_config
from tests.support import assert_matches, graph, properties, properties_of_outputs, small_mace, subject_of
from tests.workloads import mace_calculator, perovskite


def assert_adapter_matches(model):
    atoms, potential = perovskite((2, 1, 1)), subject_of(model, head=model.heads[-1]).module
    extras = [torch.full((len(atoms),), one.default, dtype=torch.float64) for one in potential.extra_inputs]
    outputs = potential(*graph(atoms, 6.7), *extras)
    expected = properties(mace_calculator(model, head=model.heads[-1]), atoms)
    assert_matches(properties_of_outputs(outputs, atoms), expected)


@pytest.mark.slow
@pytest.mark.parametrize("conv_fusion", [False, True])
def test_mace_builds_and_runs_on_our_import(conv_fusion, mace, monkeypatch):
    theirs = mace("cuet")
    monkeypatch.setattr(wrapper_ops, "cuet", equi_export)
    ours = small_mace("off23", max_ell=2, cueq_config=cuet_config(conv_fusion=conv_fusion))
    assert not any(type(module).__module__.startswith("cuequivariance") for module in ours.modules())
    assert isinstance(ours.interactions[0].conv_tp, wrapper_ops.CueqConvFusionWrapper) == conv_fusion
    # With fusion MACE nests its product otherwise, and that has no weights.
    weights = {key: value for key, value in theirs.state_dict().items() if not (conv_fusion and ".conv_tp." in key)}
    ours.load_state_dict(weights)
    assert_matches(properties(mace_calculator(ours), perovskite(1)), properties(mace_calculator(theirs), perovskite(1)))
    assert_adapter_matches(ours)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:equi_export.convert")
@pytest.mark.parametrize("name", VARIANTS)
def test_convert_and_the_adapter_match(name, mace):
    model = mace(name)
    before, report = copy.deepcopy(model.state_dict()), []
    converted = equi_export.convert(model, report=report.append)
    assert not any(isinstance(module, torch.jit.ScriptModule) for module in converted.modules())
    assert sum(line.startswith("fused") for line in report) == len(model.interactions)
    assert dict(converted.named_parameters()).keys() == dict(model.named_parameters()).keys()
    assert not {id(x) for x in converted.parameters()} & {id(x) for x in model.parameters()}
    calculators = [mace_calculator(one, head=model.heads[-1]) for one in (converted, model)]
    assert_matches(*(properties(calculator, perovskite(1)) for calculator in calculators))
    assert_adapter_matches(model)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


def test_a_fusion_that_reverses_the_edges_is_not_used(mace, monkeypatch):
    forward = MaceConvolution.forward
    monkeypatch.setattr(MaceConvolution, "forward", lambda *args: forward(*args[:4], args[4].flip(0)))
    model = mace("three layers")
    with pytest.warns(UserWarning, match="left interactions.0 .* not fused, because its replacement gave other values"):
        converted = equi_export.convert(model)
    with equi_export.backend("aten"):
        assert_matches(*(properties(mace_calculator(one), perovskite(1)) for one in (converted, model)))


def test_a_block_that_ignores_conv_fusion_is_not_fused(mace, monkeypatch):
    def forward_of_an_older_mace(block, forward=modules.RealAgnosticResidualInteractionBlock.forward, **inputs):
        unaware = copy.copy(block)
        vars(unaware).pop("conv_fusion", None)
        return forward(unaware, **inputs)

    model = mace("three layers")
    monkeypatch.setattr(modules.RealAgnosticResidualInteractionBlock, "forward", forward_of_an_older_mace)
    with pytest.warns(UserWarning, match="left interactions.1 .* not fused, because its replacement failed"):
        converted = equi_export.convert(model)
    with equi_export.backend("aten"):
        assert_matches(*(properties(mace_calculator(one), perovskite(1)) for one in (converted, model)))


def test_a_fusion_that_cannot_be_compared_is_reported_as_unchecked(mace):
    model = mace("three layers")
    del model.interactions[1].edge_feats_irreps
    with pytest.warns(UserWarning, match=r"convert unchecked interactions.1 .* it was fused, but .*edge_feats_irreps"):
        equi_export.convert(model)


def test_a_model_saved_in_float32_matches_in_float64(mace):
    assert_adapter_matches(mace("mp0").float().double())


def test_mace_without_scale_and_shift(mace):
    model = mace("three layers")
    model.__class__ = modules.MACE
    assert_adapter_matches(model)


class HalvedMessages(modules.RealAgnosticResidualInteractionBlock):
    def forward(self, *args, **kwargs):
        message, skip = super().forward(*args, **kwargs)
        return message / 2, skip


def test_an_unknown_block_runs_as_it_is(mace):
    model = mace("three layers")
    model.interactions[1].__class__ = HalvedMessages
    assert_adapter_matches(model)


class ExtraTerm(modules.ScaleShiftMACE):
    def forward(self, data, **options):
        return super().forward(data, **options)


def test_an_unknown_model_is_refused(mace):
    model = mace("three layers")
    model.__class__ = ExtraTerm
    with pytest.raises(equi_export.ExportError, match="ExtraTerm has a forward method of its own"):
        equi_export.export(model)


@pytest.mark.slow
def test_a_block_that_freezes_a_size_is_refused(mace):
    class FixedSize(torch.nn.Module):
        def forward(self, lengths):
            return lengths * lengths.new_ones(len(lengths), 10)

    model = mace("three layers")
    model.radial_embedding.bessel_fn = FixedSize()
    subject = subject_of(model, head=model.heads[-1])
    with pytest.raises(equi_export.ExportError, match=r"stay dynamic.*test_mace\.py"):
        trace(subject.module, subject.signature, subject.axes)


def test_mixed_elements_are_refused_rather_than_rounded(mace):
    contraction = equi_export.convert(mace("mp0").products[0].symmetric_contractions)
    with pytest.raises(RuntimeError, match="one-hot"):
        contraction(torch.randn(2, 8, 16).double(), torch.full((2, 5), 0.2).double())
