"""Proving a condition on sizes. Trying some sizes is no proof: `n // 32 != 4` fails only from 128 to 159."""

import itertools
from collections.abc import Iterator

import sympy

from equi_export.torch_private.tracing import holds_over_ranges

# The least and the greatest value of each size. None: there is no greatest.
Bounds = dict[sympy.Symbol, tuple[int, int | None]]


def is_proved(condition: sympy.Basic, bounds: Bounds) -> bool:
    """Whether `condition` is sure to hold for all sizes within `bounds`. A true one that is too hard gives False."""
    symbols = list(condition.free_symbols)
    for parts in itertools.product(*(_parts(*bounds[symbol]) for symbol in symbols)):
        # Counting each size from its least value lets sympy see signs, as that of n * m - n.
        steps = {sympy.Dummy(integer=True, nonnegative=True): part for part in parts}
        sizes = [sympy.Integer(low) + (0 if low == high else step) for step, (low, high) in steps.items()]
        ranges = {step: (0, None if high is None else high - low) for step, (low, high) in steps.items()}
        try:
            shifted = condition.xreplace(dict(zip(symbols, sizes)))
        except ZeroDivisionError:
            return False
        if not holds_over_ranges(shifted, ranges) and not holds_over_ranges(_expanded(shifted), ranges):
            return False
    return True


def at_least(least: int, bounds: Bounds) -> Bounds:
    """Return `bounds` without the sizes below `least`."""
    return {size: (max(low, least), high and max(high, least)) for size, (low, high) in bounds.items()}


def _parts(low: int, high: int | None) -> Iterator[tuple[int, int | None]]:
    """Split a range into 0, 1 and the rest. Many true conditions hold for a reason of their own in each part."""
    yield from ((size, size) for size in (0, 1) if low <= size and (high is None or size <= high))
    if high is None or high >= 2:
        yield max(low, 2), high


def _expanded(condition: sympy.Basic) -> sympy.Basic:
    """Return the condition with all its terms on the left, where those that are on both sides cancel."""
    return condition.replace(lambda part: part.is_Relational, lambda one: one.func(sympy.expand(one.lhs - one.rhs), 0))
