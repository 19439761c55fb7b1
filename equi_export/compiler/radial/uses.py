"""Finding the learned functions of an edge's length, and the kernels that use them."""

import math

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.dependence import On, Rows, dependence_of
from equi_export.compiler.analysis.op_table import Kind, is_call_of, kind_of
from equi_export.compiler.analysis.probe import Probe, agree, along_x, probing_inputs
from equi_export.compiler.graph import EnergyGraph, Use, call_of, row_shape, tensors_of
from equi_export.kernels.registry import lookup
from equi_export.polynomial.form import PER_ROW, Monomial, Polynomial, Slot
from equi_export.polynomial.weights import is_linear_in

aten = torch.ops.aten


def find_radial_functions(graph: EnergyGraph) -> None:
    """Find the uses of each radial function that has a learned layer in it. Other ones are cheap as they are."""
    uses = graph.radial_uses = _confirmed(graph, _find_uses(graph))
    graph.radial_part = graph.extract([use.function for use in uses])


def _find_uses(graph: EnergyGraph) -> list[Use]:
    radial = _radial_nodes(graph)
    learned: set[fx.Node] = set()
    uses: list[Use] = []
    for node in filter(radial.__contains__, graph.nodes):
        if kind_of(node) is Kind.PRODUCT or node.op == "call_module" or learned.intersection(node.all_input_nodes):
            learned.add(node)
        others = [user for user in _value_users(node) if user not in radial]
        if node not in learned or not isinstance(value := node.meta["val"], Tensor) or not value.is_floating_point():
            continue
        for user in list(others):
            if (use := _as_weights(graph, node, user)) and not any(one.layer is user for one in uses):
                uses.append(use)
                others.remove(user)
        if others:
            width = math.prod(value.shape[1:])
            copy = Monomial(width, Slot(0, 0, 1), (Slot(0, 0, 1),))
            uses.append(Use(node, None, Polynomial((width,), (width,), ((copy, 1.0),)), 0))
    return uses


def _as_weights(graph: EnergyGraph, function: fx.Node, user: fx.Node) -> Use | None:
    layer = graph.layer(user)
    if layer is None or not layer.has_kernel:
        return None
    call = call_of(user)
    [operand, *repeats] = [i for i, x in enumerate(call.inputs) if x is function]
    polynomial = lookup(layer.kernel_name)
    fits = not repeats and call.addressing[operand] == PER_ROW and is_linear_in(polynomial, operand)
    return Use(function, user, polynomial, operand) if fits else None


def _radial_nodes(graph: EnergyGraph) -> set[fx.Node]:
    """Return the nodes whose value for an edge depends on its length, and otherwise only on its two elements."""
    radial: set[fx.Node] = set()
    for node in reversed(graph.nodes):
        if node.op.startswith("call") and tensors_of(node):
            dependence = dependence_of(node)
            # A table has a row for each edge, so a node of another shape can only be a step on the way to one.
            fits = all(row_shape(x, graph.inputs[3]) is not None for x in tensors_of(node))
            if dependence.depends_only_on(Rows.EDGE, On.LENGTH | On.ELEMENTS) and On.LENGTH in dependence.on:
                radial.update([node] if fits or radial.issuperset(_value_users(node)) else [])
    return radial


def _value_users(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if not is_call_of(user, aten.sym_size)]


def _confirmed(graph: EnergyGraph, uses: list[Use]) -> list[Use]:
    """A second check: a radial function keeps its values when each edge is turned, and given two atoms of its own."""
    species = torch.arange(graph.count + 7) % graph.count
    _, centres, neighbours, vectors, inside = probing_inputs(species, graph.cutoff)
    ends, apart = torch.cat([species[centres], species[neighbours]]), torch.arange(len(vectors))
    together = Probe(graph.module, species, centres, neighbours, vectors, inside)
    alone = Probe(graph.module, ends, apart, apart + len(apart), along_x(vectors.norm(dim=1)), inside)
    return [use for use in uses if agree(together[use.function], alone[use.function])]
