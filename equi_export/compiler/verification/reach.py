"""Settling how far a potential reaches, on which batches and LAMMPS's ghost shell rely."""

from __future__ import annotations

import warnings
from typing import NamedTuple

import torch

from equi_export.compiler.analysis.dependence import Dependence
from equi_export.compiler.subject import Subject
from equi_export.package import fields
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.structures import chain


class Reach(NamedTuple):
    layers: int
    local: bool


def settle_reach(energies: Dependence, subject: Subject, adapter: Adapter) -> Reach:
    """Take the reach from what the analysis found for the `energies`, and from the adapter where that is open."""
    consequence = "The package is marked as not local: each structure gets a call of its own, and LAMMPS refuses it"
    claim, derived = adapter.layers, max(energies.hops, 1)
    if energies.mixed_by:
        _warn(f"found that every atom can affect every other, through {energies.mixed_by}. {consequence}")
        return Reach(max(claim, derived), False)
    if derived > claim:
        _warn(
            f"found that the model needs {derived} layers of edges, where its adapter says {claim}. It takes {derived}"
        )
    if energies.is_followed:
        return Reach(derived, True)
    layers, obstacle = max(claim, derived), energies.unknown or "a use of the atoms' numbers as values"
    local = _stays_within(layers, subject)
    outcome = f"A test on a chain of atoms bears out layers={layers}" if local else f"It is not within layers={layers}"
    _warn(f"cannot follow the model's reach through {obstacle}. {outcome}" + f". {consequence}" * (not local))
    return Reach(layers, local)


def _warn(message: str) -> None:
    warnings.warn(f"equi_export.export {message}.", stacklevel=5)


def _stays_within(layers: int, subject: Subject) -> bool:
    """Whether the first atom of a chain feels nothing of what LAMMPS would leave out of its graph."""
    potential = subject.potential
    whole, needed = (chain(potential.elements, potential.cutoff, length) for length in (layers + 4, layers))
    of_whole, of_needed = (subject.reference(*subject.placed(graph)) for graph in (whole, needed))
    beyond = fields.by_name(whole)["edge_index"][0] >= layers
    energies = [outputs["energies"][0].cpu() for outputs in (of_whole, of_needed)]
    same = torch.isclose(energies[0], energies[1], rtol=100 * torch.finfo(subject.precision).eps, atol=0)
    return bool(same) and not of_whole["edge_gradients"].cpu()[beyond].any()
