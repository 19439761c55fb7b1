"""Handing a kernel the indices of the gathers before it and of the sums after it, so that no edge's message exists.

Changes of layout, constant factors and other linear ops may stand in between. Those then run on the atoms' rows.
"""

import operator
from collections.abc import Collection
from typing import Any

import torch
from torch import fx

from equi_export.compiler.analysis.op_table import MOVES, is_call_of, kind_of
from equi_export.compiler.graph import EnergyGraph, tensors_of
from equi_export.compiler.indexing.building import add, bring_before, dense, free_zeros, mode_of, with_other_rows
from equi_export.compiler.indexing.spellings import (
    Indexed,
    as_gather,
    as_sum,
    columns_of,
    is_zeros,
    linear_operands,
    rows_of,
)
from equi_export.compiler.tracing.rewrites import drop_unused, simplify
from equi_export.compiler.tracing.trace import trace_again
from equi_export.kernels import ops
from equi_export.kernels.call import Call
from equi_export.kernels.registry import lookup
from equi_export.polynomial.form import PER_ROW

aten, ours = torch.ops.aten, torch.ops.equi_export
_BACKENDS: dict[Any, str] = {ours.cpp_polynomial.default: "cpp", ours.triton_polynomial.default: "triton"}


def fuse_convolutions(graph: EnergyGraph) -> None:
    """In a potential's energy, where a layer is one node and has not been differentiated."""
    layers = {node: layer for node in graph.nodes if (layer := graph.layer(node)) is not None and layer.has_kernel}
    kernels = {node: layer.kernel_name for node, layer in layers.items()}
    _Fuser(graph.module.graph, kernels, first_argument=0, in_range=graph.inputs[1:3]).run()
    graph.tidy()


def fuse_traced_convolutions(module: fx.GraphModule) -> None:
    """In the whole graph of any module. The derivative of a convolution has the same shape, so it is found too."""
    kernels = {node: str(node.args[0]) for node in module.graph.nodes if node.target in _BACKENDS}
    if changed := _Fuser(module.graph, kernels, first_argument=1, in_range=()).run():
        for node in changed:  # a GPU's kernel needs its new indices checked and sorted
            node.args = (_BACKENDS[node.target], *node.args[: 1 + len(Call._fields)])
            node.target = _evaluate
        drop_unused(module)
        trace_again(module, mode_of(module.graph))
        simplify(module)


def _evaluate(backend: str, name: str, *call: Any) -> Any:
    return ops.evaluate(ops.Route(backend), name, Call(*call))


class _Fuser:
    """`kernels` has the name of each node's polynomial. `in_range` are the indices that have no negative entry."""

    def __init__(
        self, graph: fx.Graph, kernels: dict[fx.Node, str], first_argument: int, in_range: Collection[fx.Node]
    ) -> None:
        self.graph, self.kernels, self.in_range = graph, kernels, in_range
        self.arguments = slice(first_argument, first_argument + len(Call._fields))
        self.changed: dict[fx.Node, None] = {}
        self.indices: dict[tuple[fx.Node, Any, bool], fx.Node] = {}

    def run(self) -> list[fx.Node]:
        """Return the kernels that have new indices."""
        if not self.kernels:
            return []
        free_zeros(self.graph)
        self.graph.eliminate_dead_code()
        for kernel in filter(operator.attrgetter("users"), self.kernels):
            for operand in range(len(self.call(kernel).inputs)):
                self.absorb_gather(kernel, operand)
        for node in list(self.graph.nodes):
            if node.users and (found := as_sum(node)) is not None:
                self.absorb_sum(node, found)
        return [kernel for kernel in self.changed if kernel.users]

    def call(self, kernel: fx.Node) -> Any:
        return Call._make(kernel.args[self.arguments])

    def update(self, kernel: fx.Node, call: Call) -> None:
        kernel.args = (*kernel.args[: self.arguments.start], *call, *kernel.args[self.arguments.stop :])
        self.changed[kernel] = None

    def index_operand(self, kernel: fx.Node, operand: int, found: Indexed, count: fx.Node) -> Any:
        """Return the kernel's call with an index for one operand. Operands with the same rows share theirs."""
        key = (found.picks, count.meta["val"].node.expr, found.wraps and not self.is_in_range(found.picks))
        if key not in self.indices or not bring_before(kernel, self.indices[key]):
            index = found.picks
            if index.meta["val"].dtype != torch.int64:
                index = add(kernel, aten._to_copy.default, index, dtype=torch.int64)
            if key[-1]:
                from_the_end = add(kernel, aten.add.Tensor, index, count)
                index = add(kernel, aten.where.self, add(kernel, aten.lt.Scalar, index, 0), from_the_end, index)
            self.indices[key] = index
        index, call = self.indices[key], self.call(kernel)
        counts = [*map(rows_of, call.inputs), *(_formula(rows) for rows in call.output_rows)]
        same = (k for k, rows in zip(call.addressing, counts) if k >= 0 and call.indices[k] is index and rows == key[1])
        k = next(same, len(call.indices))
        addressing = [k if i == operand else old for i, old in enumerate(call.addressing)]
        return call._replace(addressing=addressing, indices=[*call.indices, index][: max(k + 1, len(call.indices))])

    def is_in_range(self, index: Any) -> bool:
        if index in self.in_range:
            return True
        is_moved = index.target is operator.getitem or kind_of(index) in MOVES
        sources = [x for x in index.all_input_nodes if tensors_of(x)]
        return is_moved and not is_call_of(index, aten.constant_pad_nd) and all(map(self.is_in_range, sources))

    def absorb_gather(self, kernel: fx.Node, operand: int) -> None:
        call = self.call(kernel)
        if call.addressing[operand] != PER_ROW:
            return
        steps, starts = _linear_steps(call.inputs[operand])
        gathers: list[Any] = list(map(as_gather, starts))
        if not gathers or None in gathers or len({(one.picks, one.wraps, rows_of(one.values)) for one in gathers}) > 1:
            return
        if not rows_of(gathers[0].values):  # a constant, which is read by element, say
            return
        count = self.row_count(kernel, gathers[0].values)
        on_atoms = {start: dense(kernel, one.values) for start, one in zip(starts, gathers)}
        for step in steps:
            on_atoms[step] = with_other_rows(kernel, step, on_atoms, count)
        call = self.index_operand(kernel, operand, gathers[0], count)
        inputs = [on_atoms[x] if i == operand else x for i, x in enumerate(call.inputs)]
        self.update(kernel, call._replace(inputs=inputs))

    def absorb_sum(self, total: fx.Node, found: Indexed) -> None:
        self.move_factors_inside(found.values, total)
        found = as_sum(total) or found
        steps, starts = _linear_steps(found.values)
        private = _only_for(total, [*steps, *starts])
        count = self.row_count(total, found.base)
        outputs = [x for x in starts if x in private and self.is_per_row_output(x)]
        outputs = [x for x in outputs if bring_before(x.args[0], found.picks, count)]  # type: ignore[arg-type]
        if not outputs:
            return
        on_atoms = {
            x: self.summed(x, found, count) if x in outputs else _plain_sum(total, x, found, count) for x in starts
        }
        for step in steps:
            on_atoms[step] = with_other_rows(total, step, on_atoms, count)
        result = dense(total, on_atoms[found.values])
        total.replace_all_uses_with(result if is_zeros(found.base) else add(total, aten.add.Tensor, found.base, result))
        self.graph.eliminate_dead_code()

    def row_count(self, before: fx.Node, node: Any) -> fx.Node:
        """Read it from an input if one has it, since that is known before any kernel runs."""
        same = (x for x in self.graph.find_nodes(op="placeholder") if rows_of(x) == rows_of(node))
        return add(before, aten.sym_size.int, next(same, node), 0)

    def is_per_row_output(self, node: Any) -> bool:
        if node.target is not operator.getitem or node.args[0] not in self.kernels:
            return False
        call, twins = self.call(node.args[0]), [user for user in node.args[0].users if user.args == node.args]
        return call.addressing[len(call.inputs) + node.args[1]] == PER_ROW and twins == [node]

    def summed(self, output: Any, found: Indexed, count: fx.Node) -> fx.Node:
        kernel, number = output.args
        call = self.index_operand(kernel, len(self.call(kernel).inputs) + number, found, count)
        output_rows = [count if i == number else rows for i, rows in enumerate(call.output_rows)]
        self.update(kernel, call._replace(output_rows=output_rows))
        output.meta["val"] = value = output.meta["val"].new_empty(count.meta["val"], *columns_of(output))
        kernel.meta["val"] = [value if i == number else y for i, y in enumerate(kernel.meta["val"])]
        return output

    def move_factors_inside(self, values: fx.Node, reader: fx.Node) -> None:
        """A number for each edge, such as an envelope, can multiply a kernel's narrowest input and not its messages."""
        steps, starts = _linear_steps(values)
        product: Any
        for product in sorted(_only_for(reader, [*steps, *starts]).intersection(starts)):
            if product.target is not aten.mul.Tensor or not all(rows_of(x) == rows_of(product) for x in product.args):
                continue
            self.move_factors_inside(min(product.args, key=_is_one_number_a_row), product)
            messages, factor = sorted(product.args, key=_is_one_number_a_row)
            inner_steps, outputs = _linear_steps(messages)
            is_private = _only_for(product, [*inner_steps, *outputs]).issuperset(outputs)
            fits = len(outputs) == 1 and _is_one_number_a_row(factor) and columns_of(messages) == columns_of(product)
            kernel = outputs[0].args[0] if fits and is_private and self.is_per_row_output(outputs[0]) else None
            if isinstance(kernel, fx.Node) and self.scale_an_input(kernel, factor, product):
                product.replace_all_uses_with(messages)
                self.graph.erase_node(product)

    def scale_an_input(self, kernel: fx.Node, factor: Any, product: fx.Node) -> bool:
        call, polynomial = self.call(kernel), lookup(self.kernels[kernel])
        linear = [
            i
            for i, x in enumerate(call.inputs)
            if call.addressing[i] == PER_ROW
            and rows_of(x) == rows_of(factor)
            and all(sum(slot.operand == i for slot in monomial.factors) == 1 for monomial, _ in polynomial.terms)
        ]
        same_type = {x.meta["val"].dtype for x in (factor, product, *call.inputs)} == {factor.meta["val"].dtype}
        if not linear or not same_type or len(kernel.users) > 1 or not bring_before(kernel, factor):
            return False
        narrowest = min(linear, key=polynomial.input_sizes.__getitem__)
        column = add(kernel, aten.view.default, dense(kernel, factor), [add(kernel, aten.sym_size.int, factor, 0), 1])
        scaled = add(kernel, aten.mul.Tensor, call.inputs[narrowest], column)
        self.update(kernel, call._replace(inputs=[scaled if i == narrowest else x for i, x in enumerate(call.inputs)]))
        return True


def _formula(size: Any) -> Any:
    return size.meta["val"].node.expr if isinstance(size, fx.Node) else size


def _is_one_number_a_row(node: Any) -> bool:
    return bool(rows_of(node)) and set(columns_of(node)) <= {1}


def _linear_steps(result: fx.Node) -> tuple[list[fx.Node], list[fx.Node]]:
    """Return the linear ops on rows that lead to `result`, in order, and the nodes that they start from."""
    steps: set[fx.Node] = set()
    starts: set[fx.Node] = set()
    pending = [result]
    while pending:
        if (node := pending.pop()) not in steps:
            operands = linear_operands(node)
            (starts if operands is None else steps).add(node)
            pending += operands or ()
    return sorted(steps), sorted(starts)


def _only_for(result: fx.Node, nodes: Collection[fx.Node]) -> set[fx.Node]:
    """Return those of `nodes` that nothing would need if `result` were gone."""
    found = {result}
    for node in sorted(nodes, reverse=True):
        if found.issuperset(node.users):
            found.add(node)
    return found


def _plain_sum(before: fx.Node, values: fx.Node, found: Indexed, count: fx.Node) -> fx.Node:
    value = values.meta["val"]
    zeros = add(before, aten.zeros.default, [count, *columns_of(values)], dtype=value.dtype, device=value.device)
    if found.wraps:
        return add(before, aten.index_put.default, zeros, [found.picks], values, True)
    return add(before, aten.index_add.default, zeros, 0, found.picks, values)
