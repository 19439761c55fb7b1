"""Feeding shared or tabulated radial functions to the kernels that use them."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.graph import GRAPH_INPUTS, EnergyGraph, Target, call_of
from equi_export.kernels import ops
from equi_export.kernels.call import Call
from equi_export.kernels.registry import register
from equi_export.polynomial.form import PER_ROW
from equi_export.polynomial.weights import DEGREE, PACKED_WORDS, ColumnOrder, RadialWeights

aten = torch.ops.aten


def column_orders(graph: EnergyGraph, tabulate: bool) -> list[ColumnOrder]:
    """Return the layout in which each use reads its function's values, or the coefficients of its table."""
    orders = []
    for use in graph.radial_uses:
        packs = graph.target.backend == "triton" and use.layer is not None and use.dtype == torch.float32
        copies = 1 if not tabulate else PACKED_WORDS if packs else DEGREE + 1
        orders.append(ColumnOrder(use.polynomial, use.operand, graph.target.lanes(use.dtype), copies))
    return orders


def connect(graph: EnergyGraph, layouts: Sequence[ColumnOrder], source: torch.nn.Module) -> fx.Node:
    """Feed the radial uses from `source`, which takes the graph's inputs. Return the node that has each edge's row.

    `source` returns the number that each edge's functions are differentiated by, each edge's row, and for each use
    the two operands of its `RadialWeights`.
    """
    uses = graph.radial_uses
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
