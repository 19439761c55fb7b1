"""A problem as C++ source.

The loops are: a block of one group's rows, a tile of channels, a pass, the block's rows.
"""

from __future__ import annotations

import hashlib
from importlib import resources

from equi_export.kernels.arithmetic import emit
from equi_export.kernels.schedule import Pass, Problem, Schedule, schedule
from equi_export.polynomial.form import PER_ROW, SHARED, Slot

_HELD_SUMS = 16
# Long enough to pay for writing the held sums, short enough for the block's inputs to stay in cache.
_BLOCK_ROWS = 8


def read_sources(*names: str) -> str:
    """The hand-written C++ files beside this module, joined."""
    return "\n".join(resources.files(__package__).joinpath(name).read_text("utf-8") for name in names)


def symbol(problem: Problem) -> str:
    identity = repr((problem.polynomial.digest, problem.addressing, problem.dtype))
    return "equi_kernel_" + hashlib.sha256(identity.encode()).hexdigest()[:16]


def render(problem: Problem) -> str:
    """A translation unit that defines the `equi_export::Kernel` called `symbol(problem)`."""
    polynomial, plan = problem.polynomial, schedule(problem, _HELD_SUMS)
    holds = any(one.held for passes in plan.passes.values() for one in passes)
    sizes = (*polynomial.input_sizes, *polynomial.output_sizes)
    operands = ", ".join(f"{{{size}, {k}}}" for size, k in zip(sizes, problem.addressing))
    work = sum(monomial.channels for monomial, _ in polynomial.terms)
    counts = f"{len(polynomial.input_sizes)}, {len(polynomial.output_sizes)}"
    return "\n".join(
        [
            read_sources("kernel.h", "lanes.h"),
            "namespace {",
            "using namespace equi_export;",
            f"using T = {'float' if problem.dtype == 'float32' else 'double'};",
            f"constexpr int BLOCK = {_BLOCK_ROWS if holds else 1};",
            "void run(const Job& job, int64_t begin, int64_t end) {",
            "for (int64_t first = begin; first < end;) {",
            "const int count = block_length<BLOCK>(job, first, end);",
            *_row_pointers(problem, plan),
            *(line for channels in plan.passes for line in _channel_loop(problem, plan, channels)),
            "first += count;",
            "}",
            "}",
            f"const Operand operands[] = {{{operands}}};",
            "}",
            f'extern "C" const equi_export::Kernel {symbol(problem)} = ',
            f"{{sizeof(T), {counts}, operands, {plan.group}, {work}, run}};",
        ]
    )


def _row_pointers(problem: Problem, plan: Schedule) -> list[str]:
    declarations, body = [], []
    for i, (k, size) in enumerate(zip(problem.input_addressing, problem.polynomial.input_sizes)):
        row = {PER_ROW: "row", SHARED: "0"}.get(k, f"job.indices[{k}][row]")
        declarations.append(f"const T* in{i}[BLOCK];")
        body.append(f"in{i}[r] = static_cast<const T*>(job.inputs[{i}]) + {row} * {size};")
    for i, (k, size) in enumerate(zip(problem.output_addressing, problem.polynomial.output_sizes)):
        declarations.append(f"T* out{i}[BLOCK];")
        if k != PER_ROW:
            body.append(f"out{i}[r] = static_cast<T*>(job.targets[{i}][first + r]);")
            continue
        body.append(f"out{i}[r] = static_cast<T*>(job.outputs[{i}]) + row * {size};")
        if i not in plan.overwritten and size:
            body.append(f"__builtin_memset(out{i}[r], 0, sizeof(T) * {size});")
    loop = ["for (int r = 0; r < count; ++r) {", "const int64_t row = job.order[first + r];", *body, "}"]
    return declarations + loop


def _channel_loop(problem: Problem, plan: Schedule, channels: int) -> list[str]:
    passes = plan.passes[channels]
    # Sums over channels stay vectors until the last tile.
    reduced = sorted({m.output for one in passes for m, _ in one.terms if m.output.stride == 0})
    lines = ["{", f"using Tile = Lanes<T, {channels}>;", "using V = Tile::Vector;"]
    if reduced:
        lines.append(f"V sums[BLOCK][{len(reduced)}] = {{}};")
    lines += [f"for (int64_t tile = 0; tile < {channels}; tile += Tile::WIDTH) {{", "const Tile lanes(tile);"]
    for one in passes:
        lines += _CppPass(one, reduced, plan.overwritten).lines(problem)
    lines += ["}", "for (int r = 0; r < count; ++r) {"]
    for i, slot in enumerate(reduced):
        operator = "=" if slot.operand in plan.overwritten else "+="
        lines.append(f"out{slot.operand}[r][{slot.offset}] {operator} sum_lanes<T>(sums[r][{i}]);")
    return [*lines, "}", "}"]


class _CppPass:
    """The C++ dialect of the arithmetic emitter, for one pass."""

    def __init__(self, one: Pass, reduced: list[Slot], overwritten: frozenset[int]) -> None:
        self.terms = one.terms
        self.held = {slot: f"held{i}" for i, slot in enumerate(one.held) if slot.stride}
        self.reduced = {slot: i for i, slot in enumerate(reduced)}
        self.overwritten = overwritten

    def lines(self, problem: Problem) -> list[str]:
        return [
            "{",
            *(f"V {name}{{}};" for name in self.held.values()),
            "for (int r = 0; r < count; ++r) {",
            *(f"const T* x{i} = in{i}[r];" for i in range(len(problem.input_addressing))),
            *(f"T* y{i} = out{i}[r];" for i in range(len(problem.output_addressing))),
            *emit(self.terms, self),
            "}",
            *(f"lanes.add<{s.stride}>(out{s.operand}[0] + {s.offset}, {name});" for s, name in self.held.items()),
            "}",
        ]

    def load(self, slot: Slot) -> str:
        if slot.stride == 0:
            return f"x{slot.operand}[{slot.offset}]"
        return f"lanes.load<{slot.stride}>(x{slot.operand} + {slot.offset})"

    def literal(self, value: float) -> str:
        return f"T({value!r})"

    def assign(self, name: str, expression: str) -> str:
        return f"const auto {name} = {expression};"

    def write(self, slot: Slot, value: str, uniform: bool) -> str:
        value = f"V{{}} + {value}" if uniform else value
        if slot in self.reduced:
            return f"sums[r][{self.reduced[slot]}] += lanes.masked({value});"
        if slot in self.held:
            return f"{self.held[slot]} += {value};"
        action = "store" if slot.operand in self.overwritten else "add"
        return f"lanes.{action}<{slot.stride}>(y{slot.operand} + {slot.offset}, {value});"
