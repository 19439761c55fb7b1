"""Made-up structures on which a potential is traced and verified. They are in float64, on the CPU."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from equi_export.package import fields
from equi_export.package.fields import Inputs

CLOSEST_PAIRS, OVERLAPPING_PAIRS = "on pairs from 0.25 Å", "on pairs from 0.1 Å"


def _graph(numbers: Tensor, positions: Tensor, edge_index: Tensor, **others: Tensor) -> Inputs:
    vectors = positions[edge_index[1]] - positions[edge_index[0]]
    return fields.inputs_from(atomic_numbers=numbers, edge_index=edge_index, edge_vectors=vectors, **others)


def _shuffled(elements: Sequence[int], count: int, generator: torch.Generator) -> Tensor:
    """Return `count` atomic numbers, among which every element occurs if there is room."""
    order = torch.randperm(max(count, len(elements)), generator=generator)[:count]
    return torch.tensor(elements)[order % len(elements)]


def cluster(atoms: int, spacing: float, elements: Sequence[int], reach: float) -> Inputs:
    """Return a rattled cubic cluster, with every fourth atom a ghost and its edges shuffled."""
    generator = torch.Generator().manual_seed(atoms)
    with torch.device("cpu"):
        side = torch.arange(math.ceil(atoms ** (1 / 3)), dtype=torch.float64)
        sites = torch.cartesian_prod(side, side, side)[:atoms]
        positions = spacing * (sites + 0.2 * torch.rand(atoms, 3, generator=generator, dtype=torch.float64))
        pairs = ((torch.cdist(positions, positions) < reach) & ~torch.eye(atoms, dtype=torch.bool)).nonzero()
        edge_index = pairs[torch.randperm(len(pairs), generator=generator)].T.contiguous()
        return _graph(_shuffled(elements, atoms, generator), positions, edge_index, owned=torch.arange(atoms) % 4 != 3)


def _pairs(numbers: Tensor, shortest: float, longest: float) -> Inputs:
    """Return pairs of successive atoms, in random directions and at evenly spread distances."""
    count, generator = len(numbers) // 2, torch.Generator().manual_seed(0)
    directions = torch.nn.functional.normalize(torch.randn(count, 3, generator=generator, dtype=torch.float64))
    ends = directions * torch.linspace(shortest, longest, count, dtype=torch.float64)[:, None]
    atoms = torch.arange(2 * count)
    return _graph(numbers, torch.stack([0 * ends, ends], 1).flatten(0, 1), torch.stack([atoms, atoms ^ 1]))


def overlapping_pairs(elements: Sequence[int]) -> Inputs:
    """Return pairs like those that a line search or a random insertion may try."""
    with torch.device("cpu"):
        return _pairs(_shuffled(elements, 6, torch.Generator().manual_seed(0)), 0.1, 0.2)


def lone_atoms(elements: Sequence[int]) -> Inputs:
    with torch.device("cpu"):
        return _graph(
            torch.tensor(elements), torch.zeros(1, 3, dtype=torch.float64), torch.zeros(2, 0, dtype=torch.int64)
        )


def chain(elements: Sequence[int], cutoff: float, length: int) -> Inputs:
    """Return a helix whose first atom is owned, with the edges of its first `length` atoms to those beside them."""
    with torch.device("cpu"):
        atoms = torch.arange(length + 1)
        turns = 1.3 * atoms.double()
        positions = _spacing(cutoff) * torch.stack([0.4 * turns.cos(), 0.4 * turns.sin(), 0.5 * turns], 1)
        edge_index = torch.cat([torch.stack([atoms[:-1], atoms[1:]]), torch.stack([atoms[1:-1], atoms[:-2]])], 1)
        numbers = torch.tensor(elements)[atoms // 3 % len(elements)]  # so that the composition changes with the length
        return _graph(numbers, positions, edge_index, owned=atoms == 0)


def _spacing(cutoff: float) -> float:
    return min(2.4, 0.6 * cutoff)


def tracing_graph(device: torch.device) -> Inputs:
    """Only its sizes matter: the compiler tunes its loops for them."""
    atoms, edges = (2003, 148_001) if device.type == "cuda" else (211, 9001)
    return tuple(field.filled(0, {fields.ATOMS: atoms, fields.EDGES: edges}) for field in fields.INPUTS)


def small_molecule(elements: Sequence[int], cutoff: float) -> Inputs:
    """Return the structure of a package's known answer."""
    return cluster(5, 0.8 * _spacing(cutoff), elements, cutoff)


def verification_graphs(elements: Sequence[int], cutoff: float) -> dict[str, Inputs]:
    """Return structures by their descriptions. The first sets the usual size of each output.

    Pairs are in bands of distance, so that the large forces of close ones do not hide errors in the others.
    """
    spacing, generator = _spacing(cutoff), torch.Generator().manual_seed(0)
    pair = fields.by_name(cluster(2, 0.7 * spacing, elements, cutoff))
    one_edge = {**pair, "edge_index": pair["edge_index"][:, :1], "edge_vectors": pair["edge_vectors"][:1]}
    with torch.device("cpu"):
        return {
            "on a cluster of every element": cluster(max(len(elements), 23), spacing, elements, 1.15 * cutoff),
            "on a dense cluster": cluster(6, 0.45 * spacing, elements, cutoff),
            "on a cluster of one element": cluster(4, 0.8 * spacing, elements[-1:], cutoff),
            "on each element next to itself": _pairs(
                torch.tensor(elements).repeat_interleave(2), 0.9 * spacing, spacing
            ),
            "on pairs out to the cutoff": _pairs(_shuffled(elements, 80, generator), 0.6 * spacing, 1.01 * cutoff),
            "on close pairs": _pairs(_shuffled(elements, 16, generator), 0.3 * spacing, 0.6 * spacing),
            CLOSEST_PAIRS: _pairs(_shuffled(elements, 8, generator), 0.25, 0.3 * spacing),
            "on one edge": fields.inputs_from(**one_edge),
            "on lone atoms": lone_atoms(elements),
        }
