"""From einsum paths to scalar terms."""

import itertools
import math
from collections.abc import Iterator

from equi_export.polynomial.form import Monomial, Polynomial, Slot
from equi_export.polynomial.paths import Path, PathSum, Segment

# Clebsch-Gordan tables hold rounding noise where the exact value is zero.
_NOISE = 1e-14

# Of one kernel. A 3-layer MACE with l = 3 features stays under 50,000, second derivatives included.
MAX_TERMS = 200_000


def check_size(terms: int) -> None:
    if terms > MAX_TERMS:
        raise ValueError(
            f"this layer needs a kernel of {terms:,} terms, and the limit is {MAX_TERMS:,}. "
            "Split it into layers with fewer irreps."
        )


def monomials(path_sum: PathSum) -> Iterator[tuple[Monomial, int]]:
    """Each monomial, with its coefficient's position. A path's longest free mode is its channel axis."""
    check_size(sum(_count_terms(path_sum, path) for path in path_sum.paths))
    for path in path_sum.paths:
        free = path.free_modes()
        axis = max(free, key=free.__getitem__, default="")
        channels = free.pop(axis, 1)
        unrolled = {**dict(zip(path.coefficients.modes, path.coefficients.shape)), **free}
        start = path.coefficients.offset
        floor = _NOISE * max(map(abs, path_sum.coefficients[start : start + path.coefficients.size]))
        segments = (path.output, *path.factors)
        strides = [segment.stride(axis) if channels > 1 else 1 for segment in segments]
        for values in itertools.product(*map(range, unrolled.values())):
            point = dict(zip(unrolled, values))
            position = _column(path.coefficients, point)
            if abs(path_sum.coefficients[position]) > floor:
                output, *factors = (Slot(s.operand, _column(s, point), step) for s, step in zip(segments, strides))
                yield Monomial(channels, output, tuple(sorted(factors))), position


def _count_terms(path_sum: PathSum, path: Path) -> int:
    start = path.coefficients.offset
    nonzero = sum(abs(value) > _NOISE for value in path_sum.coefficients[start : start + path.coefficients.size])
    return nonzero * math.prod(sorted(path.free_modes().values())[:-1])


def _column(segment: Segment, point: dict[str, int]) -> int:
    column = 0
    for mode, extent in zip(segment.modes, segment.shape):
        column = column * extent + point.get(mode, 0)
    return segment.offset + column


def flatten(path_sum: PathSum) -> Polynomial:
    terms = ((monomial, path_sum.coefficients[position]) for monomial, position in monomials(path_sum))
    return Polynomial.collect(path_sum.input_sizes, path_sum.output_sizes, terms)
