"""A program, whose steps all run on one tile of atoms before the next tile begins, and its C++ for tiles.cpp."""

import hashlib
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from equi_export.kernels.cpp import render
from equi_export.kernels.schedule import Problem
from equi_export.polynomial.form import PER_ROW

NO_TENSOR = -1
FLAGS = ("-fopenmp-simd",)
# What a formula may call.
_FUNCTIONS = """
T sigmoid(T x) { return 1 / (1 + std::exp(-x)); }
T silu_slope(T x) { const T s = sigmoid(x); return s * (1 + x * (1 - s)); }
"""


class Place(NamedTuple):
    """Where a step finds an operand. Tensors are numbered through the program's inputs and then its outputs."""

    tensor: int  # NO_TENSOR for a value that exists only in the tile
    row_bytes: int
    addressing: int  # PER_ROW, SHARED, or the tensor that is its index
    offset: int = 0  # in the tile's memory: the bytes that other values have before it, for each atom or edge


class Formula(NamedTuple):
    """An op on each column, with `{0}` for its first input. An operand of one column is broadcast, or summed into."""

    expression: str
    widths: tuple[int, ...]  # of the inputs, and then of the output


class Step(NamedTuple):
    work: Problem | Formula | None  # None is a block product
    on_edges: bool
    inputs: tuple[Place, ...]
    outputs: tuple[Place, ...]


@dataclass(frozen=True)
class Program:
    dtype: str
    steps: tuple[Step, ...]
    receivers: int  # the tensor that has each edge's atom
    classes: int  # the one that has each atom's element, or NO_TENSOR
    atom_bytes: int  # of the tile's memory
    edge_bytes: int
    output_sizes: tuple[int, ...]

    @property
    def problems(self) -> dict[str, Problem]:
        return {render.symbol(step.work): step.work for step in self.steps if isinstance(step.work, Problem)}

    @cached_property
    def symbol(self) -> str:
        return "equi_program_" + hashlib.sha256(f"{self._definition} {self.output_sizes}".encode()).hexdigest()[:16]

    @property
    def source(self) -> str:
        """A translation unit that defines the `equi_export::Program` called `symbol`. It needs the `problems`."""
        kernels = [f'extern "C" const equi_export::Kernel {name};' for name in self.problems]
        exported = f'extern "C" const equi_export::Program {self.symbol} = program;'
        return "\n".join(["#include <cmath>", render.read_sources("kernel.h"), *kernels, self._definition, exported])

    @cached_property
    def _definition(self) -> str:
        lines = ["namespace {", "using namespace equi_export;"]
        lines += [f"using T = {'float' if self.dtype == 'float32' else 'double'};", _FUNCTIONS]
        steps = []
        for i, (work, on_edges, inputs, outputs) in enumerate(self.steps):
            lines += [f"void run{i}(Rows rows, int64_t visits) {{", *_body(work), "}"]
            lines.append(f"const Place places{i}[] = {braces(*(braces(*place) for place in inputs + outputs))};")
            steps.append(braces(f"run{i}", int(on_edges), len(inputs), len(inputs + outputs), f"places{i}"))
        on_edges_work = sum(step.work.work for step in self.steps if step.on_edges and isinstance(step.work, Problem))
        tensors = (self.receivers, self.classes, braces(*self._widest_table))
        fields = braces("sizeof(T)", on_edges_work, len(steps), "steps", *tensors, self.atom_bytes, self.edge_bytes)
        return "\n".join(
            [*lines, f"const Step steps[] = {braces(*steps)};", f"constexpr Program program{fields};", "}"]
        )

    @property
    def _widest_table(self) -> Place:
        tables = [
            place
            for work, _, inputs, _ in self.steps
            if isinstance(work, Problem)
            for place, k in zip(inputs, work.addressing)
            if k == work.table_addressing != PER_ROW
        ]
        return max(tables, key=lambda place: place.row_bytes, default=Place(NO_TENSOR, 0, PER_ROW))


def braces(*fields: object) -> str:
    return "{" + ", ".join(map(str, fields)) + "}"


def _body(work: Problem | Formula | None) -> list[str]:
    if work is None:
        return ["multiply_step<T>(rows, visits);"]
    if isinstance(work, Problem):
        return [f"{render.symbol(work)}.run(rows, visits);"]
    *inputs, output = [f"x{i}[{'column' if width > 1 else 0}]" for i, width in enumerate(work.widths)]
    value, columns = work.expression.format(*inputs), f"for (int column = 0; column < {max(work.widths)}; ++column)"
    if work.widths[-1] == max(work.widths):
        loop = ["#pragma omp simd", f"{columns} {output} = {value};"]
    else:
        loop = ["T sum = 0;", "#pragma omp simd reduction(+ : sum)", f"{columns} sum += {value};", f"{output} = sum;"]
    pointers = [f"T* __restrict x{i} = static_cast<T*>(rows[{i}][visit]);" for i in range(len(work.widths))]
    return ["for (int64_t visit = 0; visit < visits; ++visit) {", *pointers, *loop, "}"]
