"""C++ that prefetches a convolution's weights, and their gradients, one block of rows ahead.

A tile of channels takes a little from each path of each row, which no CPU's own prefetcher follows.
A potential's package has its weights in the order of reading, so it prefetches only the senders' rows that it adds to.
"""

from equi_export.kernels.schedule import Problem, Schedule
from equi_export.polynomial.form import PER_ROW, SHARED

# A block's rows and the next block's must both fit in a core's second-level cache.
_BLOCK_BYTES = 2**17
_FEWEST_ROWS = 8
_FEWEST_COLUMNS = 128


def _streamed(problem: Problem, plan: Schedule) -> dict[int, int]:
    """The size of each operand that is prefetched, by its number among the inputs and outputs."""
    polynomial = problem.polynomial
    laid_out = polynomial.definitions or any(f.stride > 1 for m, _ in polynomial.terms for f in m.factors)
    if not problem.convolves:
        return {}
    used = {operand for operand, _ in polynomial.dependencies}
    streams = {*problem.output_addressing} - {PER_ROW} if laid_out else {*problem.addressing}
    by_edge = {
        i: size
        for i, (size, k) in enumerate(zip(problem.sizes, problem.addressing))
        if k in streams - {SHARED, plan.group} and (i in used or i >= len(polynomial.input_sizes))
    }
    return {i: size for i, size in by_edge.items() if size == max(by_edge.values()) >= _FEWEST_COLUMNS}


def limit_block_rows(problem: Problem, plan: Schedule, rows: int) -> int:
    """`rows`, or fewer if a block of that many would push the prefetched ones out of the cache."""
    row_bytes = sum(_streamed(problem, plan).values()) * problem.itemsize
    return min(rows, max(_FEWEST_ROWS, _BLOCK_BYTES // row_bytes)) if row_bytes else rows


def rows_ahead(problem: Problem, plan: Schedule) -> tuple[list[str], list[str]]:
    """Declarations and statements that point at the streamed rows one block further on."""
    streamed, visit = _streamed(problem, plan), "visit_ahead<BLOCK>(first + r, end)"
    declarations = [f"const T* ahead{i}[BLOCK];" for i in streamed]
    return declarations, [f"ahead{i}[r] = static_cast<const T*>(rows[{i}][{visit}]);" for i in streamed]


def prefetches(problem: Problem, plan: Schedule, channels: int, number: int, passes: int) -> list[str]:
    """The statements for one pass. Each tile and pass fetches its share of a row, so that waiting overlaps work."""
    if channels != max(plan.passes):
        return []
    return [
        f"prefetch_share<{size}, Tile::COUNT * {passes}>(ahead{i}[r], tile / Tile::WIDTH * {passes} + {number});"
        for i, size in _streamed(problem, plan).items()
    ]
