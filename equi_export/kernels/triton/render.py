"""A problem as Triton source."""

from __future__ import annotations

import hashlib
from collections.abc import Iterable

from equi_export.kernels.arithmetic import emit
from equi_export.kernels.schedule import Pass, Problem, schedule
from equi_export.kernels.triton.plan import Plan, Write
from equi_export.polynomial.form import PER_ROW, SHARED, Slot

# Values that a thread keeps across its loop over rows, of the 255 registers that it may have.
_HELD_VALUES = 96


def parameters(problem: Problem, plan: Plan) -> dict[str, str]:
    """The kernel's parameters in order, with their Triton types."""
    floats = "*fp32" if problem.dtype == "float32" else "*fp64"
    return {
        **{f"in{i}": floats for i in range(len(problem.input_addressing))},
        **{f"out{i}": floats for i in range(len(problem.output_addressing))},
        **{f"index{k}": "*i64" for k in used_indices(problem)},
        **({} if plan.group == PER_ROW else {"order": "*i64", "starts": "*i64"}),
        **{f"bound{k}": "i32" for k in used_indices(problem)},
        "rows": "i32",
    }


def used_indices(problem: Problem) -> list[int]:
    return sorted({k for k in problem.addressing if k >= 0})


def render(problem: Problem, plan: Plan) -> tuple[str, str]:
    """The kernel's name and its module's source."""
    body = ["program = tl.program_id(0).to(tl.int64)", "block = tl.program_id(1)"]
    if plan.rows_as_lanes:
        body += ["begin = 0", "end = rows", *_without_empty_operands(problem)]
        body += [f"row = program * {plan.lanes} + tl.arange(0, {plan.lanes})", "live = row < end"]
    else:
        body += [f"lane = block * {plan.lanes} + tl.arange(0, {plan.lanes})", *_row_range(problem, plan)]
    for channels, passes in schedule(problem, _held_values(problem, plan), plan.group).passes.items():
        lines = [line for one in passes for line in _TritonPass(problem, plan, channels, one).lines()]
        blocks = -(-channels // plan.lanes)
        body += lines if blocks == plan.channel_blocks else [f"if block < {blocks}:", *_indented(lines)]
    signature = ", ".join(parameters(problem, plan))
    name = "equi_kernel_" + hashlib.sha256("\n".join([signature, *body]).encode()).hexdigest()[:16]
    integers = [parameter for parameter, kind in parameters(problem, plan).items() if kind == "i32"]
    header = ["import triton", "import triton.language as tl", "", f"@triton.jit(do_not_specialize={integers})"]
    return name, "\n".join([*header, f"def {name}({signature}):", *_indented(body), ""])


def _held_values(problem: Problem, plan: Plan) -> int:
    registers_each = max(1, plan.lanes // (32 * plan.warps)) * (1 if problem.dtype == "float32" else 2)
    return max(16, _HELD_VALUES // registers_each)


def _indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


def _row_range(problem: Problem, plan: Plan) -> list[str]:
    if plan.group == PER_ROW:
        lines = [f"begin = program * {plan.run_rows}", f"end = tl.minimum(begin + {plan.run_rows}, rows)"]
    else:
        lines = ["begin = tl.load(starts + program)", "end = tl.load(starts + program + 1)"]
    return lines + _without_empty_operands(problem)


def _without_empty_operands(problem: Problem) -> list[str]:
    """A bad index is replaced by 0, and an operand without rows has no row 0 either."""
    return [f"end = tl.where(bound{k} > 0, end, begin)" for k in used_indices(problem)]


class _TritonPass:
    """The Triton dialect of the arithmetic emitter, for one pass."""

    def __init__(self, problem: Problem, plan: Plan, channels: int, one: Pass) -> None:
        self.problem, self.plan, self.channels, self.terms = problem, plan, channels, one.terms
        self.zeros = f"tl.zeros(({plan.lanes},), tl.{problem.dtype})"
        self.mask = "live" if plan.rows_as_lanes else f"lane < {channels}" if channels % plan.lanes else None
        kept = (Write.EACH_GROUP, Write.EACH_PROGRAM)
        held = sorted(
            {m.output for m, _ in one.terms if m.output.operand >= 0 and plan.outputs[m.output.operand].write in kept}
        )
        self.held = {slot: f"held{channels}_{i}" for i, slot in enumerate(held)}
        # Inputs that are the same for all of a program's rows are read once, if they fit.
        fixed = {SHARED, plan.group} - {PER_ROW} if plan.group != PER_ROW or plan.run_rows > 1 else set()
        steady = sorted(
            {f for m, _ in one.terms for f in m.factors if f.operand >= 0 and problem.addressing[f.operand] in fixed}
        )
        fits = not plan.rows_as_lanes and len(steady) + len(held) <= _held_values(problem, plan)
        self.steady = {slot: f"steady{channels}_{i}" for i, slot in enumerate(steady)} if fits else {}

    def lines(self) -> list[str]:
        lines = [f"{name} = {self.zeros}" for name in self.held.values()]
        lines += [f"{name} = {self._read(slot)}" for slot, name in self.steady.items()]
        body = [*self._lookups(), *emit(self.terms, self, self.problem.polynomial.definitions)]
        if self.plan.rows_as_lanes:
            lines += body
        else:
            row = "row = visit" if self.plan.group == PER_ROW else "row = tl.load(order + visit)"
            # Triton's interpreter cannot run `range` on loaded bounds.
            lines += ["visit = begin", "while visit < end:", *_indented([row, *body, "visit += 1"])]
        return lines + [self._store(slot, name) for slot, name in self.held.items()]

    def _lookups(self) -> list[str]:
        mask = ", mask=live, other=0" if self.plan.rows_as_lanes else ""
        return [
            line
            for k in used_indices(self.problem)
            if k != self.plan.group
            for line in (
                f"at{k} = tl.load(index{k} + row{mask})",
                f"at{k} = tl.where((at{k} >= 0) & (at{k} < bound{k}), at{k}, 0)",
            )
        ]

    def _row(self, addressing: int) -> str:
        shared = "0 * row" if self.plan.rows_as_lanes else "0"
        return {self.plan.group: "program", PER_ROW: "row", SHARED: shared}.get(addressing, f"at{addressing}")

    def _column(self, slot: Slot) -> str:
        assert slot.run == 1, "runs are a layout for CPU caches"
        return (
            f"{slot.offset}" if slot.stride == 0 or self.plan.rows_as_lanes else f"{slot.offset} + lane * {slot.stride}"
        )

    def _read(self, slot: Slot) -> str:
        row, size = self._row(self.problem.addressing[slot.operand]), self.problem.polynomial.input_sizes[slot.operand]
        mask = f", mask={self.mask}, other=0.0" if self.mask and slot.stride else ""
        return f"tl.load(in{slot.operand} + {row} * {size} + {self._column(slot)}{mask})"

    def _store(self, slot: Slot, value: str) -> str:
        output, size = self.plan.outputs[slot.operand], self.problem.polynomial.output_sizes[slot.operand]
        own_row = output.write is Write.EACH_PROGRAM
        row = "program" if own_row else self._row(self.problem.output_addressing[slot.operand])
        layer, mask = str(output.first_layer[self.channels, slot]), self.mask
        if slot.stride == 0 or (own_row and self.plan.rows_as_lanes):
            value, mask = f"tl.sum(tl.where({mask}, {value}, 0.0), 0)" if mask else f"tl.sum({value}, 0)", None
            layer += "" if output.write is Write.ATOMIC else " + block"
        pointer = f"out{slot.operand} + ({row} * {output.layers} + {layer}) * {size} + {self._column(slot)}"
        arguments = f"{pointer}, {value}" + (f", mask={mask}" if mask else "")
        return (
            f'tl.atomic_add({arguments}, sem="relaxed")' if output.write is Write.ATOMIC else f"tl.store({arguments})"
        )

    def load(self, slot: Slot) -> str:
        return self.steady.get(slot) or self._read(slot)

    def literal(self, value: float) -> str:
        # A bare float that is assigned to a name becomes float32.
        return f"tl.full((), {value!r}, tl.{self.problem.dtype})"

    def assign(self, name: str, expression: str) -> str:
        return f"{name} = {expression}"

    def write(self, slot: Slot, value: str, uniform: bool) -> str:
        if slot in self.held:
            return f"{self.held[slot]} += {value}"
        return self._store(slot, f"{self.zeros} + {value}" if uniform else value)
