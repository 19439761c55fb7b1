"""How a problem is spread over GPU programs, and where each program may write.

A program is one warp. It takes a block of one pass's channels, and loops over a group of rows or a short run of them.
When there is no channel axis, as for spherical harmonics, its lanes are rows instead.
"""

import enum
from collections.abc import Sequence
from typing import NamedTuple

from equi_export.kernels.schedule import Problem
from equi_export.kernels.triton.passes import LANES, Form, Pass, passes_of
from equi_export.polynomial.flatten import check_size
from equi_export.polynomial.form import PER_ROW, SHARED, Slot

# A run is this long only if a sum over all rows gains by being held across it.
_RUN_ROWS = 32
_ROW_LANES = 128
# Of weights that an index picks, such as a contraction's. Those of several elements no longer fit a processor's cache.
_MANY_COLUMNS = 16384


class Write(enum.Enum):
    EACH_ROW = enum.auto()  # stored as each row is visited
    EACH_GROUP = enum.auto()  # held in registers, then stored in the group's row
    EACH_PROGRAM = enum.auto()  # likewise, in a row of the program's own; those are summed afterwards
    ATOMIC = enum.auto()


class Output(NamedTuple):
    """Writes that would meet in one column go to separate layers, which are summed afterwards."""

    write: Write
    layers: int
    first_layer: dict[tuple[int, Slot], int]  # by the number of the pass, and the slot
    complete: bool  # every entry is stored, so it needs no zeros


class Plan(NamedTuple):
    group: int
    rows_as_lanes: bool
    lanes: int
    run_rows: int  # of one program, when rows are not grouped
    passes: tuple[Pass, ...]
    outputs: tuple[Output, ...]

    @property
    def warps(self) -> int:
        return self.lanes // LANES

    @property
    def blocks(self) -> int:
        """How many programs visit each row."""
        return max(1, sum(one.blocks for one in self.passes))


def choose_groups(problem: Problem, deterministic: bool) -> list[tuple[int, list[int]]]:
    """For each launch, the index that groups its rows (or PER_ROW) and the outputs that it computes."""
    addressing = problem.output_addressing
    scatters = sorted({k for k in addressing if k >= 0})
    everything = list(range(len(addressing)))
    # The last index is a convolution's receivers, in its derivatives too. So one sort serves them all.
    group = max(problem.indices, default=PER_ROW)
    # A convolution has many small groups. A lone index that also gathers is a contraction's, whose
    # few large groups, one for each element, would leave most of the GPU idle.
    many_groups = problem.convolves or (bool(scatters) and group not in problem.input_addressing)
    if not many_groups or _has_no_channels(problem):
        group = PER_ROW
    if not deterministic or not scatters:
        return [(group, everything)]
    groups = sorted(scatters, key=lambda k: k != group)
    return [
        (k, [i for i in everything if addressing[i] == k or (addressing[i] < 0 and k == groups[0])]) for k in groups
    ]


def visits_in_order(problem: Problem, group: int) -> bool:
    """Whether ungrouped rows are taken in the order of their one index, so that neighbours read the same weights."""
    gathered = sum(size for size, k in zip(problem.polynomial.input_sizes, problem.addressing) if k >= 0)
    writes_by_row = set(problem.output_addressing) == {PER_ROW}
    is_plain = group == PER_ROW and not problem.convolves and not _has_no_channels(problem)
    return is_plain and writes_by_row and gathered >= _MANY_COLUMNS


def _has_no_channels(problem: Problem) -> bool:
    return all(monomial.channels == 1 for monomial, _ in problem.polynomial.terms)


def plan(problem: Problem, group: int, form: Form) -> Plan:
    check_size(len(problem.polynomial.terms))
    rows_as_lanes = group == PER_ROW and _has_no_channels(problem)
    run_rows = _ROW_LANES if rows_as_lanes else _RUN_ROWS if SHARED in problem.output_addressing else 1
    passes = tuple(passes_of(problem, group, form, loops=group != PER_ROW or run_rows == _RUN_ROWS))
    outputs = tuple(_output(problem, i, group, passes) for i in range(len(problem.output_addressing)))
    return Plan(group, rows_as_lanes, _ROW_LANES if rows_as_lanes else LANES, run_rows, passes, outputs)


def _output(problem: Problem, output: int, group: int, passes: Sequence[Pass]) -> Output:
    k = problem.output_addressing[output]
    write = {group: Write.EACH_GROUP, PER_ROW: Write.EACH_ROW, SHARED: Write.EACH_PROGRAM}.get(k, Write.ATOMIC)
    writes = sorted({(i, m.output) for i, one in enumerate(passes) for m, _ in one.terms if m.output.operand == output})
    if write is Write.ATOMIC:
        return Output(write, 1, dict.fromkeys(writes, 0), False)
    taken: set[tuple[int, int]] = set()
    first_layer = {}
    for i, slot in writes:
        # A sum over channels has a part from each block of them.
        depth, width = (1, passes[i].channels) if slot.stride else (passes[i].blocks, 1)
        cells = [(layer, slot.column(u)) for layer in range(depth) for u in range(width)]
        first = 0
        while any((first + layer, column) in taken for layer, column in cells):
            first += 1
        taken.update((first + layer, column) for layer, column in cells)
        first_layer[i, slot] = first
    layers = 1 + max((layer for layer, _ in taken), default=0)
    return Output(write, layers, first_layer, len(taken) == layers * problem.polynomial.output_sizes[output])
