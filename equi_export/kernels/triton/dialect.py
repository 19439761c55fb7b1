"""The Triton dialect of the arithmetic emitter, for one pass.

A variable has a row for each thread. It has a column for each of the thread's channels, or one that they all share.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from equi_export.kernels.arithmetic import Emitter, Varies
from equi_export.kernels.schedule import Problem
from equi_export.kernels.triton.grouping import RECORD
from equi_export.kernels.triton.passes import LANES
from equi_export.kernels.triton.plan import Plan, Write, visits_in_order
from equi_export.polynomial.form import PER_ROW, SHARED, Slot, Term

_LOAD_BYTES = 16  # the most that a thread reads in one instruction
_HELD = (Write.EACH_GROUP, Write.EACH_PROGRAM)


def operand_names(problem: Problem) -> list[str]:
    tables = {problem.table_addressing} - {PER_ROW}
    inputs = [f"table{i}" if k in tables else f"in{i}" for i, k in enumerate(problem.input_addressing)]
    return inputs + [f"out{i}" for i in range(len(problem.output_addressing))]


def indented(lines: Iterable[str]) -> list[str]:
    return ["    " + line for line in lines]


class TritonPass:
    def __init__(self, problem: Problem, plan: Plan, number: int) -> None:
        self.problem, self.plan, self.number, self.work = problem, plan, number, plan.passes[number]
        self.names, self.outputs = operand_names(problem), {monomial.output for monomial, _ in self.work.terms}
        channels = self.work.channels
        self.mask = "live" if plan.rows_as_lanes else f"lane < {channels}" if channels % LANES else None
        self.steady: set[int] = set()  # a GPU has no registers to spare for sums that the loop does not change
        self.emitter = Emitter(self, problem.polynomial.definitions, None if plan.group == PER_ROW else self, self)
        self.known: dict[Slot | str, str] = {}  # the variables that hold slots and expressions
        self.sums: dict[Slot, str] = {}

    def lines(self) -> list[str]:
        plan, work, lines = self.plan, self.work, self.emitter.lines
        if plan.rows_as_lanes:
            lines += [f"row = program * {plan.lanes} + thread", "live = row < end"]
        else:
            lines.append(f"lane = (block * {LANES} + thread) * {work.width} + tl.arange(0, {work.width})[None, :]")
        by_row = sorted(slot for slot in self.outputs if plan.outputs[slot.operand].write is Write.EACH_ROW)
        if by_row and plan.group != PER_ROW:
            self._for_rows("end", "end_of_skipped", lambda: self._store({slot: self._zeros(slot) for slot in by_row}))
        held = sorted(slot for slot in self.outputs if plan.outputs[slot.operand].write in _HELD)
        self._start_sums(held)
        for slot in work.kept_inputs:
            self.known[slot] = self.emitter.define(self._scaled(self.load(slot), work.input_scales.get(slot, 1)))
        self._for_rows("begin", "end", self._evaluate)
        self._store({slot: self._scaled(self.sums[slot], work.output_scales.get(slot, 1)) for slot in held})
        return lines

    def _for_rows(self, begin: str, end: str, add_body: Callable[[], None]) -> None:
        lines, known_outside = self.emitter.lines, dict(self.known)
        if not self.plan.rows_as_lanes:
            lines += [f"visit = {begin}", f"while visit < {end}:"]  # the interpreter's `range` takes no loaded bounds
        start = len(lines)
        self._find_row()
        add_body()
        if not self.plan.rows_as_lanes:
            lines[start:] = indented([*lines[start:], "visit += 1"])
        self.known = known_outside

    def _find_row(self) -> None:
        """Define `row`, and its entry of each index but the group's."""
        lines, others = self.emitter.lines, [k for k in self.problem.indices if k != self.plan.group]
        if self.plan.group != PER_ROW:
            starts = range(0, 1 + len(others), RECORD)
            first = f"visits + visit.to(tl.int64) * {RECORD * len(starts)}"
            numbers = [number for start in starts for number in self._load_run(f"{first} + {start}", RECORD)]
            lines += [f"{name} = {x}.to(tl.int64)" for name, x in zip(["row", *(f"at{k}" for k in others)], numbers)]
            return
        if not self.plan.rows_as_lanes:
            lines.append("row = tl.load(order + visit)" if visits_in_order(self.problem, PER_ROW) else "row = visit")
        mask = ", mask=live, other=0" if self.plan.rows_as_lanes else ""
        for k in others:
            lines.append(f"at{k} = tl.load(index{k} + row{mask})")
            lines.append(f"at{k} = tl.where((at{k} >= 0) & (at{k} < bound{k}), at{k}, 0)")

    def _evaluate(self) -> None:
        """An output is stored after the last path that adds to it. Sums over channels are stored together."""
        to_come = Counter(slot for path in self.work.paths for slot in {m.output for m, _ in path})
        unfinished = sorted(slot for slot in self.outputs - set(self.sums) if to_come[slot] > 1 or not slot.stride)
        self._start_sums(unfinished)
        for path in self.work.paths:
            for terms in _by_best_order(path):
                self.emitter.add(terms)
            to_come.subtract({monomial.output for monomial, _ in path})
            self._store({slot: self.sums[slot] for slot in unfinished if slot.stride and not to_come[slot]})
            unfinished = [slot for slot in unfinished if to_come[slot] or not slot.stride]
        self._store({slot: self.sums[slot] for slot in unfinished})

    def _zeros(self, slot: Slot) -> str:
        return f"tl.full(({self.plan.lanes}, {self.work.width if slot.stride else 1}), 0, tl.{self.problem.dtype})"

    def _start_sums(self, slots: Sequence[Slot]) -> None:
        self.sums.update({slot: self.emitter.define(self._zeros(slot)) for slot in slots})

    def _scaled(self, value: str, scale: float) -> str:
        return value if scale == 1 else f"{self.literal(scale)} * {value}"

    def _remembered(self, expression: str) -> str:
        if expression not in self.known:
            self.known[expression] = self.emitter.define(expression)
        return self.known[expression]

    def _row(self, addressing: int) -> str:
        shared = "0 * row" if self.plan.rows_as_lanes else "0"
        return {self.plan.group: "group", PER_ROW: "row", SHARED: shared}.get(addressing, f"at{addressing}")

    def _address(self, name: str, stride: int, row_start: str, column: int) -> str:
        """All columns of a row are constant offsets from one address, which costs a load or a store nothing."""
        lane = f" + lane * {stride}" if stride and not self.plan.rows_as_lanes else ""
        return f"{self._remembered(f'{name}{lane} + {row_start}')} + {column}"

    def _columns(self, value: str, count: int) -> list[str]:
        """Return a variable for each of the 2 or 4 columns of `value`. This costs no instruction."""
        is_new, whole = value not in self.known, self._remembered(value)
        if is_new and count == 2:
            self.emitter.lines.append(f"{whole}_0, {whole}_1 = tl.split({whole}[:, None, :])")
        elif is_new:
            self.emitter.lines += [
                f"{whole}_even, {whole}_odd = tl.split(tl.reshape({whole}, ({LANES}, 1, 2, 2)))",
                f"{whole}_0, {whole}_2 = tl.split({whole}_even)",
                f"{whole}_1, {whole}_3 = tl.split({whole}_odd)",
            ]
        return [f"{whole}_{i}" for i in range(count)]

    def _load_run(self, address: str, count: int) -> list[str]:
        """Give every thread the same successive numbers, in one instruction."""
        return self._columns(f"tl.load({address} + 0 * thread + tl.arange(0, {count})[None, :])", count)

    def load(self, slot: Slot) -> str:
        assert slot.run == 1, "runs are a layout for CPU caches"
        if slot in self.known:
            return self.known[slot]
        if slot.shift:
            word = self._remembered(self.load(slot._replace(shift=0)))
            return f"({word}.to(tl.int32, bitcast=True) << {slot.shift}).to(tl.float32, bitcast=True)"
        size, count = self.problem.polynomial.input_sizes[slot.operand], _LOAD_BYTES // self.problem.itemsize
        row = (self.names[slot.operand], slot.stride, f"{self._row(self.problem.addressing[slot.operand])} * {size}")
        if slot.stride or size % count:
            mask = f", mask={self.mask}, other=0.0" if self.mask and slot.stride else ""
            return f"tl.load({self._address(*row, slot.offset)}{mask})"
        first = slot.offset - slot.offset % count
        for i, name in enumerate(self._load_run(self._address(*row, first), count)):
            self.known.setdefault(slot._replace(offset=first + i), name)
        return self.known[slot]

    def _store(self, values: Mapping[Slot, str]) -> None:
        runs: dict[tuple[int, int, int], list[tuple[Slot, str]]] = defaultdict(list)
        for i, (slot, value) in enumerate(values.items()):
            output = self.plan.outputs[slot.operand]
            if self.plan.rows_as_lanes and output.write is Write.EACH_PROGRAM:
                self.emitter.lines.append(self._put(slot, f"tl.sum({self._masked(value)})", None))
            elif slot.stride:
                self.emitter.lines.append(self._put(slot, value, self.mask))
            else:  # the sums of successive columns get the same key
                runs[slot.operand, output.first_layer[self.number, slot], slot.offset - i].append((slot, value))
        for run in runs.values():
            for start in range(0, len(run), LANES):
                (first, *_), parts = zip(*run[start : start + LANES])
                totals = parts[0] if set(parts) == {self._zeros(first)} else self._sum_over_warp(parts)
                self.emitter.lines.append(self._put(first, totals, f"thread < {len(parts)}"))

    def _masked(self, value: str) -> str:
        return self.emitter.define(f"tl.where({self.mask}, {value}, 0.0)" if self.mask else value)

    def _sum_over_warp(self, parts: Sequence[str]) -> str:
        """Return a variable in which thread i has the sum of part i over all threads.

        In each round, two threads that differ in one bit divide two values between them, and each sends the other the
        value that it gives up. So 16 sums take 16 messages, where one after the other they would take 80.
        """
        values = list(map(self._masked, parts))
        for bit in (1, 2, 4, 8, 16):
            is_upper, partner = self._remembered(f"(thread & {bit}) != 0"), self._remembered(f"thread ^ {bit}")
            pairs, values = itertools.zip_longest(values[::2], values[1::2]), []
            for a, b in pairs:
                kept, sent = (f"tl.where({is_upper}, {b}, {a})", f"tl.where({is_upper}, {a}, {b})") if b else (a, a)
                values.append(self.emitter.define(f"{kept} + tl.gather({sent}, {partner}, 0)"))
        return values[0]

    def _put(self, slot: Slot, value: str, mask: str | None) -> str:
        """Return the statement that writes a slot. For sums over channels, thread i writes the column i further on."""
        output, size = self.plan.outputs[slot.operand], self.problem.polynomial.output_sizes[slot.operand]
        is_atomic, own_row = output.write is Write.ATOMIC, output.write is Write.EACH_PROGRAM
        row = "program" if own_row else self._row(self.problem.output_addressing[slot.operand])
        start = f"{row} * {output.layers * size}"
        if not slot.stride:
            start += " + thread" if is_atomic else f" + block * {size} + thread"
        column = output.first_layer[self.number, slot] * size + slot.offset
        arguments = f"{self._address(f'out{slot.operand}', slot.stride, start, column)}, {value}"
        arguments += f", mask={mask}" if mask else ""
        return f'tl.atomic_add({arguments}, sem="relaxed")' if is_atomic else f"tl.store({arguments})"

    def literal(self, value: float) -> str:
        # A bare float that is assigned to a name becomes float32.
        return f"tl.full((), {value!r}, tl.{self.problem.dtype})"

    def assign(self, name: str, expression: str) -> str:
        return f"{name} = {expression}"

    def write(self, slot: Slot, value: str, uniform: bool) -> str:
        if slot in self.sums:
            return f"{self.sums[slot]} += {value}"
        return self._put(slot, f"{self._zeros(slot)} + {value}" if uniform else value, self.mask)

    def hoist(self, expression: str, varies: Varies) -> str:
        """A value that all of a thread's channels share is computed where it is first needed, and only there."""
        return self._remembered(expression)

    def running_sum(self, output: Slot) -> str | None:
        return self.sums.get(output)

    def own_channels(self, value: str) -> list[str]:
        width = self.work.width
        return [value] if width == 1 else self._columns(f"tl.broadcast_to({value}, ({LANES}, {width}))", width)


def _by_best_order(terms: Sequence[Term]) -> list[list[Term]]:
    """Set apart the gradient of the harmonics. It has no harmonic as a factor, so another nesting suits it."""
    parts = defaultdict(list)
    for term in terms:
        parts[not term[0].output.stride and all(factor.stride for factor in term[0].factors)].append(term)
    return [parts[key] for key in sorted(parts)]
