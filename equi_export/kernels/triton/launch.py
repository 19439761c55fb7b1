"""Triton kernels as torch ops, which Inductor sees through and AOTInductor embeds."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.kernels.call import Call
from equi_export.kernels.problems import check_operands, problem_of
from equi_export.kernels.registry import lookup, restricted_name
from equi_export.kernels.triton.block_plan import Tiles
from equi_export.kernels.triton.grouping import RowIndex, shared_row_index
from equi_export.kernels.triton.passes import PLAINEST_FORM, Form
from equi_export.kernels.triton.plan import Plan, Write, choose_groups, plan, visits_in_order
from equi_export.kernels.triton.render import render
from equi_export.kernels.triton.source import define, interpreting
from equi_export.polynomial.form import PER_ROW
from equi_export.torch_private.core import hush_absent_triton, is_fake

hush_absent_triton()


@functools.cache
def kernel_of(name: str, addressing: tuple[int, ...], dtype: torch.dtype, group: int, form: Form) -> tuple[Any, Plan]:
    problem = problem_of(name, addressing, dtype)
    planned = plan(problem, group, form)
    return define(*render(problem, planned)), planned


class Launch(NamedTuple):
    kernel: Any
    plan: Plan
    grid: tuple[int, int]
    arguments: list[Any]
    buffers: list[Tensor]  # those of the arguments that it writes


def prepare_launch(name: str, call: Call, group: int, tour: Sequence[Tensor], form: Form) -> Launch:
    kernel, planned = kernel_of(name, tuple(call.addressing), call.inputs[0].dtype, group, form)
    bounds = _bounds(call)
    programs = (call.rows + planned.run_rows - 1) // planned.run_rows if group == PER_ROW else bounds[group]
    buffers = []
    for output, count, size in zip(planned.outputs, call.output_rows, lookup(name).output_sizes):
        allocate = call.inputs[0].new_empty if output.complete else call.inputs[0].new_zeros
        buffers.append(allocate(programs if output.write is Write.EACH_PROGRAM else count, output.layers * size))
    tensors = [*call.inputs, *buffers, *(call.indices[k] for k in bounds if group == PER_ROW), *tour]
    arguments = [*(x.contiguous() for x in tensors), *bounds.values(), call.rows]
    return Launch(kernel, planned, (programs, planned.blocks), arguments, buffers)


@torch.library.triton_op("equi_export::triton_polynomial", mutates_args=())
def triton_polynomial(
    name: str,
    addressing: list[int],
    inputs: list[Tensor],
    indices: list[Tensor],
    rows: int,
    output_rows: list[int],
    group: int,
    tour: list[Tensor],
    form: list[int],
) -> list[Tensor]:
    """`tour` has the `visits` and `spans` of the group's `RowIndex`. Without a group, it may have an `order`."""
    call = Call(addressing, inputs, indices, rows, output_rows)
    check_operands(name, call)
    launch = prepare_launch(name, call, group, tour, Form(*form))
    _launch(launch.kernel, launch.grid, *launch.arguments, num_warps=launch.plan.warps)
    results = []
    for buffer, output, size in zip(launch.buffers, launch.plan.outputs, lookup(name).output_sizes):
        if output.layers > 1:
            buffer = buffer.unflatten(1, (output.layers, size)).sum(1)
        results.append(buffer.sum(0, keepdim=True) if output.write is Write.EACH_PROGRAM else buffer)
    return results


@torch.library.triton_op("equi_export::triton_multiply_blocks", mutates_args=())
def triton_multiply_blocks(
    x: Tensor, tiles: list[Tensor], grouping: list[Tensor], classes: int, output_size: int
) -> Tensor:
    """`tiles` are the `Tiles` of a block matrix. `grouping` is the `sort` of the rows' classes, if they differ."""
    from equi_export.kernels.triton.block_kernel import multiply_blocks

    (rows, input_size), (weights, reads, writes, *_) = x.shape, Tiles(*tiles)
    (width, depth), tile_rows = weights.shape[2:], 256 // x.element_size()
    y, grid = x.new_empty(rows, output_size), ((rows + tile_rows - 1) // tile_rows, writes.shape[0])
    sizes = {"INPUT_SIZE": input_size, "OUTPUT_SIZE": output_size, "ROWS": tile_rows, "DEPTH": depth, "WIDTH": width}
    sizes |= {"READ_RUN": depth // reads.shape[1], "WRITE_RUN": width // writes.shape[1], "CLASSES": classes}
    unread = tiles[-2:]  # in the place of a grouping
    _launch(multiply_blocks, grid, x.contiguous(), y, *tiles, *(grouping or unread), rows, num_warps=4, **sizes)
    return y


def _launch(kernel: Any, grid: tuple[int, int], first: Tensor, *arguments: Any, **options: int) -> None:
    if interpreting() and is_fake(first):  # the interpreter would read its data
        return
    launcher = kernel if interpreting() else torch.library.wrap_triton(kernel)
    # Triton launches on the current device, whichever holds the tensors.
    with torch.cuda.device(first.get_device() if type(first) is Tensor else -1):
        launcher[grid](first, *arguments, **options)


def _bounds(call: Call) -> dict[int, int]:
    """For each index in use, in order, how many rows it chooses from."""
    counts = dict(zip(call.addressing, [*[x.shape[0] for x in call.inputs], *call.output_rows]))
    return {k: counts[k] for k in sorted(counts) if k >= 0}


# For each launch: its polynomial, its group, the outputs that it computes, and whether it visits its rows in order.
_Parts = tuple[tuple[str, int, tuple[int, ...], bool], ...]


@torch.compiler.assume_constant_result
def _parts(name: str, addressing: tuple[int, ...], deterministic: bool) -> _Parts:
    return _cached_parts(name, addressing, deterministic)


@functools.cache
def _cached_parts(name: str, addressing: tuple[int, ...], deterministic: bool) -> _Parts:
    groups = choose_groups(problem := problem_of(name, addressing, torch.float32), deterministic)
    return tuple(
        (restricted_name(name, kept) if len(groups) > 1 else name, group, tuple(kept), visits_in_order(problem, group))
        for group, kept in groups
    )


def evaluate_triton(name: str, call: Call, known: dict[int, RowIndex], layer: int) -> Sequence[Tensor]:
    """`known` keeps the checked indices, by position, for the derivatives of this call."""
    num_inputs = len(call.inputs)
    for k, bound in _bounds(call).items():
        if k not in known:
            operand = call.addressing.index(k)
            side = f"input {operand}" if operand < num_inputs else f"output {operand - num_inputs}"
            known[k] = shared_row_index(call.indices[k], bound, f"the index of {side}", layer)
    indices = [known[k].index if k in known else index for k, index in enumerate(call.indices)]
    outputs: dict[int, Tensor] = {}
    deterministic = torch.are_deterministic_algorithms_enabled()
    for part, group, kept, in_order in _parts(name, tuple(call.addressing), deterministic):
        addressing = call.addressing[:num_inputs] + [call.addressing[num_inputs + i] for i in kept]
        others = [known[k] for k in sorted(known) if k != group and k in addressing]
        tour = [others[0].order()] if in_order else []
        if group != PER_ROW:
            tour = [known[group].visits(others), known[group].spans()]
        arguments = (addressing, call.inputs, indices, call.rows, [call.output_rows[i] for i in kept])
        outputs.update(zip(kept, triton_polynomial(part, *arguments, group, tour, list(PLAINEST_FORM))))
    return [outputs[i] for i in range(len(outputs))]
