"""The order of a kernel's work, shared by the dialects.

Rows are grouped by one index. A group's rows all add to the same row of the outputs behind that
index, so those sums are held in registers, a pass at a time, and written once.
"""

import itertools
from collections import Counter
from typing import NamedTuple

from equi_export.polynomial.flatten import check_size
from equi_export.polynomial.form import PER_ROW, SHARED, Polynomial, Slot, Term


class Problem(NamedTuple):
    """All that a kernel is specialised on."""

    polynomial: Polynomial
    addressing: tuple[int, ...]
    dtype: str  # "float32" or "float64"

    @property
    def input_addressing(self) -> tuple[int, ...]:
        return self.addressing[: len(self.polynomial.input_sizes)]

    @property
    def output_addressing(self) -> tuple[int, ...]:
        return self.addressing[len(self.polynomial.input_sizes) :]

    @property
    def sizes(self) -> tuple[int, ...]:
        return (*self.polynomial.input_sizes, *self.polynomial.output_sizes)

    @property
    def work(self) -> int:
        """The multiply-adds for one row."""
        return sum(monomial.channels for monomial, _ in self.polynomial.terms)

    @property
    def itemsize(self) -> int:
        return 4 if self.dtype == "float32" else 8

    @property
    def indices(self) -> list[int]:
        return sorted({k for k in self.addressing if k >= 0})

    @property
    def convolves(self) -> bool:
        """Whether it has several indices, as a convolution has. A contraction has one, for the elements."""
        return len(self.indices) > 1

    @property
    def table_addressing(self) -> int:
        """The index that picks each row of a convolution's table, or PER_ROW if it has none."""
        defined = self.polynomial.definitions
        read = {f.operand for _, products in defined for factors in products for f in factors if f.operand >= 0}
        widest = max(sorted(read), key=self.polynomial.input_sizes.__getitem__, default=None)
        return self.addressing[widest] if widest is not None and self.convolves else PER_ROW


class Pass(NamedTuple):
    """One loop over a group's rows."""

    held: tuple[Slot, ...]
    terms: tuple[Term, ...]


class Schedule(NamedTuple):
    group: int  # the addressing that rows are grouped by; PER_ROW if they are not
    passes: dict[int, tuple[Pass, ...]]  # by channel count
    overwritten: frozenset[int]  # per-row outputs whose every column is written exactly once


def schedule(problem: Problem, registers: int) -> Schedule:
    """`registers` is how many sums a pass may hold."""
    polynomial = problem.polynomial
    check_size(len(polynomial.terms))
    group = heaviest_addressing(problem)
    held = {i for i, k in enumerate(problem.output_addressing) if k == group != PER_ROW}
    passes = {
        channels: split_by_sums(tuple(terms), held, registers)
        for channels, terms in itertools.groupby(polynomial.terms, key=lambda term: term[0].channels)
    }
    per_row = [i for i, k in enumerate(problem.output_addressing) if k == PER_ROW]
    return Schedule(group, passes, frozenset(i for i in per_row if _written_once(polynomial, i)))


def heaviest_addressing(problem: Problem) -> int:
    """The index with the most data behind it: grouping by it keeps that data in cache or registers."""
    if problem.table_addressing >= 0:  # its last index has the receivers, so all its derivatives can share their tiles
        return max(problem.indices)
    weight: Counter[int] = Counter()
    read = {operand for operand, _ in problem.polynomial.dependencies}
    for i, (k, size) in enumerate(zip(problem.input_addressing, problem.polynomial.input_sizes)):
        if k not in (PER_ROW, SHARED) and i in read:
            weight[k] += size
    # Alike outputs count once. For the heat flux a convolution has four, and is best grouped as it is with one.
    for k, size in dict.fromkeys(zip(problem.output_addressing, problem.polynomial.output_sizes)):
        if k != PER_ROW:
            weight[k] += 2 * size
    return max(weight, key=weight.__getitem__, default=PER_ROW)


def split_by_sums(terms: tuple[Term, ...], held: set[int], registers: int) -> tuple[Pass, ...]:
    """Return passes that each write at most `registers` slots of the `held` outputs."""
    slots = sorted({m.output for m, _ in terms if m.output.operand in held})
    if len(slots) <= registers:
        return (Pass(tuple(slots), terms),)
    count = -(-len(slots) // registers)
    shares = [slots[i * len(slots) // count : (i + 1) * len(slots) // count] for i in range(count)]
    passes = [Pass(tuple(share), tuple(t for t in terms if t[0].output in share)) for share in shares]
    rest = tuple(term for term in terms if term[0].output.operand not in held)
    return (*passes, Pass((), rest)) if rest else tuple(passes)


def _written_once(polynomial: Polynomial, output: int) -> bool:
    writes = {(m.channels, m.output) for m, _ in polynomial.terms if m.output.operand == output}
    columns = [
        slot.offset + u * slot.stride for channels, slot in writes for u in range(channels if slot.stride else 1)
    ]
    return sorted(columns) == list(range(polynomial.output_sizes[output]))
