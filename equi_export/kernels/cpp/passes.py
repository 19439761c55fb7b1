"""Orders of work for a convolution that reads a table. Loads bound its speed, so these orders have the fewest."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from equi_export.kernels.schedule import Problem, Schedule
from equi_export.polynomial.form import PER_ROW, Monomial, Slot, Term
from equi_export.polynomial.weights import SLOPE

# Of 32 registers: the products that a forward pass sums, for one path and for several, which need more other values.
_MOST_OF_A_PATH, _MOST_PRODUCTS = 26, 21
# And the sums over channels of a backward pass.
_MOST_CHANNEL_SUMS = 8

Piece = tuple[Term, ...]
# The operand of a sum that some pieces add to, and a later piece reads. It is never stored.
STAND_IN = -9


class ProductPass(NamedTuple):
    """A forward pass that sums plain products over a block's edges, and mixes them into the outputs afterwards."""

    terms: Piece  # one for each product, whose output is a stand-in
    mixes: dict[Slot, list[tuple[float, Slot]]]  # for each real output, the coefficients and the stand-ins


def product_passes(problem: Problem, plan: Schedule, terms: Sequence[Term]) -> list[ProductPass]:
    """Return a forward kernel's passes, which then load each harmonic and no multiple of one. Empty for any other."""
    if problem.table_addressing == PER_ROW or set(problem.output_addressing) != {plan.group}:
        return []
    paths = [_by_product(path) for path in _paths(problem, terms)]
    if any(len(path) > _MOST_OF_A_PATH for path in paths) or not all(m.output.stride for m, _ in terms):
        return []
    passes: list[dict[tuple[Slot, ...], list[Term]]] = []
    for path in sorted(paths, key=_harmonics, reverse=True):
        if roomy := [one for one in passes if len(one) + len(path) <= _MOST_PRODUCTS]:
            roomy[0].update(path)
        else:
            passes.append(path)
    return [_product_pass(products) for products in passes]


def _by_product(terms: Sequence[Term]) -> dict[tuple[Slot, ...], list[Term]]:
    products = defaultdict(list)
    for term in terms:
        products[term[0].factors].append(term)
    return products


def _harmonics(products: dict[tuple[Slot, ...], list[Term]]) -> list[Slot]:
    return sorted({factor for factor in itertools.chain(*products) if not factor.stride})


def _product_pass(products: dict[tuple[Slot, ...], list[Term]]) -> ProductPass:
    terms, mixes = [], defaultdict(list)
    for number, (factors, users) in enumerate(products.items()):
        terms.append((Monomial(users[0][0].channels, stand_in := Slot(0, number, 1), factors), 1.0))
        for monomial, coefficient in users:
            mixes[monomial.output].append((coefficient, stand_in))
    return ProductPass(tuple(terms), mixes)


def channel_passes(problem: Problem, plan: Schedule, terms: Sequence[Term]) -> list[list[Piece]]:
    """Return a backward kernel's passes over an edge's channels, as pieces. Empty for any other kernel.

    A pass keeps its sums over channels in registers. A piece is one path and one component of the sender, so the
    receiver's values that it loads serve all the gradients at once.
    """
    summed = [k for k in problem.output_addressing if k != PER_ROW]  # the heat flux has several, which share work
    if problem.table_addressing == PER_ROW or plan.group in summed or len(summed) > 1 or not _channel_sums(terms):
        return []
    if any(m.output.stride and m.output.operand in plan.overwritten for m, _ in terms):  # pieces can only add
        return []
    passes: list[list[Piece]] = []
    for path in sorted(_paths(problem, terms), key=lambda path: (_channel_sums(path), len(path))):
        most = max(_MOST_CHANNEL_SUMS, len(_channel_sums(path)))
        if not passes or len(_channel_sums(itertools.chain(*passes[-1], path))) > most:
            passes.append([])
        passes[-1] += _with_slope_last(_by_sender(problem, plan, path))
    return passes


def _with_slope_last(pieces: list[Piece]) -> list[Piece]:
    """Sum what a path's slope multiplies through all its pieces, and multiply once in a further piece."""
    sloped = {(m._replace(factors=(f,))) for piece in pieces for m, _ in piece for f in m.factors if f.operand == SLOPE}
    if len(sloped) != 1 or len(pieces) == 1:
        return pieces
    [last] = sloped
    [slope] = last.factors
    stand_in = slope._replace(operand=STAND_IN)

    def without_slope(m: Monomial) -> Monomial:
        return Monomial(m.channels, stand_in, tuple(f for f in m.factors if f != slope)) if slope in m.factors else m

    summing = [tuple((without_slope(m), c) for m, c in piece) for piece in pieces]
    return [*summing, ((last._replace(factors=(stand_in, slope)), 1.0),)]


def _channel_sums(terms: Iterable[Term]) -> list[Slot]:
    return sorted({monomial.output for monomial, _ in terms if not monomial.output.stride})


def _paths(problem: Problem, terms: Sequence[Term]) -> list[list[Term]]:
    """Group the terms by the last column of the table that they read, which a weight and its slope share."""
    paths, table = defaultdict(list), problem.table_addressing
    for term in terms:
        columns = [slot for slot in problem.polynomial.read_by(term[0]) if problem.addressing[slot.operand] == table]
        paths[max(columns, default=None)].append(term)
    return list(paths.values())


def _by_sender(problem: Problem, plan: Schedule, path: Sequence[Term]) -> list[Piece]:
    pieces, others = defaultdict(list), (PER_ROW, plan.group, problem.table_addressing)
    for term in path:
        read = [slot for slot in problem.polynomial.read_by(term[0]) if problem.addressing[slot.operand] not in others]
        pieces[min(read, default=term[0].output).offset].append(term)
    return [tuple(piece) for _, piece in sorted(pieces.items())]
