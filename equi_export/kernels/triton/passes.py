"""Dividing a convolution's terms into passes, which are loops over one receiver's edges, and each pass into paths.

A thread that takes several channels reads an edge's indices and harmonics once for all of them, and sums over them
without talking to other threads. What limits their number is the receiver's values, which stay in registers.
"""

import itertools
import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from equi_export.kernels.schedule import Problem, split_by_sums
from equi_export.polynomial.form import PER_ROW, SHARED, Monomial, Slot, Term

LANES = 32  # the threads of a warp
# For a kernel that is no convolution, of the 255 registers that a thread may have.
_MOST_KEPT_REGISTERS = 96

Path = tuple[Term, ...]


class Form(NamedTuple):
    """One of the ways to run a convolution. All give the same result, and only a GPU can tell which is fastest."""

    channels: int  # the most that one thread takes
    registers: int  # the most that it fills with the receiver's values

    def __str__(self) -> str:
        return f"{self.channels}x{self.registers}"


# Triton compiles it quickest, and eager layers use it. They read a row of weights for each edge, and wait for those.
PLAINEST_FORM = Form(1, 96)
# An export chooses among these. Those that come first usually have the fewest instructions that fit the registers.
FORMS = (Form(4, 64), Form(2, 48), Form(1, 32), Form(4, 96), PLAINEST_FORM)


class Pass(NamedTuple):
    channels: int
    width: int  # how many of them a thread takes
    paths: tuple[Path, ...]  # each is finished before the next begins, so that few values are alive at once
    kept_inputs: tuple[Slot, ...]  # read once, before the loop
    # Coefficients that have left the loop: kept inputs are multiplied by them before it, and held sums after it.
    input_scales: dict[Slot, float]
    output_scales: dict[Slot, float]

    @property
    def terms(self) -> list[Term]:
        return list(itertools.chain(*self.paths))

    @property
    def blocks(self) -> int:
        """How many programs share its channels."""
        return -(-self.channels // (LANES * self.width))


def passes_of(problem: Problem, group: int, form: Form, loops: bool) -> list[Pass]:
    """`group` is the index that rows are grouped by, or PER_ROW. A program that `loops` visits more than one row."""
    divider = _Divider(problem, group, form, loops)
    by_channels = itertools.groupby(problem.polynomial.terms, key=lambda term: term[0].channels)
    return [one for channels, terms in by_channels for one in divider.passes(channels, tuple(terms))]


class _Divider:
    def __init__(self, problem: Problem, group: int, form: Form, loops: bool) -> None:
        self.problem, self.group, self.form, self.loops = problem, group, form, loops
        self.fixed = {SHARED, group} - {PER_ROW}  # the addressings that give one row for a whole loop
        self.not_of_senders = {PER_ROW, *self.fixed, problem.table_addressing}
        registers = _MOST_KEPT_REGISTERS if group == PER_ROW else form.registers
        self.room = registers // (problem.itemsize // 4)

    def passes(self, channels: int, terms: Path) -> Iterable[Pass]:
        if self.group == PER_ROW:
            return self._fitted(channels, 1, [terms])
        # Paths that read or write the same value of a sender stay together, or each would add to it on its own.
        paths = _joined([(term,) for term in terms], self._of_path)
        families = _joined([sum(path, ()) for path in paths], self._of_sender)
        return [
            one
            for width, alike in itertools.groupby(families, lambda family: self._width(channels, family))
            for one in self._fitted(channels, width, list(itertools.chain(*alike)))
        ]

    def _width(self, channels: int, paths: Sequence[Path]) -> int:
        most = min(self.form.channels, self.room // max(1, self._kept(paths)))
        touched = {one for term in itertools.chain(*paths) for one in self._touched(term)}
        sizes = (*self.problem.polynomial.input_sizes, *self.problem.polynomial.output_sizes)
        # A thread reads and writes its channels in one instruction, so they have to be adjacent and aligned.
        starts = [number for operand, slot in touched for number in (sizes[operand], slot.offset)]
        if channels % LANES or any(slot.stride > 1 for _, slot in touched):
            return 1
        return math.gcd(1 << max(most, 1).bit_length() - 1, channels // LANES, *starts)

    def _fitted(self, channels: int, width: int, paths: Sequence[Path]) -> Iterable[Pass]:
        """Yield as few passes as keep their values in registers, of about equal size."""
        kept = self._kept(paths) * width
        if kept <= self.room:
            yield self._pass(channels, width, paths, self._kept_inputs(paths))
        elif len(paths) > 1:
            share = kept / -(-kept // self.room)
            first = min(range(1, len(paths)), key=lambda count: abs(self._kept(paths[:count]) * width - share))
            yield from self._fitted(channels, width, paths[:first])
            yield from self._fitted(channels, width, paths[first:])
        else:  # its inputs are read again for each row
            held = {i for i, k in enumerate(self.problem.output_addressing) if k in self.fixed}
            yield from (self._pass(channels, 1, [part.terms], ()) for part in split_by_sums(paths[0], held, self.room))

    def _pass(self, channels: int, width: int, paths: Sequence[Path], kept_inputs: tuple[Slot, ...]) -> Pass:
        """Give each value of the receiver the coefficient that most of its terms have, which leaves those with ±1."""

        def owner(monomial: Monomial) -> tuple[bool, Slot] | None:
            if self.problem.output_addressing[monomial.output.operand] == self.group != PER_ROW:
                return True, monomial.output
            kept = [factor for factor in monomial.factors if factor in kept_inputs]
            return (False, kept[0]) if len(kept) == 1 and self.group != PER_ROW else None

        sizes = defaultdict(list)
        for monomial, coefficient in itertools.chain(*paths):
            sizes[owner(monomial)].append(abs(coefficient))
        scales = {key: statistics.mode(map(self._rounded, found)) for key, found in sizes.items() if key is not None}
        inputs, outputs = ({slot: c for (held, slot), c in scales.items() if held == side} for side in (False, True))

        def left(monomial: Monomial, coefficient: float) -> float:
            taken = outputs.get(monomial.output, 1.0) * math.prod(inputs.get(f, 1.0) for f in monomial.factors)
            return self._rounded(self._rounded(coefficient) / taken)

        paths = [tuple((monomial, left(monomial, c)) for monomial, c in path) for path in paths]
        return Pass(channels, width, tuple(paths), kept_inputs, inputs, outputs)

    def _rounded(self, coefficient: float) -> float:
        """Coefficients that are equal in theory differ in their last bits, and float32 does not keep those anyway."""
        return float(f"{coefficient:.9g}") if self.problem.dtype == "float32" else coefficient

    def _kept_inputs(self, paths: Sequence[Path]) -> tuple[Slot, ...]:
        inputs = {f for monomial, _ in itertools.chain(*paths) for f in monomial.factors if f.operand >= 0}
        return tuple(sorted(f for f in inputs if self.loops and self.problem.addressing[f.operand] in self.fixed))

    def _kept(self, paths: Sequence[Path]) -> int:
        outputs = {monomial.output for monomial, _ in itertools.chain(*paths)}
        sums = sum(self.problem.output_addressing[slot.operand] in self.fixed for slot in outputs)
        return sums + len(self._kept_inputs(paths))

    def _touched(self, term: Term) -> Iterable[tuple[int, Slot]]:
        """Yield the slots that differ between channels, each with its operand's place among inputs and outputs."""
        output, inputs = term[0].output, len(self.problem.input_addressing)
        slots = [(f.operand, f) for f in self.problem.polynomial.read_by(term[0])]
        return [one for one in [*slots, (inputs + output.operand, output)] if one[1].stride]

    def _is_senders(self, operand: int) -> bool:
        return self.problem.addressing[operand] not in self.not_of_senders

    def _of_path(self, term: Term) -> Iterable[object]:
        return [one for one in self._touched(term) if not self._is_senders(one[0])]

    def _of_sender(self, term: Term) -> Iterable[object]:
        return [one for one in self._touched(term) if self._is_senders(one[0])]


def _joined(parts: Sequence[Path], links: Callable[[Term], Iterable[object]]) -> list[list[Path]]:
    """Group the parts that are connected, directly or not, by terms with a link in common."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import, and a CPU never needs it

    sets = DisjointSet(range(len(parts)))
    first: dict[object, int] = {}
    for i, part in enumerate(parts):
        for link in itertools.chain(*map(links, part)):
            sets.merge(first.setdefault(link, i), i)
    return [[parts[i] for i in members] for members in sorted(map(sorted, sets.subsets()))]
