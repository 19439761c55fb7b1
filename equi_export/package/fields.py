"""The inputs and outputs of a potential's package. Only this module knows their order."""

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ATOMS, EDGES = "N", "E"
CENTROID_VIRIALS = "centroid_virials"  # the last output of a package's model for the heat flux
Inputs = tuple[Tensor, ...]  # one for each of INPUTS, and then any extra ones, which have a row for each atom


class Field(NamedTuple):
    name: str
    shape: tuple[int | str, ...]  # with ATOMS or EDGES for the axis that has a row for each
    dtype: torch.dtype | None = None  # None: the package's float type
    without_ghosts: bool = False  # a host that exchanges features gives rows for its own atoms alone

    @property
    def axis(self) -> int:
        return next(axis for axis, size in enumerate(self.shape) if isinstance(size, str))

    @property
    def rows(self) -> str:
        return str(self.shape[self.axis])

    def filled(self, value: float, counts: Mapping[str, int]) -> Tensor:
        shape = [counts[size] if isinstance(size, str) else size for size in self.shape]
        return torch.full(shape, value, dtype=self.dtype or torch.float64, device="cpu")


INPUTS = (
    Field("atomic_numbers", (ATOMS,), torch.int64),
    Field("edge_index", (2, EDGES), torch.int64),
    Field("edge_vectors", (EDGES, 3)),
    Field("owned", (ATOMS,), torch.bool, without_ghosts=True),
)
OUTPUTS = (
    Field("energies", (ATOMS,), torch.float64),
    Field("forces", (ATOMS, 3)),
    Field("virials", (ATOMS, 3, 3)),
    Field("edge_gradients", (EDGES, 3)),
)


def inputs_from(
    *extras: Tensor, atomic_numbers: Tensor, edge_index: Tensor, edge_vectors: Tensor, owned: Tensor | None = None
) -> Inputs:
    """Return a package's arguments in their order. By default every atom is owned."""
    owned = torch.ones_like(atomic_numbers, dtype=torch.bool) if owned is None else owned
    return atomic_numbers, edge_index, edge_vectors, owned, *extras


def outputs_from(**given: Tensor) -> dict[str, Tensor]:
    """Return a package's results in their order. Extra ones come last, and have a row for each atom."""
    return {**{field.name: given[field.name] for field in OUTPUTS}, **given}


def by_name(inputs: Sequence[Tensor]) -> dict[str, Tensor]:
    return {field.name: x for field, x in zip(INPUTS, inputs)}


def extras_of(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return inputs[len(INPUTS) :]


def counts_of(inputs: Sequence[Tensor]) -> dict[str, int]:
    """Return the numbers of ATOMS and of EDGES."""
    return {field.rows: x.shape[field.axis] for field, x in zip(INPUTS, inputs)}


def joined(graphs: Sequence[Inputs]) -> Inputs:
    """Return the inputs of several structures as those of one larger graph."""
    if len(graphs) == 1:
        return graphs[0]
    numbers, edge_indices, *others = zip(*graphs)
    starts = itertools.accumulate(map(len, numbers), initial=0)
    edge_index = torch.cat([edges + start for edges, start in zip(edge_indices, starts)], 1)
    return torch.cat(numbers), edge_index, *map(torch.cat, others)
