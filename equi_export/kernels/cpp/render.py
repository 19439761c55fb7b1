"""A problem as C++ source. The outer loop takes a block of one group's rows."""

import hashlib
from importlib import resources

from equi_export.kernels.cpp import streaming
from equi_export.kernels.cpp.dialect import CppDialect, steady_inputs
from equi_export.kernels.cpp.passes import STAND_IN, Piece, ProductPass, channel_passes, product_passes
from equi_export.kernels.schedule import Problem, Schedule, schedule
from equi_export.polynomial.form import PER_ROW, Term

_HELD_SUMS = 20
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
    operands = ", ".join(f"{{{size}, {k}}}" for size, k in zip(problem.sizes, problem.addressing))
    counts = f"{len(polynomial.input_sizes)}, {len(polynomial.output_sizes)}"
    return "\n".join(
        [
            _scheduling(problem, plan),
            read_sources("kernel.h", "lanes.h"),
            "namespace {",
            "using namespace equi_export;",
            f"using T = {'float' if problem.dtype == 'float32' else 'double'};",
            f"constexpr int BLOCK = {_block_rows(problem, plan)};",
            "void run(Rows rows, int64_t end) {",
            f"void* const* const groups = rows[{_telling_operand(problem, plan)}];",
            "for (int64_t first = 0; first < end;) {",
            "const int count = block_length<BLOCK>(groups, first, end);",
            *_row_pointers(problem, plan),
            *(line for channels in plan.passes for line in _channel_loops(problem, plan, channels)),
            "first += count;",
            "}",
            "}",
            f"const Operand operands[] = {{{operands}}};",
            "}",
            f'extern "C" const equi_export::Kernel {symbol(problem)} = ',
            f"{{sizeof(T), {counts}, operands, {plan.group}, {problem.work}, run}};",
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


def _telling_operand(problem: Problem, plan: Schedule) -> int:
    """Return an operand that has one row for each group, so that its address tells the groups apart."""
    return max(range(len(problem.sizes)), key=lambda i: (problem.addressing[i] == plan.group, problem.sizes[i]))


def _row_pointers(problem: Problem, plan: Schedule) -> list[str]:
    declarations, body = streaming.rows_ahead(problem, plan)
    inputs = len(problem.input_addressing)
    for i in range(inputs):
        declarations.append(f"const T* in{i}[BLOCK];")
        body.append(f"in{i}[r] = static_cast<const T*>(rows[{i}][first + r]);")
    for i, (k, size) in enumerate(zip(problem.output_addressing, problem.polynomial.output_sizes)):
        declarations.append(f"T* out{i}[BLOCK];")
        body.append(f"out{i}[r] = static_cast<T*>(rows[{inputs + i}][first + r]);")
        if k == PER_ROW and i not in plan.overwritten and size:
            body.append(f"__builtin_memset(out{i}[r], 0, sizeof(T) * {size});")
    fetches = [
        f"if (!first || groups[first - 1] != groups[first]) prefetch(in{i}[0], {problem.sizes[i]});"
        for i in sorted(steady_inputs(problem, plan))
    ]
    return [*declarations, "for (int r = 0; r < count; ++r) {", *body, "}", *fetches]


def _channel_loops(problem: Problem, plan: Schedule, channels: int) -> list[str]:
    terms = [term for term in problem.polynomial.terms if term[0].channels == channels]
    dialect = CppDialect(problem, plan, terms)
    if passes := channel_passes(problem, plan, terms):
        loops = _channels_innermost(problem, plan, dialect, passes)
    else:
        loops = _rows_innermost(problem, plan, dialect, terms)
    scalars = [f"scalars[r][{i}] = {expression};" for expression, i in dialect.scalars.items()]
    totals = [
        f"y{slot.operand}[{slot.offset}] {'=' if slot.operand in plan.overwritten else '+='} "
        f"sums[r][{i} / Tile::WIDTH][{i} % Tile::WIDTH];"
        for slot, i in dialect.reduced.items()
    ]
    lines = ["{", f"using Tile = Lanes<T, {channels}>;", "using V = Tile::Vector;"]
    lines += [f"T scalars[BLOCK][{len(scalars) + 1}];", *_each_row(problem, scalars)]
    return [*lines, *loops, *_each_row(problem, totals), "}"]


def _rows_innermost(problem: Problem, plan: Schedule, dialect: CppDialect, terms: list[Term]) -> list[str]:
    """The loops are: a tile of channels, a pass, the block's rows. Sums over channels stay vectors until the end."""
    passes = product_passes(problem, plan, terms) or [
        ProductPass(one.terms, {slot: [(1.0, slot)] for slot in one.held if slot.stride})
        for one in plan.passes[dialect.channels]
    ]
    count = len(dialect.reduced)
    lines = [f"V sums[BLOCK][{count + 1}];", *_each_row(problem, [f"sums[r][{i}] = V{{}};" for i in range(count)])]
    lines += [f"for (int64_t tile = 0; tile < {dialect.channels}; tile += Tile::WIDTH) {{", "const Tile lanes(tile);"]
    for number, one in enumerate(passes):
        dialect.vectors = []
        emitter = dialect.emitter(dict.fromkeys(held for mix in one.mixes.values() for _, held in mix))
        emitter.add(one.terms)
        lines += ["{", *_steady_pointers(dialect)]
        lines += [f"const V steady{i} = {expression};" for i, expression in enumerate(dialect.vectors)]
        lines += [f"V {name}{{}};" for name in dialect.held.values()]
        prefetches = streaming.prefetches(problem, plan, dialect.channels, number, len(passes))
        lines += _each_row(problem, [*prefetches, *emitter.lines])
        for slot, mix in one.mixes.items():
            total = " + ".join(f"{dialect.literal(c)} * {dialect.held[held]}" for c, held in mix)
            lines.append(f"lanes.add<{slot.stride}>(out{slot.operand}[0], {slot.offset}, {total});")
        lines.append("}")
    return [*lines, "}", *_each_row(problem, [f"sum_each<T, {count}>(sums[r]);"] * bool(count))]


def _channels_innermost(problem: Problem, plan: Schedule, dialect: CppDialect, passes: list[list[Piece]]) -> list[str]:
    """The loops are: as many tiles as have their hoisted values in the first cache, the rows, a pass, those tiles."""
    dialect.sums, dialect.vector_name = "own", "steady[u][{}]"
    each_tile = [
        "#pragma GCC unroll 1",
        "for (int u = 0; u < TILES && start + u < Tile::COUNT; ++u) {",
        "const int64_t tile = (start + u) * Tile::WIDTH;",
        "const Tile lanes(tile);",
    ]
    count = len(dialect.reduced)
    body = [f"V own[{count}]{{}};"]
    for number, pieces in enumerate(passes):
        last_use = {m.output: piece for piece in pieces for m, _ in piece if m.output.stride}
        emitter = dialect.emitter(last_use)
        read = {slot for piece in pieces for m, _ in piece for slot in problem.polynomial.read_by(m)}
        emitter.loaded = {slot: emitter.define(dialect.load(slot)) for slot in sorted(read) if not slot.stride}
        emitter.loaded |= {slot: name for slot, name in dialect.held.items() if slot.operand == STAND_IN}
        before = len(emitter.lines)
        for piece in pieces:
            emitter.add(piece)
            emitter.lines += [
                f"lanes.add<{slot.stride}>(y{slot.operand}, {slot.offset}, {name});"
                for slot, name in dialect.held.items()
                if last_use[slot] is piece and slot.operand != STAND_IN
            ]
        prefetches = [] if number else streaming.prefetches(problem, plan, dialect.channels, 0, 1)
        body += ["{", *emitter.lines[:before], *each_tile, *prefetches]
        body += [*(f"V {name}{{}};" for name in dialect.held.values()), *emitter.lines[before:], "}", "}"]
    body += [f"sum_each<T, {count}>(own);", "for (int i = 0; i < SUMS; ++i) sums[r][i] += own[i];"]
    hoisted = [f"steady[u][{i}] = {expression};" for i, expression in enumerate(dialect.vectors)]
    return [
        f"constexpr int SUMS = ({count} - 1) / Tile::WIDTH + 1, TILES = Tile::that_fit({len(hoisted) + 1});",
        f"V sums[BLOCK][SUMS], steady[TILES][{len(hoisted) + 1}];",
        *_each_row(problem, ["for (V& sum : sums[r]) sum = V{};"]),
        "for (int start = 0; start < Tile::COUNT; start += TILES) {",
        *[*each_tile, *_steady_pointers(dialect), *hoisted, "}"],
        *_each_row(problem, body),
        "}",
    ]


def _steady_pointers(dialect: CppDialect) -> list[str]:
    return [f"const T* x{i} = in{i}[0];" for i in sorted(dialect.steady)]


def _each_row(problem: Problem, body: list[str]) -> list[str]:
    return [
        "for (int r = 0; r < count; ++r) {",
        *(f"const T* x{i} = in{i}[r];" for i in range(len(problem.input_addressing))),
        *(f"T* y{i} = out{i}[r];" for i in range(len(problem.output_addressing))),
        *body,
        "}",
    ]
