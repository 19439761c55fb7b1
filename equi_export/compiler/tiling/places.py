"""Giving each operand of some tasks its place: a tensor, or a part of the tile's memory that is free at the time."""

from collections.abc import Sequence

import torch
from torch import fx

from equi_export.compiler.tiling.tasks import Operand, Task, Tiling, width
from equi_export.kernels.cpp.program import NO_TENSOR, Place, Program, Step
from equi_export.polynomial.form import PER_ROW, SHARED

_LINE_BYTES = 64


def program_of(
    tasks: Sequence[Task], waited_for: Sequence[fx.Node], outputs: Sequence[fx.Node], tiling: Tiling
) -> tuple[Program, list[fx.Node]]:
    """Return the program that gives `outputs`, and the tensors that it takes. It reads none of `waited_for`."""
    made = {y.value for task in tasks for y in task.outputs}
    read = [node for task in tasks for operand in task.inputs + task.outputs for node in operand]
    inputs = [node for node in dict.fromkeys([*read, *waited_for]) if isinstance(node, fx.Node) and node not in made]
    numbers = {node: i for i, node in enumerate([*inputs, *outputs])}
    of_atoms, of_edges = (_offsets(tasks, made - set(outputs), on_edges) for on_edges in (False, True))

    def place(operand: Operand) -> Place:
        value, index = operand
        addressing = numbers.get(index, index)
        if value in numbers:
            example = value.meta["val"]
            columns = example.numel() if index == SHARED else width(value) if example.ndim == 2 else 1
            return Place(numbers[value], int(columns) * example.itemsize, addressing)
        return Place(NO_TENSOR, _padded_bytes(value), addressing, (of_atoms | of_edges)[value])

    steps = tuple(Step(*task[:2], tuple(map(place, task.inputs)), tuple(map(place, task.outputs))) for task in tasks)
    dtype = str(outputs[0].meta["val"].dtype).removeprefix("torch.")
    classes = numbers.get(_classes(tasks), NO_TENSOR)  # type: ignore[arg-type]
    sizes = (_end(of_atoms), _end(of_edges), tuple(map(width, outputs)))
    return Program(dtype, steps, numbers[tiling.receivers], classes, *sizes), inputs


def _end(offsets: dict[fx.Node, int]) -> int:
    return max((start + _padded_bytes(value) for value, start in offsets.items()), default=0)


def _classes(tasks: Sequence[Task]) -> fx.Node | None:
    """Return the first index that a step on atoms takes its weights by."""
    operands = [x for task in tasks if not task.on_edges for x in task.inputs]
    nodes = [x.value if x.index == PER_ROW else x.index for x in operands]
    return next((x for x in nodes if isinstance(x, fx.Node) and x.meta["val"].dtype == torch.int64), None)


def _padded_bytes(value: fx.Node) -> int:
    """Rows take an odd number of cache lines, so that those of a tile do not compete for a few sets of the cache."""
    return _LINE_BYTES * (-(-width(value) * value.meta["val"].itemsize // _LINE_BYTES) | 1)


def _offsets(tasks: Sequence[Task], values: set[fx.Node], on_edges: bool) -> dict[fx.Node, int]:
    """Put each of the atoms' values, or of the edges', into the first gap that is wide enough."""
    last_use = {x.value: i for i, task in enumerate(tasks) for x in task.inputs + task.outputs}
    offsets: dict[fx.Node, int] = {}
    for i, task in enumerate(tasks):
        for value, index in task.outputs:
            if value in values and on_edges == (task.on_edges and index == PER_ROW):
                start = 0
                for taken, other in sorted((at, x) for x, at in offsets.items() if last_use[x] >= i):
                    if taken - start >= _padded_bytes(value):
                        break
                    start = taken + _padded_bytes(other)
                offsets[value] = start
    return offsets
