"""Which nodes of a graph can be steps of a program, and what each reads and writes."""

import math
import operator
from typing import Any, NamedTuple

import torch
from torch import fx

from equi_export.kernels.call import Call
from equi_export.kernels.cpp.program import Formula
from equi_export.kernels.problems import problem_of
from equi_export.kernels.schedule import Problem, heaviest_addressing
from equi_export.polynomial.form import PER_ROW, SHARED
from equi_export.torch_private.tracing import written_alike

aten = torch.ops.aten
KERNEL, _PRODUCT = torch.ops.equi_export.cpp_polynomial.default, torch.ops.equi_export.multiply_blocks.default
_FORMULAS = {
    aten.add.Tensor: "{0} + {1}",
    aten.sub.Tensor: "{0} - {1}",
    aten.mul.Tensor: "{0} * {1}",
    aten.div.Tensor: "{0} / {1}",
    aten.neg.default: "-{0}",
    aten.silu.default: "{0} * sigmoid({0})",
    aten.silu_backward.default: "{0} * silu_slope({1})",
}
# A value of an edge that is no wider than its vector costs little memory, and Inductor is quicker at it.
_NARROW = 3


class Operand(NamedTuple):
    value: fx.Node
    index: Any  # PER_ROW, SHARED, or the node that it is gathered or summed through


class Task(NamedTuple):
    """A step before its operands have places."""

    work: Problem | Formula | None
    on_edges: bool
    inputs: list[Operand]
    outputs: list[Operand]

    @property
    def convolves(self) -> bool:
        return self.on_edges and isinstance(self.work, Problem) and self.work.convolves


def width(node: fx.Node) -> int:
    shape = node.meta["val"].shape
    return int(shape[-1]) if shape else 1


def is_wide(node: fx.Node) -> bool:
    return width(node) > _NARROW


def maker_of(value: Any) -> fx.Node:
    return value.args[0] if value.target is operator.getitem else value


class Tiling(NamedTuple):
    """The edges of some convolutions, and the atoms that they group those by."""

    receivers: fx.Node
    edges: str  # this and the next are the formulas of sizes
    atoms: str

    @classmethod
    def of(cls, kernel: Any) -> "Tiling | None":
        call: Any = Call._make(kernel.args[1:])
        problem = problem_of(kernel.args[0], call.addressing, kernel.meta["val"][0].dtype)
        if not problem.convolves or (group := heaviest_addressing(problem)) < 0:
            return None
        values = [*(x.meta["val"] for x in call.inputs), *kernel.meta["val"]]
        edges, atoms = call.indices[group].meta["val"].shape[0], values[call.addressing.index(group)].shape[0]
        return None if written_alike(edges, atoms) else cls(call.indices[group], str(edges), str(atoms))

    def stays_in_tile(self, operand: Operand) -> bool:
        """Whether a tile uses only the rows of its own atoms or edges."""
        if operand.index is self.receivers:
            return written_alike(operand.value.meta["val"].shape[0], self.atoms)
        return operand.index == PER_ROW

    def task(self, node: Any) -> Task | None:
        if node.target is KERNEL:
            return self._of_kernel(node)
        value = node.meta.get("val")
        if not _is_float(value) or value.ndim != 2 or (on_edges := self._is_of_edges(value.shape[0])) is None:
            return None
        if node.target is _PRODUCT and not on_edges:
            x, classes, weights, plan, _ = node.args
            constants = [Operand(weights, SHARED), Operand(plan, SHARED)]
            inputs = [Operand(x, PER_ROW), Operand(classes, SHARED if classes is plan else PER_ROW), *constants]
            return Task(None, on_edges, inputs, [Operand(node, PER_ROW)])
        if node.kwargs or not isinstance(value.shape[1], int):
            return None
        if node.target is aten.sum.dim_IntList and node.args[1:] in (([1], True), ([-1], True)):
            return _of_formula(node, "{0}", node.args[:1], on_edges)
        return _of_formula(node, _FORMULAS[node.target], node.args, on_edges) if node.target in _FORMULAS else None

    def _is_of_edges(self, rows: Any) -> bool | None:
        return True if written_alike(rows, self.edges) else False if written_alike(rows, self.atoms) else None

    def _of_kernel(self, node: Any) -> Task | None:
        call: Any = Call._make(node.args[1:])
        problem = problem_of(node.args[0], call.addressing, node.meta["val"][0].dtype)
        on_edges = self._is_of_edges(call.rows.meta["val"] if isinstance(call.rows, fx.Node) else call.rows)
        results = sorted(node.users, key=lambda item: item.args[1])
        if on_edges is None or len(results) != len(call.output_rows) or not all(problem.sizes):
            return None
        indices = [k if k < 0 else call.indices[k] for k in call.addressing]
        operands = list(map(Operand, [*call.inputs, *results], indices))
        task = Task(problem, on_edges, operands[: len(call.inputs)], operands[len(call.inputs) :])
        if problem.convolves and Tiling.of(node) != self:
            return None
        # Only edges may add to rows outside the tile, and only through another index than that of the receivers.
        fits = [self.stays_in_tile(y) or (on_edges and y.index is not self.receivers) for y in task.outputs]
        return task if all(fits) else None


def _is_float(value: Any) -> bool:
    return torch.is_tensor(value) and value.dtype in (torch.float32, torch.float64) and value.device.type == "cpu"


def _of_formula(node: fx.Node, expression: str, arguments: Any, on_edges: bool) -> Task | None:
    result, inputs, texts = node.meta["val"], list[Operand](), []
    for argument in arguments:
        if isinstance(argument, int | float) and math.isfinite(argument):
            texts.append(f"T({float(argument)!r})")
            continue
        value: Any = argument.meta.get("val") if isinstance(argument, fx.Node) else None
        if not _is_float(value) or value.dtype != result.dtype:
            return None
        is_per_row = value.ndim == 2 and written_alike(value.shape[0], result.shape[0])
        row_shape = value.shape[is_per_row:]
        if not all(isinstance(n, int) and n for n in row_shape) or math.prod(row_shape[:-1]) != 1:
            return None
        texts.append(f"{{{len(inputs)}}}")
        inputs.append(Operand(argument, PER_ROW if is_per_row else SHARED))
    formula = Formula(expression.format(*texts), (*(width(x.value) for x in inputs), width(node)))
    return Task(formula, on_edges, inputs, [Operand(node, PER_ROW)])
