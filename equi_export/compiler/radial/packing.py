"""A float32 table for a GPU, in 16 bytes a weight: quartics whose last two coefficients share a word.

Reading the tables is much of a convolution's work. The high coefficients of a short interval are small, so they need
few digits. Whatever is taken from one is made up for in the lower ones, so that the values at an interval's ends stay
as they were, and the energy is continuous.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from equi_export.polynomial.weights import DEGREE, SHORT_FLOAT_BITS

_SHIFT = 32 - SHORT_FLOAT_BITS
_LOW_BITS = (1 << SHORT_FLOAT_BITS) - 1
_SIGN_BIT, _SMALLEST_NORMAL = -(1 << 31), 1 << 23


def quartics(quintics: Tensor) -> Tensor:
    """Remove the fifth power from [intervals, 6, width], by taking away a multiple of t (t² - 1)²."""
    c0, c1, c2, c3, c4, c5 = quintics.unbind(1)
    return torch.stack([c0, c1 - c5, c2, c3 + 2 * c5, c4], 1)


def packed(quintics: Tensor) -> Tensor:
    """Return [intervals, 4, width] in float32. The last word has the coefficients of the two highest powers."""
    c0, c1, c2, c3, c4 = quartics(quintics).unbind(1)
    short = ((c4.float().view(torch.int32) + (1 << _SHIFT - 1)) >> _SHIFT) & _LOW_BITS
    # Of the numbers that end in those bits, the nearest to c3. A denormal one might be taken for zero.
    bits = c3.float().view(torch.int32)
    size = ((bits & ~_SIGN_BIT) - short + (1 << SHORT_FLOAT_BITS - 1)).clamp(min=_SMALLEST_NORMAL)
    word = ((bits & _SIGN_BIT) | (size & ~_LOW_BITS) | short).view(torch.float32)
    # So the quartic loses these multiples of t³ - t and of (t² - 1)².
    lost3, lost4 = c3 - word, c4 - (short << _SHIFT).view(torch.float32)
    return torch.stack([(c0 - lost4).float(), (c1 + lost3).float(), (c2 + 2 * lost4).float(), word], 1)


def lossy_coefficients(quintics: Tensor) -> Tensor:
    """Return those that `packed` rounds or drops: of the third, fourth and fifth power."""
    return torch.cat([quartics(quintics)[:, 3:], quintics[:, 5:]], 1)


def largest_errors(largest: Tensor) -> Tensor:
    """Return the most by which `packed` can change a quintic: [value or slope, intervals].

    `largest` has the largest of each interval's `lossy_coefficients`.
    """
    basis = powers_and_slopes(torch.linspace(-1, 1, 41).tolist())
    shapes = basis.new_tensor([[0, -1, 0, 1, 0, 0], [1, 0, -2, 0, 1, 0], [0, 1, 0, -2, 0, 1]])
    lost_shares = basis.new_tensor([2.0 ** (SHORT_FLOAT_BITS - 24), 2.0 ** (_SHIFT - 24), 1])
    return ((basis @ shapes.T).abs() @ (largest * lost_shares).T).amax(1)


def powers_and_slopes(places: Sequence[float]) -> Tensor:
    """Return [value or slope, places, powers] for the powers of a quintic."""
    t, powers = torch.tensor(places, dtype=torch.float64, device="cpu")[:, None], torch.arange(DEGREE + 1, device="cpu")
    return torch.stack([t**powers, powers * t ** (powers - 1).clamp(min=0)])
