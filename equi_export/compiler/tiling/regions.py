"""Finding the nodes that can run together on a tile, and putting one program in their place."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import fx

from equi_export.compiler.tiling.harmonics import drop_unread_gradients, narrow_before_adding, recipe_of
from equi_export.compiler.tiling.places import program_of
from equi_export.compiler.tiling.tasks import KERNEL, Task, Tiling, is_wide, maker_of, width
from equi_export.kernels.cpp.program import Formula
from equi_export.kernels.tiles import PROGRAMS
from equi_export.polynomial.form import PER_ROW
from equi_export.torch_private.tracing import written_alike

Region = frozenset[fx.Node]  # steps and their results
_users, _inputs = operator.attrgetter("users"), operator.attrgetter("all_input_nodes")
_MANY_OPS = 20


def tile_convolutions(module: fx.GraphModule) -> None:
    graph = module.graph
    tilings = filter(None, map(Tiling.of, graph.find_nodes(op="call_function", target=KERNEL)))
    for tiling in dict.fromkeys(tilings):
        drop_unread_gradients(graph, tiling)
        narrow_before_adding(graph, tiling)
        regions = _regions(graph, tiling)
        early = _side_results(graph, frozenset().union(*regions))
        for number, region in enumerate(regions):
            _replace(graph, region, tiling, [] if number else early)
        graph.eliminate_dead_code()
    module.recompile()


def _tasks(graph: fx.Graph, tiling: Tiling) -> dict[fx.Node, Task]:
    """A formula is a step only after another step. Otherwise Inductor fuses it with the ops before it."""
    tasks: dict[fx.Node, Task] = {}
    for node in graph.nodes:
        task = tiling.task(node)
        if task and (not isinstance(task.work, Formula) or any(maker_of(x.value) in tasks for x in task.inputs)):
            tasks[node] = task
    return tasks


def _regions(graph: fx.Graph, tiling: Tiling) -> list[Region]:
    """Join the maker of a value with its reader wherever that is possible, for the widest values first."""
    tasks = _tasks(graph, tiling)
    regions: dict[fx.Node, Region] = {}
    for node, task in tasks.items():
        regions |= dict.fromkeys(own := frozenset([node, *(y.value for y in task.outputs)]), own)
    links = [
        (x.value, node)
        for node, task in tasks.items()
        for x in task.inputs
        if x.value in regions and not recipe_of(x.value, tiling)
        if is_wide(x.value) or not written_alike(x.value.meta["val"].shape[0], tiling.edges)
    ]
    for value, reader in sorted(links, key=lambda link: -width(link[0])):
        if reader not in regions[value]:
            later = _reached([value, reader], _users, regions)
            joined = frozenset(later & _reached([value, reader], _inputs, regions))
            if all(node in regions for node in joined) and _needs_no_other_tile(joined, tasks, tiling):
                regions |= dict.fromkeys(joined, joined)
    found = dict.fromkeys(regions[node] for node, task in tasks.items() if task.convolves)
    return [region for region in found if _is_worth_tiles([tasks[node] for node in region if node in tasks])]


def _reached(
    start: Iterable[fx.Node], beyond: Callable[[fx.Node], Any], regions: dict[fx.Node, Region]
) -> set[fx.Node]:
    """Walk one way through the graph. A region is reached as a whole, since it will be one node."""
    reached, waiting = set[fx.Node](), list(start)
    while waiting:
        if (node := waiting.pop()) not in reached:
            reached.update(own := regions.get(node, [node]))
            waiting += [other for member in own for other in beyond(member)]
    return reached


def _needs_no_other_tile(region: Region, tasks: dict[fx.Node, Task], tiling: Tiling) -> bool:
    """Whether all that its steps pass to each other is written and read within one tile."""
    own = [tasks[node] for node in region if node in tasks]
    within = {y.value for task in own for y in task.outputs if tiling.stays_in_tile(y)}
    passed = [x for task in own for x in task.inputs if x.value in region]
    has_one_type = len({y.value.meta["val"].dtype for task in own for y in task.outputs}) == 1
    return has_one_type and all(x.value in within and tiling.stays_in_tile(x) for x in passed)


def _is_worth_tiles(tasks: list[Task]) -> bool:
    """A convolution alone gains only the order in which it reads its table."""
    work: Any = tasks[0].work
    return len(tasks) > 1 or work.table_addressing != PER_ROW


def _side_results(graph: fx.Graph, steps: Region) -> list[fx.Node]:
    """Return the ends of long calculations that need no step, such as a pair potential and its slope.

    The first program waits for them. Inductor would otherwise begin them early, and store their parts until the end.
    """
    later, needed = _reached(steps, _users, {}), _reached(steps, _inputs, {})
    ends = [
        node
        for node in graph.nodes
        if node not in later and node not in needed and not later.isdisjoint(node.users)
        if torch.is_tensor(value := node.meta.get("val")) and written_alike([*value.shape[1:]], [1][: value.ndim - 1])
    ]
    return [node for node in ends if len(_reached([node], _inputs, {}) - needed) > _MANY_OPS]


def _replace(graph: fx.Graph, region: Region, tiling: Tiling, waited_for: list[fx.Node]) -> None:
    members = sorted(region)
    inputs = [x for node in members for x in node.all_input_nodes if x not in region and x.meta.get("val") is not None]
    recomputed = {step for x in inputs if torch.is_tensor(x.meta["val"]) for step in recipe_of(x, tiling)}
    tasks = {node: task for node in sorted(region | recomputed) if (task := tiling.task(node))}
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
    for early in sorted(_reached([node], _users, {}) - region):
        if early < node:
            end.prepend(early)
    for member in reversed(members):
        graph.erase_node(member)


def _rows_of(node: Any, number: int) -> Any:
    return node.args[-1][number] if node.target is KERNEL else None


def _number_of_atoms(graph: fx.Graph, tasks: dict[fx.Node, Task], tensors: list[fx.Node], tiling: Tiling) -> Any:
    for node, task in tasks.items():
        for number, y in enumerate(task.outputs):
            if y.index is tiling.receivers:
                return _rows_of(node, number)
    of_atoms = next(x for x in tensors if x.meta["val"].ndim and written_alike(x.meta["val"].shape[0], tiling.atoms))
    return graph.call_function(torch.ops.aten.sym_size.int, (of_atoms, 0))
