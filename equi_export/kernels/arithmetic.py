"""The one arithmetic emitter: terms in, straight-line code out, in any dialect.

Each output is put in nested (Horner) form, and equal sub-sums are computed once. Which operand
goes outermost decides how much is shared, so a few orders are tried.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from equi_export.polynomial.form import Slot, Term

# Values that may stay live from one output to the next. Beyond it, loading or computing them
# again is cheaper than spilling registers.
_LIVE_VALUES = 64


class Dialect(Protocol):
    def load(self, slot: Slot) -> str:
        """An expression for an input's value."""

    def literal(self, value: float) -> str: ...

    def assign(self, name: str, expression: str) -> str: ...

    def write(self, slot: Slot, value: str, uniform: bool) -> str:
        """A statement that adds to an output. A `uniform` value is the same in every channel."""


class _Product(NamedTuple):
    """factor * (the sum numbered `inner`), or coefficient * factor, or just the coefficient."""

    coefficient: float
    factor: Slot | None
    inner: int | None


class _Program:
    """The nested form of some terms, for one order of the operands."""

    def __init__(self, terms: Sequence[Term], order: Sequence[int]) -> None:
        self.numbers: dict[tuple[_Product, ...], int] = {}
        rank = {operand: i for i, operand in enumerate(order)}
        by_output = defaultdict(list)
        for monomial, coefficient in terms:
            factors = sorted(monomial.factors, key=lambda slot: (rank[slot.operand], slot))
            by_output[monomial.output].append((tuple(factors), coefficient))
        self.outputs = {output: self._nest(products) for output, products in by_output.items()}
        self.sums = list(self.numbers)
        self.cost = sum(map(len, self.sums))

    def _nest(self, products: list[tuple[tuple[Slot, ...], float]]) -> int:
        parts = [_Product(coefficient, None, None) for factors, coefficient in products if not factors]
        by_first = defaultdict(list)
        for factors, coefficient in products:
            if factors:
                by_first[factors[0]].append((factors[1:], coefficient))
        for first, rest in sorted(by_first.items()):
            if len(rest) == 1 and not rest[0][0]:
                parts.append(_Product(rest[0][1], first, None))
            else:
                parts.append(_Product(1.0, first, self._nest(rest)))
        return self.numbers.setdefault(tuple(parts), len(self.numbers))


def _cheapest_program(terms: Sequence[Term], slot_counts: dict[int, int]) -> _Program:
    order = sorted(slot_counts, key=slot_counts.__getitem__)
    best = _Program(terms, order)
    for i in range(len(order) - 1):
        swapped = [*order[:i], order[i + 1], order[i], *order[i + 2 :]]
        candidate = _Program(terms, swapped)
        if candidate.cost < best.cost:
            best, order = candidate, swapped
    return best


def emit(terms: Sequence[Term], dialect: Dialect) -> list[str]:
    """The statements that evaluate `terms` for one row and one tile of channels."""
    slot_counts: dict[int, int] = defaultdict(int)
    for slot in sorted({slot for monomial, _ in terms for slot in monomial.factors}):
        slot_counts[slot.operand] += 1
    program = _cheapest_program(terms, slot_counts)
    lines: list[str] = []
    loaded: dict[Slot, str] = {}
    computed: dict[int, tuple[str, bool]] = {}

    def define(expression: str) -> str:
        lines.append(dialect.assign(name := f"v{len(lines)}", expression))
        return name

    def read(slot: Slot) -> str:
        if slot_counts[slot.operand] > _LIVE_VALUES:
            return dialect.load(slot)
        if slot not in loaded:
            loaded[slot] = define(dialect.load(slot))
        return loaded[slot]

    def compute(number: int) -> tuple[str, bool]:
        """The name of a sum, and whether it is uniform across channels."""
        if number not in computed:
            total, uniform = "", True
            for coefficient, factor, inner in program.sums[number]:
                names = [] if coefficient == 1.0 and factor is not None else [dialect.literal(coefficient)]
                if inner is not None:
                    name, inner_uniform = compute(inner)
                    names.append(name)
                    uniform &= inner_uniform
                if factor is not None:
                    names.append(read(factor))
                    uniform &= factor.stride == 0
                total = define(" + ".join(filter(None, [total, " * ".join(names)])))
            computed[number] = total, uniform
        return computed[number]

    for output, number in program.outputs.items():
        lines.append(dialect.write(output, *compute(number)))
        if len(program.sums) > 8 * _LIVE_VALUES:
            computed.clear()
    return lines
