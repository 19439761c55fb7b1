"""Finding the learned functions of an edge's length, and feeding them to the kernels that use them."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.dependence import On, Rows, dependence_of
from equi_export.compiler.analysis.op_table import Kind, is_call_of, kind_of
from equi_export.compiler.analysis.probe import Probe, agree, along_x, probing_inputs
from equi_export.compiler.graph import GRAPH_INPUTS, EnergyGraph, Target, call_of, row_shape, tensors_of
from equi_export.kernels import ops
from equi_export.kernels.call import Call
from equi_export.kernels.registry import lookup, register
from equi_export.polynomial.form import PER_ROW, Monomial, Polynomial, Slot
from equi_export.polynomial.weights import DEGREE, PACKED_WORDS, ColumnOrder, RadialWeights, is_linear_in

aten = torch.ops.aten


class Use(NamedTuple):
    """A radial function, and the layer that takes it as its weights; None for all of its other users."""

    function: fx.Node
    layer: fx.Node | None
    polynomial: Polynomial
    operand: int

    @property
    def dtype(self) -> torch.dtype:
        return self.function.meta["val"].dtype


def find_uses(graph: EnergyGraph, count: int, cutoff: float) -> list[Use]:
    """Return the uses of each radial function that has a learned layer in it. Other ones are cheap as they are."""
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
    return _confirmed(graph, uses, count, cutoff)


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


def _confirmed(graph: EnergyGraph, uses: list[Use], count: int, cutoff: float) -> list[Use]:
    """A second check: a radial function keeps its values when each edge is turned, and given two atoms of its own."""
    species, centres, neighbours, vectors, inside = probing_inputs(torch.arange(count + 7) % count, cutoff)
    ends, apart = torch.cat([species[centres], species[neighbours]]), torch.arange(len(vectors))
    together = Probe(graph.module, species, centres, neighbours, vectors, inside)
    alone = Probe(graph.module, ends, apart, apart + len(apart), along_x(vectors.norm(dim=1)), inside)
    return [use for use in uses if agree(together[use.function], alone[use.function])]


def column_order(use: Use, target: Target, tabulate: bool) -> ColumnOrder:
    """Return the layout in which a use reads its function's values, or the coefficients of its table."""
    packs = target.backend == "triton" and use.layer is not None and use.dtype == torch.float32
    copies = 1 if not tabulate else PACKED_WORDS if packs else DEGREE + 1
    return ColumnOrder(use.polynomial, use.operand, target.lanes(use.dtype), copies)


def connect(
    graph: EnergyGraph, uses: Sequence[Use], layouts: Sequence[ColumnOrder], source: torch.nn.Module
) -> fx.Node:
    """Feed the uses from `source`, which takes the graph's inputs. Return the node that has each edge's row.

    `source` returns the number that each edge's functions are differentiated by, each edge's row, and for each use
    the two operands of its `RadialWeights`.
    """
    first = next(node for node in graph.nodes if node.op != "placeholder")
    supplied = graph.add(first, source, graph.all_species, *graph.inputs[1:GRAPH_INPUTS])
    numbers, rows, *operands = (graph.add(first, operator.getitem, supplied, i) for i in range(2 + 2 * len(uses)))
    edges = graph.add(first, aten.sym_size.int, rows, 0)
    # Layers first, so that those which remain are a function's other users.
    for i in sorted(range(len(uses)), key=lambda i: uses[i].layer is None):
        use, (weights, extra) = uses[i], operands[2 * i : 2 * i + 2]
        if use.layer is None and graph.target.backend == "triton":
            result = graph.add(use.function, _read_table, numbers, weights, rows)
            shape = [edges, *use.function.meta["val"].shape[1:]]
            graph.replace(use.function, graph.add(use.function, aten.reshape.default, result, shape))
            continue
        call: Any = call_of(use.layer) if use.layer else Call._make(([PER_ROW] * 2, [use.function], [], edges, [edges]))
        radial = RadialWeights(use.polynomial, use.operand, layouts[i])
        # The new index goes first, since a GPU kernel groups its rows by the last.
        inputs, addressing = [*call.inputs, extra], [k + (k >= 0) for k in call.addressing]
        inputs[use.operand], addressing[use.operand] = weights, 0
        addressing.insert(len(call.inputs), PER_ROW if radial.tabulated else 0)
        call = call._replace(addressing=addressing, inputs=inputs, indices=[rows, *call.indices])
        place = use.layer or use.function
        result = graph.add(place, RadialKernel(radial, graph.target), numbers, *call)
        if use.layer is None:
            result = graph.add(place, operator.getitem, result, 0)
            result = graph.add(place, aten.view.default, result, [edges, *place.meta["val"].shape[1:]])
        graph.replace(place, result)
    graph.tidy()
    return rows


def _read_table(places: Tensor, table: Tensor, rows: Tensor) -> Tensor:
    """Read a table with plain ops, which Inductor fuses with the other ops on edges. On a GPU that saves launches."""
    *others, value = (coefficient[rows] for coefficient in table.unflatten(1, (DEGREE + 1, -1)).unbind(1))
    for coefficient in reversed(others):
        value = value * places[:, None].to(table.dtype) + coefficient
    return value


class RadialKernel(torch.nn.Module):
    def __init__(self, radial: RadialWeights, target: Target) -> None:
        super().__init__()
        self.radial, self.backend = radial, target.backend

    def forward(self, numbers: Tensor, *call: Any) -> Sequence[Tensor]:
        return _RadialEvaluation.apply(self, Call(*call)._replace(inputs=[]), numbers, *call[1])


class _RadialEvaluation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: RadialKernel, call: Call, numbers: Tensor, *inputs: Tensor) -> Any:
        ctx.kernel, ctx.call, ctx.route = kernel, call, ops.Route(kernel.backend)
        ctx.save_for_backward(*inputs)
        return tuple(ops.evaluate(ctx.route, register(kernel.radial.forward()), call._replace(inputs=list(inputs))))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        inputs, call = ctx.saved_tensors, ctx.call
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed]
        backward = Call(
            [*call.addressing, *(call.addressing[i] for i in wanted), PER_ROW],
            [*inputs, *cotangents],
            call.indices,
            call.rows,
            [*(inputs[i].shape[0] for i in wanted), call.rows],
        )
        *gradients, of_numbers = ops.evaluate(ctx.route, register(ctx.kernel.radial.backward(wanted)), backward)
        found = dict(zip(wanted, gradients))
        return None, None, of_numbers[:, 0], *map(found.get, range(len(inputs)))
