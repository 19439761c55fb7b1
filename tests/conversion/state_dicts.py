"""The check that every model family's state dicts pass."""

import copy

import torch

import equi_export
from tests.support import assert_matches


def assert_state_dicts_go_both_ways(source, results, tolerance=None):
    """`results(model)` has the model's forces."""
    converted = equi_export.convert(source)
    torch.testing.assert_close(converted.state_dict(), source.state_dict(), rtol=0, atol=0)
    for giver, taker in ((converted, source), (source, converted)):
        before = results(taker)["forces"]
        for weight in giver.parameters():
            weight.data *= 1 + 0.05 * torch.randn_like(weight)
        taker.load_state_dict(copy.deepcopy(giver.state_dict()), strict=True)
        after = results(taker)
        assert abs(after["forces"]).max() > 0.1
        assert abs(after["forces"] - before).max() > 1e-3
        assert_matches(after, results(giver), tolerance)
