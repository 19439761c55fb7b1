"""The one signature of an exported potential, around any family's energy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.assertions import checked_index, declared_in_range, require
from equi_export.nn.evaluator import Evaluator
from equi_export.package import fields
from equi_export.package.errors import ExportError
from equi_export.package.extra_inputs import Input
from equi_export.polynomial.paths import PathSum, Segment
from equi_export.potentials.adapter import Adapter, by_name
from equi_export.torch_private.core import check_sizes

_MAX_ATOMIC_NUMBER = 118
# Where edges past the cutoff are moved to: outside every envelope, and safe in any power.
_BEYOND_CUTOFF = 6.0


class _Energy(torch.nn.Module):
    """The adapter, for species that are numbered among the chosen elements alone."""

    def __init__(self, adapter: Adapter, kept: Sequence[int], outputs: Sequence[str]) -> None:
        super().__init__()
        self.adapter, self.kept, self.outputs = adapter, torch.nn.Buffer(torch.tensor(kept)), ["energies", *outputs]

    def forward(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor, *extras: Tensor
    ) -> list[Tensor]:
        named = {one.name: x for one, x in zip(self.adapter.extra_inputs, extras, strict=True)}
        results = by_name(self.adapter(self.kept[species], centres, neighbours, vectors, inside, **named))
        if not self.adapter.has_energy:
            results["energies"] = vectors.new_zeros(species.shape[0])
        for name in self.outputs:
            if name not in results or not results[name].ndim or results[name].shape[0] != species.shape[0]:
                raise ExportError(f"the adapter's forward must give `{name}`, with a row for each atom")
        return [results[name] for name in self.outputs]


class Potential(torch.nn.Module):
    def __init__(self, adapter: Adapter, elements: Sequence[int], outputs: Sequence[str] = ()) -> None:
        super().__init__()
        kept = [adapter.atomic_numbers.index(number) for number in elements]
        self.energy: torch.nn.Module = _Energy(adapter, kept, outputs)
        self.cutoff, self.elements = adapter.cutoff, list(elements)
        self.extra_inputs, self.extra_outputs = adapter.extra_inputs, list(outputs)
        self.species = torch.nn.Buffer(torch.full((_MAX_ATOMIC_NUMBER + 2,), -1))
        self.species[list(elements)] = torch.arange(len(kept))
        self.reference_energies = torch.nn.Buffer(torch.tensor(adapter.reference_energies, dtype=torch.float64)[kept])
        self.exchanges, self.has_energy = False, adapter.has_energy
        self.accumulate = Evaluator(_forces_and_virials())

    def with_energy(self, energy: torch.nn.Module, exchanges: bool, kind: type[Potential] | None = None) -> Any:
        """Return the same contract around a module that computes the same energies in another way.

        One that `exchanges` features with other ranks computes only as many atoms as `owned` has entries. It takes
        the species of all atoms as a last argument.
        """
        adapter: Any = self.energy.adapter
        twin = (kind or Potential)(adapter, self.elements, self.extra_outputs).to(self.species.device)
        twin.energy, twin.exchanges = energy, exchanges
        return twin

    def forward(
        self, atomic_numbers: Tensor, edge_index: Tensor, edge_vectors: Tensor, owned: Tensor, *extras: Tensor
    ) -> dict[str, Tensor]:
        atoms, computed = atomic_numbers.shape[0], owned.shape[0]
        if not self.exchanges:
            check_sizes(computed == atoms)
        check_sizes(edge_vectors.shape[0] == edge_index.shape[1])
        # The table's last entry is no element, and stands for every number outside it.
        last = _MAX_ATOMIC_NUMBER + 1
        species = self.species[torch.where(atomic_numbers < 0, last, atomic_numbers.clamp(max=last))]
        species = torch.where(require(species >= 0, "atomic_numbers holds an element that the model lacks"), species, 0)
        species = declared_in_range(species, len(self.elements))
        # A slice would make the tracer assume how the two sizes compare.
        own_rows = torch.arange(computed, device=owned.device)
        own_species = declared_in_range(species[own_rows], len(self.elements))
        checked = [_checked(one, x) for one, x in zip(self.extra_inputs, extras, strict=True)]
        bounds = computed + (atoms - computed) * torch.arange(2, device=owned.device)[:, None]
        centres, neighbours = map(declared_in_range, checked_index(edge_index, bounds, "edge_index"), (computed, atoms))

        ghosts = [species] if self.exchanges else []
        with torch.enable_grad():
            vectors, geometry = edge_vectors.detach().requires_grad_(), _geometry(self.extra_inputs, checked)
            own_extras = [geometry.get(one.name, x)[own_rows] for one, x in zip(self.extra_inputs, checked)]
            outside = vectors.detach().square().sum(1) >= self.cutoff**2  # false for NaN, which must show
            moved = torch.where(outside[:, None], self.cutoff + _BEYOND_CUTOFF, vectors)
            energies, *others = self.energy(own_species, centres, neighbours, moved, ~outside, *own_extras, *ghosts)
            energies = torch.where(owned, energies, 0)
            of_geometry = _geometry_gradients(energies, geometry)
            if self.has_energy:
                gradients, derived = self.differentiate(energies, vectors, centres, neighbours, atoms)
            else:
                gradients, derived = torch.zeros_like(edge_vectors), {}

        if gradients.is_cuda:  # Inductor fuses these sums with the last ops on edges
            forces, virials = sum_over_edges(atoms, centres, neighbours, edge_vectors, gradients)
        else:
            rows, ends = dict.fromkeys(range(3), atoms), {0: centres, 1: neighbours, 2: centres}
            pulls, pushes, virials = self.accumulate([gradients, edge_vectors], {}, rows, ends)
            forces, virials = pulls - pushes, virials.unflatten(1, (3, 3))
        forces, virials = _with_geometry(forces, virials, of_geometry)
        energies = energies.detach().double() + torch.where(owned, self.reference_energies[own_species], 0)
        named = {name: y.detach() for name, y in zip(self.extra_outputs, others)} | derived
        return fields.outputs_from(energies=energies, forces=forces, virials=virials, edge_gradients=gradients, **named)

    def differentiate(
        self, energies: Tensor, vectors: Tensor, centres: Tensor, neighbours: Tensor, atoms: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the gradient of each edge's vector, and any further outputs that the backward pass gives."""
        # With `ones_like`, a traced backward pass could not begin before all energies are known.
        ones = torch.ones(energies.shape, dtype=energies.dtype, device=energies.device)
        return torch.autograd.grad(energies, vectors, ones)[0], {}


def _checked(extra: Input, values: Tensor) -> Tensor:
    """Return the values, or harmless ones if the assertion on them fails, since they may become an index."""
    return torch.where(require(extra.allows(values), extra.requirement), values, extra.limits[0] if extra.limits else 0)


def _geometry(inputs: Sequence[Input], values: Sequence[Tensor]) -> dict[str, Tensor]:
    """Return the positions and the cell, if they are inputs, as variables of the energy."""
    return {one.name: x.detach().requires_grad_() for one, x in zip(inputs, values) if one.is_geometry}


def _geometry_gradients(energies: Tensor, geometry: dict[str, Tensor]) -> dict[str, tuple[Tensor, Tensor]]:
    """Return each of the two that the energy depends on, with its gradient."""
    if not geometry or not energies.requires_grad:
        return {}
    ones = torch.ones_like(energies)
    found = torch.autograd.grad(energies, list(geometry.values()), ones, retain_graph=True, allow_unused=True)
    return {name: (x.detach(), dx) for (name, x), dx in zip(geometry.items(), found) if dx is not None}


def _with_geometry(forces: Tensor, virials: Tensor, found: dict[str, tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Add what the energy owes to the positions and the lattice vectors, which a strain moves as it does an edge."""
    for name, pair in found.items():
        vectors, gradients = (x.unflatten(1, (-1, 3)) for x in pair)
        products = (vectors[..., None] * gradients[..., None, :]).sum(1)
        forces, virials = forces - pair[1] if name == "positions" else forces, virials - (products + products.mT) / 2
    return forces, virials


def sum_over_edges(
    atoms: int, centres: Tensor, neighbours: Tensor, vectors: Tensor, gradients: Tensor
) -> tuple[Tensor, Tensor]:
    """Return each atom's force and virial, in plain ops."""
    forces = gradients.new_zeros(atoms, 3).index_add(0, centres, gradients).index_add(0, neighbours, -gradients)
    products = vectors[:, :, None] * gradients[:, None, :]
    return forces, gradients.new_zeros(atoms, 3, 3).index_add(0, centres, -(products + products.mT) / 2)


def _forces_and_virials() -> PathSum:
    """(gradient g, vector r) -> (g, g, minus the symmetric part of r g). A kernel sums these without atomics."""

    def entry(operand: int, offset: int) -> Segment:
        return Segment(operand, offset, "", ())

    paths = [("", 1.0, [entry(0, i)], entry(output, i)) for output in (0, 1) for i in range(3)]
    paths += [
        ("", -0.5, [entry(0, i), entry(1, j)], entry(2, column))
        for i in range(3)
        for j in range(3)
        for column in (3 * i + j, 3 * j + i)
    ]
    return PathSum.build([3, 3], [3, 3, 9], paths)


def source_outputs(
    adapter: Adapter, source: torch.nn.Module, *inputs: Tensor, outputs: Sequence[str] = ()
) -> dict[str, Tensor]:
    """The contract's outputs from the source model and plain torch, sharing no kernel with `Potential`."""
    atomic_numbers, edge_index, edge_vectors, owned, *extras = inputs
    named = {one.name: x for one, x in zip(adapter.extra_inputs, extras, strict=True)}
    species = atomic_numbers.new_tensor([adapter.atomic_numbers.index(z) for z in atomic_numbers.tolist()])
    with torch.enable_grad():
        vectors, geometry = edge_vectors.detach().requires_grad_(), _geometry(adapter.extra_inputs, extras)
        named |= geometry
        inside = vectors.norm(dim=1) < adapter.cutoff
        centres, neighbours = edge_index[:, inside]
        results = by_name(adapter.source_energies(source, species, centres, neighbours, vectors[inside], **named))
        energies = owned * results["energies"] if adapter.has_energy else 0 * vectors.sum().expand(len(owned))
        of_geometry = _geometry_gradients(energies, geometry)
        [gradients] = torch.autograd.grad(energies.sum(), vectors, materialize_grads=True)
    forces, virials = sum_over_edges(len(owned), edge_index[0], edge_index[1], edge_vectors, gradients)
    forces, virials = _with_geometry(forces, virials, of_geometry)
    others = {name: results[name].detach() for name in outputs}
    return fields.outputs_from(
        energies=energies.detach().double(), forces=forces, virials=virials, edge_gradients=gradients, **others
    )
