"""Making each hop of a message report to `Hops`, for the heat flux. `potentials/flux.py` has the method."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis import op_table
from equi_export.compiler.analysis.op_table import Kind
from equi_export.compiler.flux.ways import ways_to_centres
from equi_export.compiler.graph import EnergyGraph
from equi_export.compiler.radial.feeding import RadialKernel
from equi_export.kernels import aten, ops
from equi_export.kernels.call import Call
from equi_export.kernels.registry import register
from equi_export.nn.evaluator import Evaluator
from equi_export.polynomial.form import PER_ROW, Polynomial
from equi_export.polynomial.moments import with_moments
from equi_export.potentials.flux import Hops

# For each index that reaches neighbours, by its place in a `Call`: the vectors from its atoms to their edges' centres.
Ways = Mapping[int, Tensor]


def mark_hops(graph: EnergyGraph, hops: Hops) -> None:
    """This comes after all other passes over the energy, which do not know its nodes."""
    for node in graph.nodes:
        if op_table.kind_of(node) in (Kind.GATHER, Kind.SCATTER):
            _mark_op(graph, node, hops)
        elif node.op == "call_module" and (marked := _marked_layer(graph, node, hops)) is not None:
            call: Any = Call._make(node.args[-len(Call._fields) :])
            found = {k: ways_to_centres(graph, node, index) for k, index in enumerate(call.indices)}
            ways = {k: vectors for k, vectors in found.items() if vectors is not None}
            if ways:
                graph.replace(node, graph.add(node, marked, ways, node.args[: -len(call)], *call))
    graph.tidy()


def _mark_op(graph: EnergyGraph, node: Any, hops: Hops) -> None:
    given = op_table.arguments_of(node)
    indices: Any = given.get("index", given.get("indices"))
    listed = [indices] if isinstance(indices, fx.Node) else indices
    for position, index in enumerate(listed):
        if index is None or (ways := ways_to_centres(graph, node, index)) is None:
            continue
        # The index's axes stand where the indexed axis stood, unless it has the whole shape of the values.
        is_whole = node.target.overloadpacket.__name__.startswith(("gather", "scatter"))
        axis = 0 if is_whole else given.get("dim", sum(one is None for one in listed[:position]))
        if op_table.kind_of(node) is Kind.GATHER:
            users = list(node.users)
            marked = graph.add(node.next, _Mark(hops, axis, 1), node, ways)
            for user in users:
                user.replace_input_with(node, marked)
        elif isinstance(values := given.get("source", given.get("src", given.get("values"))), fx.Node):
            last = max(i for i, argument in enumerate(node.args) if argument is values)
            node.update_arg(last, graph.add(node, _Mark(hops, axis, -1), values, ways))


class _Mark(torch.nn.Module):
    def __init__(self, hops: Hops, axis: int, sign: int) -> None:
        super().__init__()
        self.hops, self.axis, self.sign = hops, axis, sign

    def forward(self, value: Tensor, ways: Tensor) -> Tensor:
        return self.hops.mark(value, self.sign * ways[(None,) * (self.axis % value.ndim)])


def _marked_layer(graph: EnergyGraph, node: fx.Node, hops: Hops) -> torch.nn.Module | None:
    called, backend = graph.module.get_submodule(str(node.target)), graph.target.backend
    if isinstance(called, RadialKernel):
        return _MarkedKernel(called.radial.forward(), called.radial.backward, backend, hops)
    if (polynomial := graph.polynomial(node)) is not None and backend != "aten":
        backward = functools.partial(polynomial.backward, given=range(len(polynomial.output_sizes)))
        return _MarkedKernel(polynomial, backward, backend, hops)
    return None if (layer := graph.layer(node)) is None else _MarkedLayer(layer, hops)


class _MarkedLayer(torch.nn.Module):
    """A layer with no kernel gathers and sums in plain ops."""

    def __init__(self, evaluator: Evaluator, hops: Hops) -> None:
        super().__init__()
        self.evaluator, self.hops = evaluator, hops

    def forward(self, ways: Ways, _: object, *arguments: Any) -> list[Tensor]:
        call, mark = Call(*arguments), self.hops.mark
        reads, writes = call.addressing[: len(call.inputs)], call.addressing[len(call.inputs) :]
        inputs = [mark(x, ways[k]) if k in ways else x for x, k in zip(aten.gather_rows(call), reads)]
        addressing = [*(min(k, PER_ROW) for k in reads), *[PER_ROW] * len(writes)]
        of_edges = Call(addressing, inputs, [], call.rows, [call.rows] * len(writes))
        values = self.evaluator.evaluate(of_edges, inputs[0].dtype)
        return aten.scatter_rows(call, [mark(y, -ways[k]) if k in ways else y for y, k in zip(values, writes)])


class _MarkedKernel(torch.nn.Module):
    """Its ordinary backward pass also sums what its hops add, so that no message is stored for each edge."""

    def __init__(
        self, polynomial: Polynomial, backward: Callable[[list[int]], Polynomial], backend: str, hops: Hops
    ) -> None:
        super().__init__()
        self.polynomial, self.backward, self.backend, self.hops = polynomial, backward, backend, hops

    def forward(self, ways: Ways, numbers: Sequence[Tensor], *call: Any) -> Sequence[Tensor]:
        """`numbers` is empty, or has those that a `RadialKernel` is differentiated by."""
        return _Evaluation.apply(self, ways, Call(*call)._replace(inputs=[]), *call[1], *(x[:, None] for x in numbers))


class _Evaluation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, kernel: _MarkedKernel, ways: Ways, call: Call, *tensors: Tensor) -> Any:
        ctx.kernel, ctx.ways, ctx.call, ctx.route = kernel, ways, call, ops.Route(kernel.backend)
        ctx.save_for_backward(*tensors)
        inputs = list(tensors[: len(kernel.polynomial.input_sizes)])
        return tuple(ops.evaluate(ctx.route, register(kernel.polynomial), call._replace(inputs=inputs)))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        kernel, call, tensors = ctx.kernel, ctx.call, ctx.saved_tensors
        count = len(kernel.polynomial.input_sizes)
        wanted = [i for i, needed in enumerate(ctx.needs_input_grad[3:]) if needed or i >= count]
        polynomial, inputs = kernel.backward([i for i in wanted if i < count]), [*tensors[:count], *cotangents]
        reads, writes = list(call.addressing), [call.addressing[i] if i < count else PER_ROW for i in wanted]
        moved: list[int] = []
        if kernel.hops.sources is not None and (used := sorted(ctx.ways.keys() & {*writes, *reads[count:]})):
            of_gradients = {i: used.index(k) for i, k in enumerate(writes) if k in used}
            of_cotangents = {i: used.index(k) for i, k in enumerate(reads) if k in used and i >= count}
            polynomial, moved = with_moments(polynomial, of_gradients, of_cotangents)
            inputs += [ctx.ways[k].to(inputs[0].dtype) for k in used]
            reads += [PER_ROW] * len(used)
        outputs = [*range(len(wanted)), *(i for i in moved for _ in range(3))]
        rows = [tensors[wanted[i]].shape[0] for i in outputs]
        backward = Call([*reads, *(writes[i] for i in outputs)], inputs, call.indices, call.rows, rows)
        results = ops.evaluate(ctx.route, register(polynomial), backward)
        for start, i in zip(range(len(wanted), len(results), 3), moved):
            kernel.hops.sources.append((tensors[wanted[i]], results[start : start + 3]))
        return None, None, None, *map(dict(zip(wanted, results)).get, range(len(tensors)))
