"""What a value in a potential's energy stands for and depends on, and how that passes along the edges."""

from __future__ import annotations

import dataclasses
import enum
import functools
import operator
from collections.abc import Sequence

from torch import fx


class Rows(enum.Enum):
    """What a tensor's one axis of free size counts."""

    NONE = enum.auto()
    ATOM = enum.auto()
    EDGE = enum.auto()
    OTHER = enum.auto()  # several free axes, or one of another size


class On(enum.Flag):
    NOTHING = 0
    ELEMENTS = enum.auto()  # of the row's atom, or of the two ends of the row's edge
    LENGTH = enum.auto()  # of the row's edge
    DIRECTION = enum.auto()
    NUMBERING = enum.auto()  # where atoms or edges stand in their lists
    OTHER_ROWS = enum.auto()
    EXTRA_INPUTS = enum.auto()  # such as the total charge
    CHECK = enum.auto()  # an assertion, which holds in every call that returns
    EVERYTHING = ELEMENTS | LENGTH | DIRECTION | NUMBERING | OTHER_ROWS | EXTRA_INPUTS | CHECK


class Pointee(enum.Enum):
    """What an entry of an index points to."""

    OWN_ROW = enum.auto()
    CENTRE = enum.auto()
    NEIGHBOUR = enum.auto()


@dataclasses.dataclass(frozen=True)
class Dependence:
    rows: Rows = Rows.NONE
    # After a reshape, the free axis may run over [packing[0], rows, packing[1]].
    packing: tuple[int, int] = (1, 1)
    on: On = On.NOTHING
    # How many hops of edges it needs around the row's atom or the edge's centre, and around the edge's neighbour.
    hops: int = 0
    neighbour_hops: int = 0
    mixed_by: str | None = None  # what lets all rows affect it, however far apart they are
    unknown: str | None = None  # an op on the way to it that the analysis cannot follow
    targets: frozenset[Pointee] = frozenset()  # if it is an index of atoms or of its own rows
    degree: int | None = 0  # if it is a polynomial in the row's edge vector, with constant coefficients

    @property
    def is_followed(self) -> bool:
        """Whether the analysis knows every way by which other atoms affect it."""
        return not (self.mixed_by or self.unknown or On.NUMBERING in self.on)

    def depends_only_on(self, rows: Rows, on: On) -> bool:
        return self.rows is rows and self.on in on

    def but(self, **changes: object) -> Dependence:
        return dataclasses.replace(self, **changes)  # type: ignore[arg-type]

    def mixed(self, cause: str) -> Dependence:
        return self.but(on=On.EVERYTHING, mixed_by=self.mixed_by or cause, targets=frozenset(), degree=None)

    def through_unknown(self, op: str) -> Dependence:
        return self.but(on=On.EVERYTHING, unknown=self.unknown or op, targets=frozenset(), degree=None)


def dependence_of(node: fx.Node) -> Dependence:
    """Return what the analysis found for a node. Constants that were added since depend on nothing."""
    return node.meta["dependence"] if node.op != "get_attr" else Dependence()


def union(parts: Sequence[Dependence], rows: Rows, packing: tuple[int, int]) -> Dependence:
    """Return the dependence of a value whose rows are computed from the same rows of all `parts`."""
    on = functools.reduce(operator.or_, (part.on for part in parts), On.NOTHING)
    return Dependence(
        rows,
        packing,
        on,
        max((part.hops for part in parts), default=0),
        max((part.neighbour_hops for part in parts), default=0),
        next(filter(None, (part.mixed_by for part in parts)), None),
        next(filter(None, (part.unknown for part in parts)), None),
        degree=None if on else 0,
    )


def _is_edge_end(index: Dependence) -> bool:
    return bool(index.targets) and Pointee.OWN_ROW not in index.targets


def _without_numbering(index: Dependence) -> Dependence:
    """Atoms' numbers only say where to read or write, so renumbering them changes no value."""
    return index.but(on=index.on & ~On.NUMBERING)


def gathered(source: Dependence, index: Dependence, op: str) -> Dependence:
    """Return the dependence of the rows of `source` that `index` picks."""
    result = union([source, _without_numbering(index)], index.rows, index.packing)
    if source.packing == (1, 1) and index.targets == {Pointee.OWN_ROW} and source.rows is index.rows:
        return result
    if source.packing == (1, 1) and _is_edge_end(index) and source.rows is Rows.ATOM:
        hops = [source.hops * (end in index.targets) for end in (Pointee.CENTRE, Pointee.NEIGHBOUR)]
        return result.but(hops=hops[0], neighbour_hops=hops[1])
    return result.through_unknown(op)


def scattered(values: Dependence, index: Dependence, rows: Rows, op: str) -> Dependence:
    """Return the dependence of the `rows` into which `index` sends `values`."""
    result = union([values, _without_numbering(index)], rows, (1, 1))
    if (values.rows, values.packing) in ((index.rows, index.packing), (Rows.NONE, (1, 1))):
        if index.targets == {Pointee.OWN_ROW} and rows is index.rows:
            return result
        if _is_edge_end(index) and rows is Rows.ATOM:
            # An edge belongs to its centre. So one that ends on an atom is among the edges a hop further out.
            hops = {
                Pointee.CENTRE: max(values.hops, values.neighbour_hops + 1),
                Pointee.NEIGHBOUR: max(values.neighbour_hops, max(values.hops, 1) + 1),
            }
            reach = max(hops[end] for end in index.targets)
            return result.but(on=result.on | On.OTHER_ROWS, hops=reach, neighbour_hops=0, degree=None)
    return result.through_unknown(op).but(hops=max(result.hops, result.neighbour_hops), neighbour_hops=0)
