"""The pass that puts a program in the place of each region."""

import operator
from typing import Any

import torch
from torch import fx

from equi_export.compiler.tiling.harmonics import drop_unread_gradients, narrow_before_adding, recipe_of
from equi_export.compiler.tiling.places import program_of
from equi_export.compiler.tiling.regions import INPUTS, USERS, Region, find_regions, reached
from equi_export.compiler.tiling.tasks import KERNEL, Task, Tiling, maker_of
from equi_export.kernels.tiles import PROGRAMS
from equi_export.torch_private.tracing import written_alike

_MANY_OPS = 20


def tile_convolutions(module: fx.GraphModule) -> None:
    graph = module.graph
    tilings = filter(None, map(Tiling.of, graph.find_nodes(op="call_function", target=KERNEL)))
    for tiling in dict.fromkeys(tilings):
        drop_unread_gradients(graph, tiling)
        narrow_before_adding(graph, tiling)
        regions = find_regions(graph, tiling)
        early = _side_results(graph, frozenset().union(*regions))
        for number, region in enumerate(regions):
            _replace(graph, region, tiling, [] if number else early)
        graph.eliminate_dead_code()
    module.recompile()


def _side_results(graph: fx.Graph, steps: Region) -> list[fx.Node]:
    """Return the ends of long calculations that need no step, such as a pair potential and its slope.

    The first program waits for them. Inductor would otherwise begin them early, and store their parts until the end.
    """
    later, needed = reached(steps, USERS, {}), reached(steps, INPUTS, {})
    ends = [
        node
        for node in graph.nodes
        if node not in later and node not in needed and not later.isdisjoint(node.users)
        if torch.is_tensor(value := node.meta.get("val")) and written_alike([*value.shape[1:]], [1][: value.ndim - 1])
    ]
    return [node for node in ends if len(reached([node], INPUTS, {}) - needed) > _MANY_OPS]


def _replace(graph: fx.Graph, region: Region, tiling: Tiling, waited_for: list[fx.Node]) -> None:
    members = sorted(region)
    tasks = {node: task for node in sorted(region | _recomputed(region, tiling)) if (task := tiling.task(node))}
    kept = {
        y.value: _rows_of(node, number)
        for node in members
        if node in tasks
        for number, y in enumerate(tasks[node].outputs)
        if not tiling.stays_in_tile(y) or not region.issuperset(y.value.users)
    }
    program, tensors = program_of(list(tasks.values()), waited_for, list(kept), tiling)
    PROGRAMS[program.symbol] = program

    with graph.inserting_before(end := max(members + waited_for).next):
        edges = graph.call_function(torch.ops.aten.sym_size.int, (tiling.receivers, 0))
        atoms = _number_of_atoms(graph, tasks, tensors, tiling)
        rows = [
            given if given is not None else edges if tasks[value].on_edges else atoms for value, given in kept.items()
        ]
        node = graph.call_function(
            torch.ops.equi_export.run_in_tiles.default, (program.symbol, tensors, edges, atoms, rows)
        )
        node.meta["val"] = [value.meta["val"] for value in kept]
        for number, value in enumerate(kept):
            value.replace_all_uses_with(graph.call_function(operator.getitem, (node, number)), propagate_meta=True)
    # What reads an early result has to wait for the whole program now.
    for early in sorted(reached([node], USERS, {}) - region):
        if early < node:
            end.prepend(early)
    for member in reversed(members):
        graph.erase_node(member)


def _recomputed(region: Region, tiling: Tiling) -> set[fx.Node]:
    """Return the steps of the harmonics that a region reads, unless it reads those of other tiles' edges too."""
    inputs = [x for task in filter(None, map(tiling.task, region)) for x in task.inputs if x.value not in region]
    whole = {maker_of(x.value) for x in inputs if not tiling.stays_in_tile(x)}
    recipes = [recipe_of(x.value, tiling) for x in inputs]
    return {step for recipe in recipes if whole.isdisjoint(recipe) for step in recipe}


def _rows_of(node: Any, number: int) -> Any:
    return node.args[-1][number] if node.target is KERNEL else None


def _number_of_atoms(graph: fx.Graph, tasks: dict[fx.Node, Task], tensors: list[fx.Node], tiling: Tiling) -> Any:
    for node, task in tasks.items():
        for number, y in enumerate(task.outputs):
            if y.index is tiling.receivers:
                return _rows_of(node, number)
    of_atoms = next(x for x in tensors if x.meta["val"].ndim and written_alike(x.meta["val"].shape[0], tiling.atoms))
    return graph.call_function(torch.ops.aten.sym_size.int, (of_atoms, 0))
