"""How a problem is spread over GPU programs, and where each program may write.

A program is one warp: a block of channels, looping over a group of rows or a short run of them.
When there is no channel axis, as for spherical harmonics, its lanes are rows instead.
"""

from __future__ import annotations

import enum
import os
from typing import NamedTuple

from equi_export.kernels.schedule import Problem
from equi_export.polynomial.form import PER_ROW, SHARED, Slot

# A run is this long only if a sum over all rows gains by being held across it.
_RUN_ROWS = 32
_ROW_LANES = 128


class Launch(NamedTuple):
    channels: int = 32  # of one program
    warps: int = 1

    @classmethod
    def from_environment(cls) -> Launch:
        """`$EQUI_EXPORT_LAUNCH`, such as "64x2", is for tuning."""
        text = os.environ.get("EQUI_EXPORT_LAUNCH", "")
        numbers = [int(part) if part.isdigit() else 0 for part in text.split("x")] if text else cls()
        if len(numbers) != 2 or any(number.bit_count() != 1 for number in numbers):
            raise ValueError(f"EQUI_EXPORT_LAUNCH must be CHANNELSxWARPS, both powers of two, got {text!r}")
        return cls(*numbers)


class Write(enum.Enum):
    EACH_ROW = enum.auto()  # stored as each row is visited
    EACH_GROUP = enum.auto()  # held in registers, then stored in the group's row
    EACH_PROGRAM = enum.auto()  # likewise, in a row of the program's own; those are summed afterwards
    ATOMIC = enum.auto()


class Output(NamedTuple):
    """Writes that would meet in one column go to separate layers, which are summed afterwards."""

    write: Write
    layers: int
    first_layer: dict[tuple[int, Slot], int]  # by (channels, slot)
    complete: bool  # every entry is stored, so it needs no zeros


class Plan(NamedTuple):
    group: int
    rows_as_lanes: bool
    lanes: int
    warps: int
    run_rows: int  # of one program, when rows are not grouped
    channel_blocks: int
    outputs: tuple[Output, ...]


def choose_groups(problem: Problem, deterministic: bool) -> list[tuple[int, list[int]]]:
    """For each launch, the index that groups its rows (or PER_ROW) and the outputs that it computes."""
    addressing = problem.output_addressing
    scatters = sorted({k for k in addressing if k >= 0})
    everything = list(range(len(addressing)))
    indices = {k for k in problem.addressing if k >= 0}
    # The last index is a convolution's receivers, in its derivatives too. So one sort serves them all.
    group = max(indices, default=PER_ROW)
    # A convolution has many small groups. A lone index that also gathers is a contraction's, whose
    # few large groups, one for each element, would leave most of the GPU idle.
    many_groups = len(indices) > 1 or (bool(scatters) and group not in problem.input_addressing)
    if group < 0 or not many_groups or _has_no_channels(problem):
        group = PER_ROW
    if not deterministic or not scatters:
        return [(group, everything)]
    groups = sorted(scatters, key=lambda k: k != group)
    return [
        (k, [i for i in everything if addressing[i] == k or (addressing[i] < 0 and k == groups[0])]) for k in groups
    ]


def _has_no_channels(problem: Problem) -> bool:
    return all(monomial.channels == 1 for monomial, _ in problem.polynomial.terms)


def plan(problem: Problem, group: int, launch: Launch) -> Plan:
    widest = max((monomial.channels for monomial, _ in problem.polynomial.terms), default=1)
    rows_as_lanes = group == PER_ROW and _has_no_channels(problem)
    lanes = min(launch.channels, 1 << (widest - 1).bit_length())
    outputs = tuple(_output(problem, i, group, lanes) for i in range(len(problem.output_addressing)))
    if rows_as_lanes:
        return Plan(group, True, _ROW_LANES, _ROW_LANES // 32, _ROW_LANES, 1, outputs)
    run_rows = _RUN_ROWS if SHARED in problem.output_addressing else 1
    return Plan(group, False, lanes, launch.warps, run_rows, -(-widest // lanes), outputs)


def _output(problem: Problem, output: int, group: int, lanes: int) -> Output:
    k = problem.output_addressing[output]
    write = {group: Write.EACH_GROUP, PER_ROW: Write.EACH_ROW, SHARED: Write.EACH_PROGRAM}.get(k, Write.ATOMIC)
    writes = sorted({(m.channels, m.output) for m, _ in problem.polynomial.terms if m.output.operand == output})
    if write is Write.ATOMIC:
        return Output(write, 1, dict.fromkeys(writes, 0), False)
    taken: set[tuple[int, int]] = set()
    first_layer = {}
    for channels, slot in writes:
        # A sum over channels has a part from each block of them.
        depth, width = (1, channels) if slot.stride else (-(-channels // lanes), 1)
        cells = [(layer, slot.offset + u * slot.stride) for layer in range(depth) for u in range(width)]
        first = 0
        while any((first + layer, column) in taken for layer, column in cells):
            first += 1
        taken.update((first + layer, column) for layer, column in cells)
        first_layer[channels, slot] = first
    layers = 1 + max((layer for layer, _ in taken), default=0)
    return Output(write, layers, first_layer, len(taken) == layers * problem.polynomial.output_sizes[output])
