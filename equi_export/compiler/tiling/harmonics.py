"""Keeping the edges' harmonics, and their gradients, inside each program that uses them.

They are several times as wide as the vectors that they come from, and quick to compute again.
"""

import dataclasses
import operator
from typing import Any

import torch
from torch import fx

from equi_export.compiler.tiling.tasks import KERNEL, Operand, Tiling, is_wide, maker_of, width
from equi_export.kernels.registry import lookup, register
from equi_export.kernels.schedule import Problem
from equi_export.polynomial.form import PER_ROW, Slot
from equi_export.polynomial.weights import is_linear_in
from equi_export.torch_private.tracing import written_alike

aten = torch.ops.aten


def recipe_of(value: fx.Node, tiling: Tiling) -> list[fx.Node]:
    """Return the steps that make a wide value of the edges from narrow ones alone, or none if it is no such value."""
    task = tiling.task(maker_of(value))
    if task is None or not task.on_edges or not is_wide(value) or len(task.outputs) > 1:
        return []
    if any(operand.index != PER_ROW for operand in task.inputs + task.outputs):
        return []
    recipes = [recipe_of(x.value, tiling) for x in task.inputs if is_wide(x.value)]
    return [*(node for recipe in recipes for node in recipe), maker_of(value)] if all(recipes) else []


def narrow_before_adding(graph: fx.Graph, tiling: Tiling) -> None:
    """Take each convolution's gradient of the harmonics to one of the vectors, and add those in their place."""
    total: Any
    for total in reversed(graph.find_nodes(op="call_function", target=aten.add.Tensor)):
        task = tiling.task(total)
        if task is None or not task.on_edges or [is_wide(x.value) and x.index for x in task.inputs] != [PER_ROW] * 2:
            continue
        if chain := _linear_way_to_a_narrow_value(total, tiling):
            with graph.inserting_before(chain[-1]):
                added = graph.call_function(aten.add.Tensor, tuple(_copy(chain, {total: x}) for x in total.args))
            chain[-1].replace_all_uses_with(added, propagate_meta=True)
            for node in reversed([total, *chain]):
                graph.erase_node(node)


def drop_unread_gradients(graph: fx.Graph, tiling: Tiling) -> None:
    """Take from each convolution the gradients of harmonics that no vector changes, such as that of degree 0."""
    kernel: Any
    for kernel in graph.find_nodes(op="call_function", target=KERNEL):
        task = tiling.task(kernel)
        for number, (value, _) in enumerate(task.outputs if task and task.convolves else ()):
            whole, unread = lookup(kernel.args[0]), {Slot(number, column, 0) for column in _unread_columns(value)}
            if len(kept := tuple(term for term in whole.terms if term[0].output not in unread)) < len(whole.terms):
                kernel.update_arg(0, register(dataclasses.replace(whole, terms=kept)))


def _unread_columns(value: Any) -> set[int]:
    """Follow a value through sums and products, column by column, to the one kernel that reads it."""
    user: Any = next(iter(value.users)) if len(value.users) == 1 else None
    if user is not None and user.target in (aten.add.Tensor, aten.mul.Tensor):
        return _unread_columns(user) if written_alike(user.meta["val"].shape, value.meta["val"].shape) else set()
    if user is None or user.target is not KERNEL or (polynomial := lookup(user.args[0])).definitions:
        return set()
    operands = [i for i, x in enumerate(user.args[2]) if x is value]
    slots = {(m.channels, f) for m, _ in polynomial.terms for f in m.factors if f.operand in operands}
    return set(range(width(value))) - {slot.column(u) for channels, slot in slots for u in range(channels)}


def _linear_way_to_a_narrow_value(value: fx.Node, tiling: Tiling) -> list[fx.Node]:
    chain: list[fx.Node] = []
    while is_wide(value):
        task = tiling.task(user := next(iter(value.users))) if len(value.users) == 1 else None
        if task is None or [x.value for x in task.inputs].count(value) != 1:
            return []
        if any(x.index != PER_ROW for x in task.inputs + task.outputs) or len(task.outputs) > 1:
            return []
        if isinstance(task.work, Problem):
            is_linear = is_linear_in(task.work.polynomial, task.inputs.index(Operand(value, PER_ROW)))
        else:
            is_linear = user.target is aten.mul.Tensor
        if not is_linear:
            return []
        value = task.outputs[0].value
        chain += [user, value] if value.target is operator.getitem else [user]
    return chain


def _copy(chain: list[fx.Node], copies: dict[fx.Node, fx.Node]) -> fx.Node:
    for node in chain:
        copies[node] = node.graph.node_copy(node, lambda x: copies.get(x, x))
    return copies[chain[-1]]
