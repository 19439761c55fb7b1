"""From a model to one functional ATen graph with symbolic sizes.

`torch.export` cannot see through `autograd.grad`, so the model is traced with `make_fx` first.
That tracer forgets what it assumed about sizes. Here those assumptions are collected, and each
becomes a check in the package or an error.
"""

from __future__ import annotations

import contextlib
import itertools
import random
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor
from torch._dynamo.source import ConstantSource
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import DimDynamic, GuardOnDataDependentSymNode, ShapeEnv
from torch.utils import _pytree as pytree

from equi_export.aoti.rewrites import pin_default_dtype
from equi_export.aoti.signature import Axis, Signature
from equi_export.package.errors import ExportError

# The tracer takes sizes 0 and 1 as fixed, so they are traced at this size.
_STAND_IN_SIZE = 7
_LIBRARIES = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), str(Path(contextlib.__file__)), "<")


class Traced(NamedTuple):
    graph: torch.fx.GraphModule  # flat tensors in, flat tensors out
    outputs: Any  # the model's outputs, as fake tensors
    shapes: list[list[sympy.Expr]]
    hints: list[list[int]]  # the sizes that were traced
    bounds: dict[sympy.Symbol, tuple[int, int | None]]
    labels: dict[sympy.Symbol, str]

    def describe(self, sizes: Sequence[Any]) -> list[int | str]:
        """Sizes as the manifest gives them: numbers, names and formulas."""
        names = {symbol: sympy.Symbol(label) for symbol, label in self.labels.items()}
        expressions = [sympy.sympify(s.node.expr if isinstance(s, torch.SymInt) else s) for s in sizes]
        return [int(e) if e.is_number else str(e.xreplace(names)) for e in expressions]


def trace(model: torch.nn.Module, signature: Signature, axes: list[dict[int, Axis]], differentiable: bool = False) -> Traced:
    """A `differentiable` graph does not detach its inputs and outputs."""
    tensors = list(signature.tensors.values())
    small = [(i, dim) for i, x in enumerate(tensors) for dim in axes[i] if x.shape[dim] < 2]
    # A size of 1 may be a batch of one row or an axis that is meant to broadcast. Try the most
    # batches first: all together, then the leading axes, then each alone.
    attempts = [small, [axis for axis in small if axis[1] == 0], *([axis] for axis in small)]
    for enlarged in dict.fromkeys(map(tuple, filter(None, attempts))):
        with contextlib.suppress(Exception):
            traced = _trace(model, signature, axes, enlarged, differentiable)
            if _accepts_example(traced, tensors):
                return traced
    try:
        return _trace(model, signature, axes, (), differentiable)
    except GuardOnDataDependentSymNode as error:
        raise ExportError(
            f"the model branches on a tensor's value, or turns one into a Python number, at {_user_line(error)}. "
            "A package cannot do that: use torch.where, or torch.cond for whole branches."
        ) from error


def _accepts_example(traced: Traced, tensors: Sequence[Tensor]) -> bool:
    pairs = [(e, size) for shape, x in zip(traced.shapes, tensors) for e, size in zip(shape, x.shape)]
    values = {expression: size for expression, size in pairs if expression.is_Symbol}
    return all(expression.xreplace(values) == size for expression, size in pairs)


def _user_line(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_LIBRARIES)]
    return f"{frames[-1].filename}:{frames[-1].lineno}" if frames else "an unknown line"


class _LocatingShapeEnv(ShapeEnv):
    """Remembers the line of the user's code behind each assumption about a size."""

    def __init__(self) -> None:
        # Duck shaping would tie together all sizes that happen to be equal in the example.
        super().__init__(duck_shape=False)
        self.lines: list[str] = []

    def evaluate_expr(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        result = super().evaluate_expr(*args, **kwargs)
        if len(self.guards) > len(self.lines):
            own = (frame for frame in reversed(traceback.extract_stack()) if not frame.filename.startswith(_LIBRARIES))
            line = next((f"{frame.filename}:{frame.lineno}" for frame in own), "an unknown line")
            self.lines += [line] * (len(self.guards) - len(self.lines))
        return result


def _trace(
    model: torch.nn.Module, signature: Signature, axes: list[dict[int, Axis]], enlarged: Sequence[tuple[int, int]], differentiable: bool
) -> Traced:
    environment = _LocatingShapeEnv()
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True, static_shapes=True)
    named: dict[str, Any] = {}
    fakes, hints = [], []
    for i, x in enumerate(signature.tensors.values()):
        hints.append([_STAND_IN_SIZE if (i, dim) in enlarged else size for dim, size in enumerate(x.shape)])
        sizes: list[Any] = list(hints[i])
        for dim, axis in axes[i].items():
            if sizes[dim] > 1:
                key = axis.name or f"input{i}_axis{dim}"
                sizes[dim] = named[key] = named[key] if key in named else _new_size(environment, key, sizes[dim], axis)
        with mode:
            fakes.append(torch.empty(sizes, dtype=x.dtype, device=x.device))
    symbols = [[size.node.expr if isinstance(size, torch.SymInt) else size for size in fake.shape] for fake in fakes]
    results = []

    def run(*tensors: Tensor) -> list[Tensor]:
        cut = (lambda x: x) if differentiable else Tensor.detach
        inputs = [cut(x).requires_grad_(like.requires_grad) for x, like in zip(tensors, signature.tensors.values())]
        args, kwargs = signature.call_with(inputs)
        results.append(model(*args, **kwargs))
        return [cut(leaf) for leaf in pytree.tree_leaves(results[0]) if isinstance(leaf, Tensor)]

    with torch.enable_grad(), mode:
        graph = make_fx(run, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    shapes = [[environment.replace(sympy.sympify(size)) for size in shape] for shape in symbols]
    _check_required_axes(signature, axes, symbols, shapes, environment)
    free = list(dict.fromkeys(size for size in itertools.chain(*shapes) if size.is_Symbol))
    needed = _smallest_sizes(graph, environment)
    bounds = {symbol: _bounds(environment, symbol, needed[symbol]) for symbol in free}
    _check_guards(environment, bounds)
    given = {environment.replace(size.node.expr): name for name, size in named.items() if not name.startswith("input")}
    labels = {symbol: given.get(symbol, f"n{i}") for i, symbol in enumerate(free)}

    pin_default_dtype(graph)
    with torch.no_grad(), mode:
        graph = make_fx(torch.func.functionalize(graph), tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    return Traced(graph, results[0], shapes, hints, bounds, labels)


def _new_size(environment: ShapeEnv, name: str, hint: int, axis: Axis) -> Any:
    source = ConstantSource(f"size_{len(environment.var_to_range)}")
    symbol = environment.create_symbol(hint, source, DimDynamic.DYNAMIC)
    if axis.lower > 2 or axis.upper is not None:
        environment.constrain_symbol_range(symbol, max(axis.lower, 2), axis.upper or torch.iinfo(torch.int64).max)  # type: ignore[arg-type]
    return environment.create_symintnode(symbol, hint=hint, source=source)


def _smallest_sizes(module: torch.fx.GraphModule, environment: ShapeEnv) -> Counter[sympy.Expr]:
    """The tracer takes every size to be at least 2, so x[1] and x[:2] leave no guard behind."""
    needed: Counter[sympy.Expr] = Counter()
    for node in module.graph.nodes:
        if node.target in (torch.ops.aten.select.int, torch.ops.aten.slice.Tensor) and len(node.args) > 2:
            source, dim, start, *rest = node.args
            size = source.meta["val"].shape[dim]
            if not isinstance(size, torch.SymInt) or not isinstance(start, int):
                continue
            if node.target is torch.ops.aten.select.int:
                reach = max(start + 1, -start)
            elif isinstance(length := node.meta["val"].shape[dim], int):
                reach = max(start + length, -start) if rest and length else 0
            else:
                continue
            needed |= Counter({environment.replace(size.node.expr): reach})
    return needed


def _bounds(environment: ShapeEnv, symbol: sympy.Symbol, needed: int) -> tuple[int, int | None]:
    limits = environment.var_to_range[symbol]
    bounded = isinstance(limits.upper, sympy.Integer) and limits.upper < 2**40
    return int(limits.lower) if limits.lower > 2 else needed, int(limits.upper) if bounded else None


def _check_required_axes(
    signature: Signature,
    axes: list[dict[int, Axis]],
    symbols: list[list[Any]],
    shapes: list[list[sympy.Expr]],
    environment: _LocatingShapeEnv,
) -> None:
    for name, own_axes, own_symbols, shape in zip(signature.tensors, axes, symbols, shapes):
        for dim, axis in own_axes.items():
            if axis.required and shape[dim].is_number:
                lines = (
                    line
                    for guard, line in zip(environment.guards, environment.lines)
                    if guard.expr.has(own_symbols[dim])
                )
                raise ExportError(
                    f"axis {dim} of {name} has to stay dynamic, but the model fixes it at {shape[dim]}, at "
                    f"{next(lines, 'an unknown line')}. len(tensor), int(size) and TorchScript code do that: "
                    "use tensor.shape[0] and plain Python."
                )


def _check_guards(environment: _LocatingShapeEnv, bounds: dict[sympy.Symbol, tuple[int, int | None]]) -> None:
    """Refuse a graph that is right only for some of the sizes that its package would accept."""
    for guard, line in zip(environment.guards, environment.lines):
        condition = environment.replace(guard.expr)
        if condition.free_symbols <= bounds.keys():
            for sizes in _sample_sizes(condition, bounds):
                if not condition.subs(sizes):
                    raise ExportError(
                        f"the model's code path depends on a size at {line}: it was traced with {condition}, which "
                        f"fails for {sizes}. Remove that branch, or fix the size with `dynamic_shapes`."
                    )


def _sample_sizes(
    condition: sympy.Basic, bounds: dict[sympy.Symbol, tuple[int, int | None]]
) -> Iterator[dict[sympy.Symbol, int]]:
    generator = random.Random(0)
    near = [abs(int(number)) + step for number in condition.atoms(sympy.Integer) for step in (-1, 0, 1)]
    for size, alike in itertools.product([*range(2, 12), *near, 1009], (True, False)):
        sizes = {symbol: size if alike else generator.randint(2, 2 * size + 2) for symbol in condition.free_symbols}
        yield {s: min(max(n, 2, bounds[s][0]), bounds[s][1] or n + 2) for s, n in sizes.items()}
