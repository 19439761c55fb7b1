"""Settling how far a potential reaches, on which batches and LAMMPS's ghost shell rely."""

from __future__ import annotations

from typing import TYPE_CHECKING

import torch

from equi_export.compiler.analysis.dependence import dependence_of
from equi_export.compiler.analysis.op_table import is_call_of
from equi_export.compiler.analysis.walk import dependence_of_results
from equi_export.compiler.graph import GRAPH_INPUTS, EnergyGraph
from equi_export.compiler.log import warn
from equi_export.package import fields
from equi_export.package.manifest import Manifest
from equi_export.potentials.structures import chain

if TYPE_CHECKING:
    from equi_export.compiler.subjects.potential import PotentialSubject

_NOT_LOCAL = "The package is marked as not local: each structure gets a call of its own, and LAMMPS refuses it."


def settle_reach(graph: EnergyGraph, subject: PotentialSubject) -> Manifest:
    """Take the reach from the analysis of the graph. Where that leaves it open, test what the adapter claims."""
    _mark_use_of_geometry(graph)
    energies = dependence_of_results(graph)
    claim, derived = subject.adapter.layers, max(energies.hops, 1)
    layers = max(claim, derived)
    if energies.mixed_by or not subject.adapter.local:
        if subject.adapter.local:
            warn(f"found that every atom can affect every other, through {energies.mixed_by}. {_NOT_LOCAL}")
        return {"layers": layers, "local": False}
    if derived > claim:
        warn(
            f"found that the model needs {derived} layers of edges, where its adapter says {claim}. It takes {derived}."
        )
    if energies.is_followed:
        return {"layers": derived, "local": True}
    obstacle, local = energies.unknown or "a use of the atoms' numbers as values", _stays_within(layers, subject)
    passed = f"A test on a chain of atoms bears out layers={layers}."
    failed = f"It is not within layers={layers}. {_NOT_LOCAL}"
    warn(f"cannot follow the model's reach through {obstacle}. {passed if local else failed}")
    return {"layers": layers, "local": local}


def _mark_use_of_geometry(graph: EnergyGraph) -> None:
    """A simulator that splits a structure gives a package edges alone, so an energy that reads more is not local."""
    [output] = graph.module.graph.find_nodes(op="output")
    energies = output.all_input_nodes[0]
    needed = {energies}
    for node in reversed(graph.nodes):
        if node in needed and not is_call_of(node, torch.ops.aten.sym_size):
            needed.update(node.all_input_nodes)
    for extra in (node.meta["extra"] for node in graph.inputs[GRAPH_INPUTS:] if node in needed):
        if extra.is_geometry:
            energies.meta["dependence"] = dependence_of(energies).mixed(f"an energy that depends on `{extra.name}`")


def _stays_within(layers: int, subject: PotentialSubject) -> bool:
    """Whether the first atom of a chain feels nothing of what LAMMPS would leave out of its graph."""
    potential = subject.module
    whole, needed = (chain(potential.elements, potential.cutoff, length) for length in (layers + 4, layers))
    of_whole, of_needed = (subject.reference(*subject.placed(graph)) for graph in (whole, needed))
    beyond = fields.by_name(whole)["edge_index"][0] >= layers
    energies = [outputs["energies"][0].cpu() for outputs in (of_whole, of_needed)]
    same = torch.isclose(energies[0], energies[1], rtol=100 * torch.finfo(subject.precision).eps, atol=0)
    return bool(same) and not of_whole["edge_gradients"].cpu()[beyond].any()
