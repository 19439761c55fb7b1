"""Other ways for a polynomial to get its weights, once they are frozen or depend on a distance alone."""

import itertools
from collections.abc import Mapping, Sequence

from equi_export.polynomial.form import Definition, Monomial, Polynomial, Slot

_VALUE, SLOPE, _PRODUCT = -1, -2, -3
# Of the polynomials in a table.
DEGREE = 5
# A packed table holds quartics in four float32 words. The last coefficient has only a sign, an exponent and four more
# bits, and takes the place of the last bits of the one before it.
PACKED_WORDS, SHORT_FLOAT_BITS = 4, 13


def is_linear_in(polynomial: Polynomial, operand: int) -> bool:
    """Whether every term holds the operand once, with a value for each of its channels."""
    return bool(polynomial.terms) and all(
        [bool(f.stride) for f in monomial.factors if f.operand == operand] == [True] for monomial, _ in polynomial.terms
    )


class ColumnOrder:
    """A new order for an operand's columns, in which a kernel reads each of its rows from start to end.

    Args:
        lanes: The channels that a kernel takes at a time, or 0 to keep each slot's channels together.
        copies: How many values there are in the place of each old one.
    """

    def __init__(self, polynomial: Polynomial, operand: int, lanes: int, copies: int = 1) -> None:
        used = sorted({(m.channels, f) for m, _ in polynomial.terms for f in m.factors if f.operand == operand})
        self.slots: dict[tuple[int, Slot], list[Slot]] = {}  # one for each copy
        self.columns: list[int] = []  # the old columns that are used, in their new order
        self.places: list[list[int]] = [[] for _ in range(copies)]  # where each copy of those goes
        for channels, members in itertools.groupby(used, key=lambda one: one[0]):
            slots, first = [slot for _, slot in members], self.size
            run = lanes if lanes and channels % lanes == 0 else channels
            spacing = (len(slots) * copies, run) if run < channels else (1, 1)
            for i, slot in enumerate(slots):
                offsets = [first + (copy * len(slots) + i) * run for copy in range(copies)]
                self.slots[channels, slot] = [Slot(operand, offset, *spacing) for offset in offsets]
            for start, slot, lane in itertools.product(range(0, channels, run), slots, range(run)):
                self.columns.append(slot.column(start + lane))
                for places, new in zip(self.places, self.slots[channels, slot]):
                    places.append(new.column(start + lane))

    @property
    def size(self) -> int:
        return len(self.columns) * len(self.places)

    @property
    def is_packed(self) -> bool:
        return len(self.places) == PACKED_WORDS


def laid_out(polynomial: Polynomial, operand: int, layout: ColumnOrder) -> Polynomial:
    sizes = list(polynomial.input_sizes)
    sizes[operand] = len(layout.columns)
    return _substituted(polynomial, sizes, {key: slot for key, [slot] in layout.slots.items()})


def _substituted(
    polynomial: Polynomial, input_sizes: Sequence[int], slots: Mapping[tuple[int, Slot], Slot]
) -> Polynomial:
    terms = [
        (m._replace(factors=tuple(slots.get((m.channels, f), f) for f in m.factors)), c) for m, c in polynomial.terms
    ]
    return Polynomial.collect(input_sizes, polynomial.output_sizes, terms)


def _summed(channels: int) -> int:
    """The stride of a slot that all channels share. A lone channel has no such slots."""
    return 0 if channels > 1 else 1


class RadialWeights:
    """A polynomial whose `operand` is a function of one number, which gets a gradient in the operand's place.

    It takes one more input, after the others. If the layout has one copy, the operand holds the function's values and
    that input its slopes. Otherwise that input is the number, and the copies are the coefficients of its powers.
    """

    def __init__(self, polynomial: Polynomial, operand: int, layout: ColumnOrder) -> None:
        extra = len(polynomial.input_sizes)
        self.operand, self.tabulated = operand, len(layout.places) > 1
        self.values: dict[tuple[int, Slot], Slot] = {}
        self.slopes: dict[tuple[int, Slot], Slot] = {}
        self.definitions: list[Definition] = []
        for key, slots in layout.slots.items():
            if self.tabulated:
                powers = [*slots, slots[-1]._replace(shift=32 - SHORT_FLOAT_BITS)] if layout.is_packed else slots
                self.values[key], self.slopes[key] = self._by_horner(powers, Slot(extra, 0, _summed(key[0])))
            else:
                self.values[key], self.slopes[key] = slots[0], slots[0]._replace(operand=extra)
        sizes = [*polynomial.input_sizes, 1 if self.tabulated else layout.size]
        sizes[operand] = layout.size
        self.plain = Polynomial(tuple(sizes), polynomial.output_sizes, polynomial.terms)

    def _by_horner(self, coefficients: Sequence[Slot], t: Slot) -> tuple[Slot, Slot]:
        """Define a polynomial's value and its slope at `t`, and return their slots."""

        def step(operand: int, total: Slot, addend: Slot) -> Slot:
            self.definitions.append((slot := Slot(operand, len(self.definitions), 1), ((total, t), (addend,))))
            return slot

        slope, value = coefficients[-1], step(_VALUE, coefficients[-1], coefficients[-2])
        for coefficient in reversed(coefficients[:-2]):
            slope, value = step(SLOPE, slope, value), step(_VALUE, value, coefficient)
        return value, slope

    def forward(self) -> Polynomial:
        return self._finished(self.plain)

    def backward(self, wanted: Sequence[int]) -> Polynomial:
        """(inputs, cotangents of all outputs) -> (gradients of the `wanted` inputs, gradient of the number)"""
        gradients = self.plain.backward([*wanted, self.operand], range(len(self.plain.output_sizes)))
        terms = []
        for monomial, coefficient in gradients.terms:
            channels, output, factors = monomial
            if output.operand == len(wanted):
                slope = self.slopes[channels, output._replace(operand=self.operand)]
                monomial = Monomial(channels, Slot(len(wanted), 0, _summed(channels)), (*factors, slope))
            terms.append((monomial, coefficient))
        return self._finished(Polynomial(gradients.input_sizes, (*gradients.output_sizes[:-1], 1), tuple(terms)))

    def _finished(self, polynomial: Polynomial) -> Polynomial:
        """Put the values in. One from a table is multiplied by a feature once, for all the terms that have both."""
        valued = _substituted(polynomial, polynomial.input_sizes, self.values)
        products: dict[tuple[Slot, ...], Slot] = {}
        terms = []
        for monomial, coefficient in valued.terms:
            pair = tuple(f for f in monomial.factors if f.stride and _VALUE <= f.operand < len(self.plain.input_sizes))
            if len(pair) == 2 and pair[0].operand == _VALUE:
                product = products.setdefault(pair, Slot(_PRODUCT, len(products), 1))
                monomial = monomial._replace(factors=(product, *(f for f in monomial.factors if f not in pair)))
            terms.append((monomial, coefficient))
        definitions = [*self.definitions, *((slot, (pair,)) for pair, slot in products.items())]
        return Polynomial.collect(valued.input_sizes, valued.output_sizes, terms, definitions)
