"""Finding the nodes that can run together on a tile."""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from torch import fx

from equi_export.compiler.tiling.harmonics import recipe_of
from equi_export.compiler.tiling.tasks import Task, Tiling, is_wide, maker_of, width
from equi_export.kernels.cpp.program import Formula
from equi_export.polynomial.form import PER_ROW
from equi_export.torch_private.tracing import written_alike

Region = frozenset[fx.Node]  # steps and their results
# The two ways through a graph.
USERS, INPUTS = operator.attrgetter("users"), operator.attrgetter("all_input_nodes")


def _tasks(graph: fx.Graph, tiling: Tiling) -> dict[fx.Node, Task]:
    """A formula is a step only after another step. Otherwise Inductor fuses it with the ops before it."""
    tasks: dict[fx.Node, Task] = {}
    for node in graph.nodes:
        task = tiling.task(node)
        if task and (not isinstance(task.work, Formula) or any(maker_of(x.value) in tasks for x in task.inputs)):
            tasks[node] = task
    return tasks


def find_regions(graph: fx.Graph, tiling: Tiling) -> list[Region]:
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
            later = reached([value, reader], USERS, regions)
            joined = frozenset(later & reached([value, reader], INPUTS, regions))
            if all(node in regions for node in joined) and _needs_no_other_tile(joined, tasks, tiling):
                regions |= dict.fromkeys(joined, joined)
    found = dict.fromkeys(regions[node] for node, task in tasks.items() if task.convolves)
    return [region for region in found if _is_worth_tiles([tasks[node] for node in region if node in tasks])]


def reached(start: Iterable[fx.Node], beyond: Callable[[fx.Node], Any], regions: dict[fx.Node, Region]) -> set[fx.Node]:
    """Walk one way through the graph. A region is reached as a whole, since it will be one node."""
    found, waiting = set[fx.Node](), list(start)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.update(own := regions.get(node, [node]))
            waiting += [other for member in own for other in beyond(member)]
    return found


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
