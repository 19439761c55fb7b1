"""Inputs like those that a package will get, on which the forms of its GPU kernels are timed."""

from __future__ import annotations

from torch import Tensor

from equi_export.compiler.subject import Subject
from equi_export.package import fields
from equi_export.potentials.structures import cluster

# Enough atoms to fill a large GPU, at the density of an oxide or of water.
_ATOMS, _SPACING = 14**3, 2.3
_MOST_ELEMENTS = 3


def typical_inputs(subject: Subject) -> list[Tensor]:
    """Return a cluster for a potential, and the user's example for any other module."""
    if subject.adapter is None:
        return list(subject.signature.tensors.values())
    cutoff, elements = subject.potential.cutoff, subject.potential.elements
    spacing = max(_SPACING, cutoff / 3)  # which limits the edges of a model with a long cutoff
    given = fields.by_name(cluster(_ATOMS, spacing, elements[-_MOST_ELEMENTS:], cutoff))
    order = given["edge_index"][0].argsort(stable=True)  # as a neighbour list has them
    edges = {"edge_index": given["edge_index"][:, order], "edge_vectors": given["edge_vectors"][order]}
    return subject.placed(fields.inputs_from(**{**given, **edges}))
