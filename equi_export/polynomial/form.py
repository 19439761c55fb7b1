"""The form that kernels are generated from: scalar terms over one channel axis.

Its derivatives have the same form, so one generator serves every order of differentiation.
"""

from __future__ import annotations

import hashlib
import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

# How an operand's rows follow the batch. A value k >= 0 means "through index tensor k":
# gathered for an input, scattered and summed for an output.
PER_ROW = -1
SHARED = -2


class Slot(NamedTuple):
    """Channel u is column `offset + u * stride`. Stride 0 broadcasts an input and sums an output.

    An input may keep its channels in runs, and only the start of each run is then strided. With a `shift`, the value
    is a second, short float that is kept in the last bits of that column's own: moving them left by `shift` gives it.
    """

    operand: int
    offset: int
    stride: int
    run: int = 1
    shift: int = 0

    def column(self, channel: int) -> int:
        return self.offset + (channel - channel % self.run) * self.stride + channel % self.run


class Monomial(NamedTuple):
    channels: int
    output: Slot
    factors: tuple[Slot, ...]  # sorted


Term = tuple[Monomial, float]
# A factor with a negative operand is no input. It stands for a sum of products of inputs and such factors.
Definition = tuple[Slot, tuple[tuple[Slot, ...], ...]]


@dataclass(frozen=True)
class Polynomial:
    """For each row, term and channel: output += coefficient * product of factors."""

    input_sizes: tuple[int, ...]
    output_sizes: tuple[int, ...]
    terms: tuple[Term, ...]
    definitions: tuple[Definition, ...] = ()  # a polynomial that has any is final: it has no derivatives

    @classmethod
    def collect(
        cls,
        input_sizes: Sequence[int],
        output_sizes: Sequence[int],
        terms: Iterable[Term],
        definitions: Iterable[Definition] = (),
    ) -> Polynomial:
        """Merge like terms and put them in a canonical order."""
        merged: dict[Monomial, float] = defaultdict(float)
        for monomial, coefficient in terms:
            merged[monomial._replace(factors=tuple(sorted(monomial.factors)))] += coefficient
        kept = sorted(term for term in merged.items() if term[1] != 0.0)
        return cls(tuple(input_sizes), tuple(output_sizes), tuple(kept), tuple(definitions))

    @cached_property
    def digest(self) -> str:
        plain = [(m.channels, *m.output, *sum(m.factors, ()), c) for m, c in self.terms]
        identity = (self.input_sizes, self.output_sizes, plain, self.definitions)
        return hashlib.sha256(repr(identity).encode()).hexdigest()[:24]

    @cached_property
    def dependencies(self) -> frozenset[tuple[int, int]]:
        """The (input, output) pairs that some term connects."""
        return frozenset((f.operand, m.output.operand) for m, _ in self.terms for f in m.factors)

    @cached_property
    def _defined(self) -> dict[Slot, tuple[tuple[Slot, ...], ...]]:
        return dict(self.definitions)

    def read_by(self, monomial: Monomial) -> set[Slot]:
        """The slots of inputs that a term's factors are, or are defined from."""
        slots = set(monomial.factors)
        while defined := {slot for slot in slots if slot.operand < 0}:
            slots = (slots - defined).union(*(factors for slot in defined for factors in self._defined.get(slot, ())))
        return slots

    def backward(self, wanted: Sequence[int], given: Sequence[int]) -> Polynomial:
        """(inputs, cotangents of the `given` outputs) -> gradients of the `wanted` inputs."""
        assert not self.definitions
        cotangent = {output: len(self.input_sizes) + i for i, output in enumerate(given)}
        gradient = {operand: i for i, operand in enumerate(wanted)}
        terms = []
        for (channels, output, factors), coefficient in self.terms:
            for i, factor in enumerate(factors):
                if factor.operand in gradient and output.operand in cotangent:
                    others = (*factors[:i], *factors[i + 1 :], output._replace(operand=cotangent[output.operand]))
                    target = factor._replace(operand=gradient[factor.operand])
                    terms.append((Monomial(channels, target, others), coefficient))
        return Polynomial.collect(
            [*self.input_sizes, *(self.output_sizes[i] for i in given)],
            [self.input_sizes[i] for i in wanted],
            terms,
        )

    def merged(self, operand: int) -> tuple[Polynomial, list[list[tuple[Slot, float]]]]:
        """The polynomial with one weight for each monomial of its other inputs, in the place of `operand`.

        Also returns the sum of the old operand's slots that each new weight stands for. Every term
        must hold `operand` once, and all must have the same channel count.
        """
        sums: dict[Monomial, list[tuple[Slot, float]]] = defaultdict(list)
        for monomial, coefficient in self.terms:
            [weight] = (factor for factor in monomial.factors if factor.operand == operand)
            others = tuple(factor for factor in monomial.factors if factor.operand != operand)
            sums[monomial._replace(factors=others)].append((weight, coefficient))
        [channels] = {monomial.channels for monomial in sums}
        terms = [(m._replace(factors=(*m.factors, Slot(operand, i * channels, 1))), 1.0) for i, m in enumerate(sums)]
        sizes = [len(sums) * channels if i == operand else size for i, size in enumerate(self.input_sizes)]
        return Polynomial.collect(sizes, self.output_sizes, terms), list(sums.values())

    def restricted(self, kept: Sequence[int]) -> Polynomial:
        """The same inputs, and only the `kept` outputs."""
        number = {output: i for i, output in enumerate(kept)}
        terms = [
            (monomial._replace(output=monomial.output._replace(operand=number[monomial.output.operand])), coefficient)
            for monomial, coefficient in self.terms
            if monomial.output.operand in number
        ]
        return Polynomial.collect(self.input_sizes, [self.output_sizes[i] for i in kept], terms, self.definitions)

    def compacted(self) -> tuple[Polynomial, list[list[int]]]:
        """Return the polynomial without the output columns that it never writes, and the old column of each new one."""
        slots = {(m.channels if m.output.stride else 1, m.output) for m, _ in self.terms}
        written = [
            sorted({slot.column(u) for channels, slot in slots if slot.operand == i for u in range(channels)})
            for i in range(len(self.output_sizes))
        ]
        for channels, slot in slots:
            if slot.stride > 1 and channels > 1:  # the columns between its own have to stay
                written[slot.operand] = list(range(self.output_sizes[slot.operand]))
        places = [{column: place for place, column in enumerate(columns)} for columns in written]
        terms = [
            (m._replace(output=m.output._replace(offset=places[m.output.operand][m.output.offset])), coefficient)
            for m, coefficient in self.terms
        ]
        return Polynomial.collect(self.input_sizes, list(map(len, written)), terms, self.definitions), written

    def on_channels(
        self, channels: Sequence[int], kept: Sequence[bool]
    ) -> tuple[Polynomial, list[list[int]], list[list[int]]]:
        """Return the `kept` terms for these channels alone, and the old columns of each new input and output."""
        terms = list(itertools.compress(self.terms, kept))

        def packed(slots: set[Slot], operands: int) -> tuple[dict[Slot, Slot], list[list[int]]]:
            columns: list[list[int]] = [[] for _ in range(operands)]
            places = {}
            for slot in sorted(slots):
                places[slot] = Slot(
                    slot.operand, len(columns[slot.operand]), int(bool(slot.stride) or len(channels) == 1)
                )
                columns[slot.operand] += map(slot.column, channels if slot.stride else channels[:1])
            return places, columns

        reads, inputs = packed({slot for m, _ in terms for slot in m.factors}, len(self.input_sizes))
        writes, outputs = packed({m.output for m, _ in terms}, len(self.output_sizes))
        moved = [
            (Monomial(len(channels), writes[m.output], tuple(map(reads.__getitem__, m.factors))), c) for m, c in terms
        ]
        return Polynomial.collect(list(map(len, inputs)), list(map(len, outputs)), moved), inputs, outputs

    def tangent(self, given: Sequence[int]) -> Polynomial:
        """(inputs, tangents of the `given` inputs) -> tangents of the outputs."""
        assert not self.definitions
        tangent = {operand: len(self.input_sizes) + i for i, operand in enumerate(given)}
        terms = []
        for (channels, output, factors), coefficient in self.terms:
            for i, factor in enumerate(factors):
                if factor.operand in tangent:
                    varied = (*factors[:i], *factors[i + 1 :], factor._replace(operand=tangent[factor.operand]))
                    terms.append((Monomial(channels, output, varied), coefficient))
        return Polynomial.collect([*self.input_sizes, *(self.input_sizes[i] for i in given)], self.output_sizes, terms)
