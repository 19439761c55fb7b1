"""The C++ dialect of the arithmetic emitter."""

from collections.abc import Iterable, Sequence

from equi_export.kernels.arithmetic import Emitter, Varies
from equi_export.kernels.schedule import Problem, Schedule
from equi_export.polynomial.form import Slot, Term

_MOST_LANES = 16


def steady_inputs(problem: Problem, plan: Schedule) -> set[int]:
    """With a lone index, the groups are elements, whose many weights are better read where they are."""
    return {i for i, k in enumerate(problem.input_addressing) if problem.convolves and k == plan.group}


class CppDialect:
    """For the terms of one channel count. It collects the values that leave the innermost loop."""

    def __init__(self, problem: Problem, plan: Schedule, terms: Sequence[Term]) -> None:
        self.problem, self.overwritten, self.channels = problem, plan.overwritten, terms[0][0].channels
        self.steady = steady_inputs(problem, plan)
        self.reduced = {slot: i for i, slot in enumerate(sorted({m.output for m, _ in terms if not m.output.stride}))}
        self.scalars: dict[str, int] = {}  # one for each row
        self.vectors: list[str] = []  # one for each tile
        self.held: dict[Slot, str] = {}
        self.sums, self.vector_name = "sums[r]", "steady{}"

    def emitter(self, held: Iterable[Slot]) -> Emitter:
        """Return an emitter for a loop's body, in which the `held` outputs are summed in variables."""
        self.held = {slot: f"held{i}" for i, slot in enumerate(held) if slot.stride}
        return Emitter(self, self.problem.polynomial.definitions, self if self.channels > 1 else None)

    def hoist(self, expression: str, varies: Varies) -> str:
        if varies is Varies.BY_ROW:
            return f"scalars[r][{self.scalars.setdefault(expression, len(self.scalars))}]"
        self.vectors.append(expression)
        return self.vector_name.format(len(self.vectors) - 1)

    def running_sum(self, output: Slot) -> str | None:
        fills_tiles = self.channels % _MOST_LANES == 0  # otherwise some lanes are masked
        is_summed = output in self.reduced and fills_tiles
        return f"{self.sums}[{self.reduced[output]}]" if is_summed else self.held.get(output)

    def load(self, slot: Slot) -> str:
        if slot.stride == 0:
            return f"x{slot.operand}[{slot.offset}]"
        return f"lanes.load<{slot.stride}, {slot.run}>(x{slot.operand}, {slot.offset})"

    def literal(self, value: float) -> str:
        return f"T({value!r})"

    def assign(self, name: str, expression: str) -> str:
        return f"const auto {name} = {expression};"

    def write(self, slot: Slot, value: str, uniform: bool) -> str:
        value = f"V{{}} + {value}" if uniform else value
        if slot in self.reduced:
            return f"{self.sums}[{self.reduced[slot]}] += lanes.masked({value});"
        if slot in self.held:
            return f"{self.held[slot]} += {value};"
        action = "store" if slot.operand in self.overwritten else "add"
        return f"lanes.{action}<{slot.stride}>(y{slot.operand}, {slot.offset}, {value});"
