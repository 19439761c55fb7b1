"""The float32 tables of a GPU, which keep a quartic in four words."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from equi_export.compiler.radial import packing

PLACES = torch.linspace(-1, 1, 41, dtype=torch.float64)[:, None]
POWERS = torch.arange(6)
BASIS = torch.stack([PLACES**POWERS, POWERS * PLACES ** (POWERS - 1).clamp(min=0)])


def values_and_slopes(coefficients):
    return torch.einsum("ksp,ipw->ksiw", BASIS[..., : coefficients.shape[1]], coefficients.double())


def unpacked(words):
    return torch.cat([words, (words[:, 3:].view(torch.int32) << 19).view(torch.float32)], 1)


@given(scale=st.sampled_from([1e-20, 1.0, 1e12]), zeroed=st.sets(st.integers(0, 5)), wide=st.booleans())
def test_packing_keeps_an_intervals_ends_and_stays_within_its_bound(scale, zeroed, wide):
    quintics = scale * torch.randn(50, 6, 7, dtype=torch.float64 if wide else torch.float32)
    quintics[:, sorted(zeroed)] = 0
    words, lossy = packing.packed(quintics), packing.lossy_coefficients(quintics.double())
    found, rounding = values_and_slopes(unpacked(words)), 4e-6 * scale
    torch.testing.assert_close(found[0, [0, -1]], values_and_slopes(quintics)[0, [0, -1]], rtol=0, atol=rounding)
    errors = (found - values_and_slopes(quintics)).abs().amax((1, 3))
    assert (errors <= packing.largest_errors(lossy.abs().amax(2)) + rounding).all()
    assert (words[:, 3].abs() >= torch.finfo(torch.float32).tiny).all()  # nothing may flush it to zero
