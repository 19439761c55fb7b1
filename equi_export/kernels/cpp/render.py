"""A problem as C++ source.

The loops are: a block of one group's rows, a tile of channels, a pass, the block's rows.
"""

import hashlib
from importlib import resources

from equi_export.kernels.arithmetic import Emitter, Varies
from equi_export.kernels.cpp import streaming
from equi_export.kernels.schedule import Pass, Problem, Schedule, schedule
from equi_export.polynomial.form import PER_ROW, SHARED, Slot

_HELD_SUMS = 20
_MOST_LANES = 16
# Long enough to pay for writing the held sums, short enough for the block's inputs to stay in cache.
_BLOCK_ROWS = 32

# Bytes of stack for a block's sums and hoisted values.
_BLOCK_BYTES = 2**19
# GCC does not order instructions to save registers unless it is asked to. It is slow at that in a long loop.
_SCHEDULING = '#pragma GCC optimize("schedule-insns", "sched-pressure", "fp-contract=fast")'
_MOST_SCHEDULED_TERMS = 2000
_HAS_32_REGISTERS = "defined(__AVX512F__) || defined(__aarch64__)"
RUNTIME_SOURCES = (
    "kernel.h",
    "lanes.h",
    "threads.h",
    "visits.h",
    "runtime.cpp",
    "blocks.cpp",
    "tiles.cpp",
    "distinct.cpp",
)


def read_sources(*names: str) -> str:
    """The hand-written C++ files beside this module, joined."""
    return "\n".join(resources.files(__package__).joinpath(name).read_text("utf-8") for name in names)


def symbol(problem: Problem) -> str:
    identity = repr((problem.polynomial.digest, problem.addressing, problem.dtype))
    return "equi_kernel_" + hashlib.sha256(identity.encode()).hexdigest()[:16]


def render(problem: Problem) -> str:
    """A translation unit that defines the `equi_export::Kernel` called `symbol(problem)`."""
    polynomial, plan = problem.polynomial, schedule(problem, _HELD_SUMS)
    sizes = (*polynomial.input_sizes, *polynomial.output_sizes)
    operands = ", ".join(f"{{{size}, {k}}}" for size, k in zip(sizes, problem.addressing))
    work = sum(monomial.channels for monomial, _ in polynomial.terms)
    counts = f"{len(polynomial.input_sizes)}, {len(polynomial.output_sizes)}"
    return "\n".join(
        [
            _scheduling(problem, plan),
            read_sources("kernel.h", "lanes.h"),
            "namespace {",
            "using namespace equi_export;",
            f"using T = {'float' if problem.dtype == 'float32' else 'double'};",
            f"constexpr int BLOCK = {_block_rows(problem, plan)};",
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
            f"{{sizeof(T), {counts}, operands, {plan.group}, {problem.table_addressing}, {work}, run}};",
        ]
    )


def _scheduling(problem: Problem, plan: Schedule) -> str:
    if not problem.convolves or len(problem.polynomial.terms) > _MOST_SCHEDULED_TERMS:
        return ""
    # Where held sums already fill the 16 registers of AVX2, GCC's new order only spills more of them.
    holds_sums = any(one.held for passes in plan.passes.values() for one in passes)
    return f"#if {_HAS_32_REGISTERS}\n{_SCHEDULING}\n#endif" if holds_sums else _SCHEDULING


def _block_rows(problem: Problem, plan: Schedule) -> int:
    terms = problem.polynomial.terms
    row_bytes = 64 * len({m.output for m, _ in terms if m.output.stride == 0}) + 8 * len(terms) + 1
    most = streaming.limit_block_rows(problem, plan, min(_BLOCK_ROWS, _BLOCK_BYTES // row_bytes))
    return 1 if plan.group == PER_ROW else max(1, most)


def _row_pointers(problem: Problem, plan: Schedule) -> list[str]:
    declarations, body = streaming.rows_ahead(problem, plan)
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
    fetches = [
        f"if (first == begin || job.groups[first - 1] != job.groups[first]) prefetch(in{i}[0], {size});"
        for i, size in enumerate(problem.polynomial.input_sizes)
        if i in _steady_inputs(problem, plan)
    ]
    return declarations + loop + fetches


def _steady_inputs(problem: Problem, plan: Schedule) -> set[int]:
    """With a lone index, the groups are elements, whose many weights are better read where they are."""
    return {i for i, k in enumerate(problem.input_addressing) if problem.convolves and k == plan.group}


def _channel_loop(problem: Problem, plan: Schedule, channels: int) -> list[str]:
    # Sums over channels stay vectors until the last tile.
    reduced = sorted({m.output for one in plan.passes[channels] for m, _ in one.terms if m.output.stride == 0})
    scalars: dict[str, int] = {}
    body = []
    for number, one in enumerate(plan.passes[channels]):
        prefetches = streaming.prefetches(problem, plan, channels, number)
        body += _CppPass(problem, plan, one, reduced, scalars).lines(prefetches)
    lines = ["{", f"using Tile = Lanes<T, {channels}>;", "using V = Tile::Vector;"]
    lines += [f"V sums[BLOCK][{len(reduced) + 1}];", f"T scalars[BLOCK][{len(scalars) + 1}];"]
    lines += _each_row(
        problem,
        [
            *(f"sums[r][{i}] = V{{}};" for i in range(len(reduced))),
            *(f"scalars[r][{i}] = {expression};" for expression, i in scalars.items()),
        ],
    )
    lines += [f"for (int64_t tile = 0; tile < {channels}; tile += Tile::WIDTH) {{", "const Tile lanes(tile);"]
    totals = [f"sum_each<T, {len(reduced)}>(sums[r]);"] * bool(reduced)
    for i, slot in enumerate(reduced):
        total = f"sums[r][{i} / Tile::WIDTH][{i} % Tile::WIDTH]"
        totals.append(f"y{slot.operand}[{slot.offset}] {'=' if slot.operand in plan.overwritten else '+='} {total};")
    return [*lines, *body, "}", *_each_row(problem, totals), "}"]


def _each_row(problem: Problem, body: list[str]) -> list[str]:
    return [
        "for (int r = 0; r < count; ++r) {",
        *(f"const T* x{i} = in{i}[r];" for i in range(len(problem.input_addressing))),
        *(f"T* y{i} = out{i}[r];" for i in range(len(problem.output_addressing))),
        *body,
        "}",
    ]


class _CppPass:
    """The C++ dialect of the arithmetic emitter, for one pass."""

    def __init__(
        self, problem: Problem, plan: Schedule, one: Pass, reduced: list[Slot], scalars: dict[str, int]
    ) -> None:
        self.problem, self.terms, self.overwritten = problem, one.terms, plan.overwritten
        self.held = {slot: f"held{i}" for i, slot in enumerate(one.held) if slot.stride}
        self.reduced = {slot: i for i, slot in enumerate(reduced)}
        self.scalars = scalars
        self.vectors: list[str] = []
        self.steady = _steady_inputs(problem, plan)

    def lines(self, prefetches: list[str]) -> list[str]:
        has_channels = self.terms[0][0].channels > 1
        emitter = Emitter(self, self.problem.polynomial.definitions, self if has_channels else None)
        emitter.add(self.terms)
        return [
            "{",
            *(f"const T* x{i} = in{i}[0];" for i in sorted(self.steady)),
            *(f"const V steady{i} = {expression};" for i, expression in enumerate(self.vectors)),
            *(f"V {name}{{}};" for name in self.held.values()),
            *_each_row(self.problem, [*prefetches, *emitter.lines]),
            *(f"lanes.add<{s.stride}>(out{s.operand}[0], {s.offset}, {name});" for s, name in self.held.items()),
            "}",
        ]

    def hoist(self, expression: str, varies: Varies) -> str:
        if varies is Varies.BY_ROW:
            return f"scalars[r][{self.scalars.setdefault(expression, len(self.scalars))}]"
        self.vectors.append(expression)
        return f"steady{len(self.vectors) - 1}"

    def running_sum(self, output: Slot) -> str | None:
        fills_tiles = self.terms[0][0].channels % _MOST_LANES == 0  # otherwise some lanes are masked
        return f"sums[r][{self.reduced[output]}]" if output in self.reduced and fills_tiles else self.held.get(output)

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
            return f"sums[r][{self.reduced[slot]}] += lanes.masked({value});"
        if slot in self.held:
            return f"{self.held[slot]} += {value};"
        action = "store" if slot.operand in self.overwritten else "add"
        return f"lanes.{action}<{slot.stride}>(y{slot.operand}, {slot.offset}, {value});"
