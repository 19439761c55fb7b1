"""The one arithmetic emitter: terms in, straight-line code out, in any dialect.

Each output is put in nested (Horner) form, and equal sub-sums are computed once. Which operand
goes outermost decides how much is shared, and how much can leave the loop, so a few orders are tried.
"""

import enum
import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from typing import NamedTuple, Protocol

from equi_export.polynomial.form import Definition, Slot, Term

# Values that may stay live from one output to the next. Beyond it, loading or computing them
# again is cheaper than spilling registers.
_LIVE_VALUES = 64
# The search for an order of the operands stops after nesting this many terms.
_SEARCH_BUDGET = 20_000


class Varies(enum.Flag):
    """What a value changes with. The loops over the others need not compute it again."""

    NEVER = 0
    BY_ROW = enum.auto()
    BY_CHANNEL = enum.auto()
    BOTH = BY_ROW | BY_CHANNEL


class Dialect(Protocol):
    def load(self, slot: Slot) -> str:
        """An expression for an input's value."""

    def literal(self, value: float) -> str: ...

    def assign(self, name: str, expression: str) -> str: ...

    def write(self, slot: Slot, value: str, uniform: bool) -> str:
        """A statement that adds to an output. A `uniform` value is the same in every channel."""


class Hoisting(Protocol):
    """A dialect's place for sums that can be computed outside its innermost loop."""

    steady: set[int]  # the inputs that are the same for all rows of that loop

    def hoist(self, expression: str, varies: Varies) -> str:
        """Compute it there, and return an expression for the result."""

    def running_sum(self, output: Slot) -> str | None:
        """Return the variable that an output is summed in, if a value can be added to it as it is."""


class GpuThread(Protocol):
    """A dialect for a machine that negates an operand at no cost, and whose threads each take a few channels.

    Sums that differ only in their sign are then computed once, and a sum over channels gets its coefficients last.
    """

    def own_channels(self, value: str) -> Sequence[str]:
        """Return an expression for the value in each of a thread's channels."""


class _Product(NamedTuple):
    """coefficient * factor * (the sum numbered `inner`). With no factor, that sum runs over a thread's channels too."""

    coefficient: float
    factor: Slot | None
    inner: int | None


def _varies(slot: Slot, steady: Collection[int]) -> Varies:
    return Varies.BY_ROW if slot.stride == 0 else Varies.BY_CHANNEL if slot.operand in steady else Varies.BOTH


class _Program:
    """The nested form of some terms, for one order of the operands."""

    def __init__(self, terms: Sequence[Term], order: Sequence[int], hoisting: Hoisting | None, on_gpu: bool) -> None:
        self.numbers: dict[tuple[_Product, ...], int] = {}
        self.on_gpu = on_gpu
        rank = {operand: i for i, operand in enumerate(order)}
        by_output = defaultdict(list)
        for monomial, coefficient in terms:
            factors = sorted(monomial.factors, key=lambda slot: (rank[slot.operand], slot))
            by_output[monomial.output].append((tuple(factors), coefficient))
        self.outputs = {
            output: (self._by_size if on_gpu and not output.stride else self._nest)(products)
            for output, products in by_output.items()
        }
        self.sums = list(self.numbers)
        self.varies: list[Varies] = []
        for parts in self.sums:  # inner sums come first
            varies = Varies.NEVER
            for _, factor, inner in parts:
                varies |= Varies.NEVER if factor is None else _varies(factor, hoisting.steady if hoisting else ())
                varies |= Varies.NEVER if inner is None else self.varies[inner]
            self.varies.append(varies)
        self.hoisted = [bool(hoisting) and varies in (Varies.BY_ROW, Varies.BY_CHANNEL) for varies in self.varies]
        self.cost = sum(
            len(parts) * (0.125 if hoisted else 1)
            for parts, hoisted in zip(self.sums, self.hoisted)
            if not (on_gpu and len(parts) == 1 and parts[0].coefficient == 1 and parts[0].inner is None)
        )

    def _by_size(self, products: list[tuple[tuple[Slot, ...], float]]) -> int:
        """Nest a sum over channels. A coefficient goes outermost, unless a factor of all channels can take it."""
        by_size = defaultdict(list)
        for factors, coefficient in products:
            size = abs(coefficient) if all(factor.stride for factor in factors) else 1.0
            by_size[size].append((factors, coefficient / size))
        parts = tuple(_Product(size, None, self._nest(members)) for size, members in by_size.items())
        return self.numbers.setdefault(parts, len(self.numbers))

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
                sign = math.copysign(1.0, min(rest)[1]) if self.on_gpu else 1.0
                parts.append(_Product(sign, first, self._nest([(factors, sign * c) for factors, c in rest])))
        return self.numbers.setdefault(tuple(parts), len(self.numbers))


def _cheapest_program(
    terms: Sequence[Term], slot_counts: Counter[int], hoisting: Hoisting | None, on_gpu: bool
) -> _Program:
    order = sorted(slot_counts, key=slot_counts.__getitem__)
    best = _Program(terms, order, hoisting, on_gpu)
    moves = [(i, i + distance) for distance in range(1, len(order)) for i in range(len(order) - distance)]
    tried = {tuple(order)}
    for i, j in itertools.islice(moves * 2, max(len(order) - 1, _SEARCH_BUDGET // max(len(terms), 1))):
        swapped = list(order)
        swapped[i], swapped[j] = order[j], order[i]
        if tuple(swapped) not in tried:
            tried.add(tuple(swapped))
            candidate = _Program(terms, swapped, hoisting, on_gpu)
            if candidate.cost < best.cost:
                best, order = candidate, swapped
    return best


class Emitter:
    """Collects in `lines` the statements that evaluate terms, for one row and one tile of channels."""

    def __init__(
        self,
        dialect: Dialect,
        definitions: Sequence[Definition],
        hoisting: Hoisting | None,
        gpu: GpuThread | None = None,
    ) -> None:
        self.dialect, self.defined, self.hoisting, self.gpu = dialect, dict(definitions), hoisting, gpu
        self.lines: list[str] = []
        self.loaded: dict[Slot, str] = {}

    def define(self, expression: str) -> str:
        """Return the name of a new variable."""
        self.lines.append(self.dialect.assign(name := f"v{len(self.lines)}", expression))
        return name

    def add(self, terms: Sequence[Term]) -> None:
        """Evaluate these terms, after those that were added before."""
        dialect, hoisting, gpu = self.dialect, self.hoisting, self.gpu
        slot_counts = Counter(slot.operand for slot in sorted({f for monomial, _ in terms for f in monomial.factors}))
        program = _cheapest_program(terms, slot_counts, hoisting, gpu is not None)
        computed: dict[int, str] = {}

        def read(slot: Slot) -> str:
            if slot_counts[slot.operand] > _LIVE_VALUES and slot not in self.defined:
                return dialect.load(slot)
            if slot not in self.loaded:
                products = [" * ".join(map(read, factors)) for factors in self.defined.get(slot, ())]
                self.loaded[slot] = self.define(" + ".join(products) or dialect.load(slot))
            return self.loaded[slot]

        def operands(factor: Slot | None, inner: int | None, hoisted: bool) -> list[str]:
            names = [] if inner is None else [compute(inner)]
            return names if factor is None else [*names, dialect.load(factor) if hoisted else read(factor)]

        def plus(total: str, coefficient: float, names: Sequence[str], hoisted: bool) -> str:
            if gpu and names and coefficient == -1.0:
                total = f"{total} - {' * '.join(names)}".strip()
            else:
                names = names if names and coefficient == 1.0 else [dialect.literal(coefficient), *names]
                total = " + ".join(filter(None, [total, " * ".join(names)]))
            return total if hoisted else self.define(total)

        def over_channels(total: str, number: int, gpu: GpuThread) -> str:
            """One chain through all of a thread's channels, in which every product is fused with an addition."""
            for coefficient, factor, inner in program.sums[number]:
                names = operands(factor, inner, False) or [dialect.literal(1.0)]
                for of_channel in zip(*map(gpu.own_channels, names)):
                    total = plus(total, coefficient, of_channel, False)
            return total

        def added_to(total: str, number: int) -> str:
            hoisted = program.hoisted[number]
            for coefficient, factor, inner in program.sums[number]:
                if gpu is None or factor is not None or inner is None:
                    total = plus(total, coefficient, operands(factor, inner, hoisted), hoisted)
                elif coefficient == 1.0:
                    total = over_channels(total, inner, gpu)
                else:
                    total = plus(total, coefficient, [over_channels("", inner, gpu)], hoisted)
            return total

        def compute(number: int) -> str:
            if number not in computed:
                total, hoisted = added_to("", number), program.hoisted[number]
                computed[number] = hoisting.hoist(total, program.varies[number]) if hoisting and hoisted else total
            return computed[number]

        # The outputs that another output is a multiple of, as in the kernels of the heat flux.
        totals = set(program.outputs.values())
        multiplied = totals & {program.sums[n][0].inner for n in totals if len(program.sums[n]) == 1}
        for output, number in program.outputs.items():
            running = hoisting.running_sum(output) if hoisting and program.varies[number] is Varies.BOTH else None
            if running and number not in computed:  # starting from the sum, every product is fused with an addition
                self.lines.append(f"{running} = {added_to(running, number)};")
            else:
                uniform = Varies.BY_CHANNEL not in program.varies[number]
                self.lines.append(dialect.write(output, compute(number), uniform))
            if len(program.sums) > 8 * _LIVE_VALUES:
                computed = {n: name for n, name in computed.items() if program.hoisted[n] or n in multiplied}
