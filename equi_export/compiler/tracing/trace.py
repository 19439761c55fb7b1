"""From a model to one functional ATen graph with symbolic sizes.

`torch.export` cannot see through `autograd.grad`, so the model is traced with `make_fx` first.
That tracer forgets what it assumed about sizes. Here those assumptions are collected, and each
is proved, or becomes a check in the package or an error.
"""

import contextlib
import itertools
import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch import Tensor

from equi_export.compiler.tracing.conditions import settle_conditions
from equi_export.compiler.tracing.diagnosis import LocatingShapeEnv, check_frozen_axes, explaining_failures
from equi_export.compiler.tracing.mutations import remove_plain_mutations
from equi_export.compiler.tracing.proof import Bounds, is_proved
from equi_export.compiler.tracing.rewrites import pin_default_dtype, read_sizes_from_inputs, spell_out_view_copies
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.torch_private.core import pytree
from equi_export.torch_private.tracing import FakeTensorMode, ShapeEnv, make_fx, new_size

# The tracer takes sizes 0 and 1 as fixed, so they are traced at this size.
_STAND_IN_SIZE = 7
# AOTInductor returns tensors alone, so a number leaves the graph as one of rank 0.
OUTPUT_TYPES = (Tensor, bool, int, float, torch.SymBool, torch.SymInt, torch.SymFloat)


class Traced(NamedTuple):
    graph: torch.fx.GraphModule  # flat tensors in, flat tensors out
    outputs: Any  # the model's outputs, as fake tensors
    shapes: list[list[sympy.Expr]]
    hints: list[list[int]]  # the sizes that were traced
    bounds: Bounds
    labels: dict[sympy.Symbol, str]
    assumptions: Sequence[sympy.Basic] = ()  # further conditions on the sizes, which the package checks

    @property
    def traced_sizes(self) -> dict[sympy.Expr, int]:
        return dict(zip(itertools.chain(*self.shapes), itertools.chain(*self.hints)))

    def accepts(self, sizes: Mapping[sympy.Symbol, int]) -> bool:
        """Whether the package takes these values of its free sizes."""
        within = all(low <= sizes[size] <= (high or sizes[size]) for size, (low, high) in self.bounds.items())
        return within and all(is_proved(one, {s: (n, n) for s, n in sizes.items()}) for one in self.assumptions)

    def describe(self, sizes: Sequence[Any]) -> list[int | str]:
        """Sizes as the manifest gives them: numbers, names and formulas."""
        names = {symbol: sympy.Symbol(label) for symbol, label in self.labels.items()}
        expressions = [sympy.sympify(s.node.expr if isinstance(s, torch.SymInt) else s) for s in sizes]
        return [int(e) if e.is_number else str(e.xreplace(names)) for e in expressions]


def trace(
    model: torch.nn.Module, signature: Signature, axes: list[dict[int, Axis]], differentiable: bool = False
) -> Traced:
    """Trace with as many free sizes as possible. A `differentiable` graph does not detach its inputs and outputs."""
    tensors = list(signature.tensors.values())
    small = [(i, dim) for i, x in enumerate(tensors) for dim in axes[i] if x.shape[dim] < 2]
    # A size of 1 may be a batch of one row or an axis that is meant to broadcast. Try the most
    # batches first: all together, then the leading axes, then each alone.
    attempts = [small, [axis for axis in small if axis[1] == 0], *([axis] for axis in small)]
    enlarged = next(
        (
            one
            for one in dict.fromkeys(map(tuple, attempts))
            if one and _runs(model, signature, _enlarged(tensors, one))
        ),
        (),
    )
    if enlarged:
        with contextlib.suppress(Exception):
            traced = _trace(model, signature, axes, enlarged, differentiable)
            if _accepts_example(traced, tensors):
                return traced
    with explaining_failures():
        return _trace(model, signature, axes, (), differentiable)


def _enlarged(tensors: Sequence[Tensor], axes: Sequence[tuple[int, int]]) -> list[list[int]]:
    return [[_STAND_IN_SIZE if (i, dim) in axes else n for dim, n in enumerate(x.shape)] for i, x in enumerate(tensors)]


def _runs(model: torch.nn.Module, signature: Signature, shapes: Sequence[Sequence[int]]) -> bool:
    """Whether the model takes inputs of these shapes. That costs a small part of a trace."""
    try:
        with torch.enable_grad(), FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True), _quiet():
            args, kwargs = signature.call_with(
                [
                    torch.empty(shape, dtype=x.dtype, device=x.device, requires_grad=x.requires_grad)
                    for shape, x in zip(shapes, signature.tensors.values())
                ]
            )
            model(*args, **kwargs)
    except Exception:
        return False
    return True


def _accepts_example(traced: Traced, tensors: Sequence[Tensor]) -> bool:
    pairs = [(e, size) for shape, x in zip(traced.shapes, tensors) for e, size in zip(shape, x.shape)]
    values = {expression: size for expression, size in pairs if expression.is_Symbol}
    return all(expression.xreplace(values) == size for expression, size in pairs) and traced.accepts(values)


def _trace(
    model: torch.nn.Module,
    signature: Signature,
    axes: list[dict[int, Axis]],
    enlarged: Sequence[tuple[int, int]],
    differentiable: bool,
) -> Traced:
    environment = LocatingShapeEnv()
    mode = FakeTensorMode(shape_env=environment, allow_non_fake_inputs=True, static_shapes=True)
    named: dict[str, Any] = {}
    fakes, hints = [], _enlarged(list(signature.tensors.values()), enlarged)
    for i, x in enumerate(signature.tensors.values()):
        sizes: list[Any] = list(hints[i])
        for dim, axis in axes[i].items():
            if sizes[dim] > 1:
                key = (axis.name or f"input{i}_axis{dim}") + "'" * axis.without_ghosts
                sizes[dim] = named[key] = named[key] if key in named else _new_size(environment, sizes[dim], axis)
        with mode:
            fakes.append(torch.empty(sizes, dtype=x.dtype, device=x.device))
    symbols = [[size.node.expr if isinstance(size, torch.SymInt) else size for size in fake.shape] for fake in fakes]
    declared = {own[dim]: axis for own, given in zip(symbols, axes) for dim, axis in given.items()}
    results = []

    def run(*tensors: Tensor) -> list[Tensor]:
        cut = (lambda x: x) if differentiable else Tensor.detach
        inputs = [cut(x).requires_grad_(like.requires_grad) for x, like in zip(tensors, signature.tensors.values())]
        args, kwargs = signature.call_with(inputs)
        results.append(model(*args, **kwargs))
        return [cut(_as_tensor(leaf)) for leaf in pytree.tree_leaves(results[0]) if isinstance(leaf, OUTPUT_TYPES)]

    def runs_if_larger(changed: Sequence[tuple[int, int]]) -> bool:
        shapes = [[size + ((i, dim) in changed) for dim, size in enumerate(one)] for i, one in enumerate(hints)]
        return _runs(model, signature, shapes)

    with torch.enable_grad(), mode, environment.watching():
        graph = make_fx(run, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    shapes = [[environment.replace(sympy.sympify(size)) for size in shape] for shape in symbols]
    check_frozen_axes(signature.tensors, axes, symbols, environment, runs_if_larger)
    free = list(dict.fromkeys(size for size in itertools.chain(*shapes) if size.is_Symbol))
    ranges: Bounds = {size: (declared[size].lower, declared[size].upper) for size in free}
    required = [size for size in free if declared[size].required]
    bounds, assumptions = settle_conditions(graph.graph, environment, ranges, required)
    given = {
        environment.replace(size.node.expr): name.rstrip("'")
        for name, size in named.items()
        if not name.startswith("input")
    }
    labels = {symbol: given.get(symbol, f"n{i}") for i, symbol in enumerate(free)}

    pin_default_dtype(graph)
    with torch.no_grad(), mode:
        # A second trace takes as long as the first. It also writes the sizes that the first has fixed as numbers.
        if shapes != symbols or not remove_plain_mutations(graph):
            functional = torch.func.functionalize(graph)
            graph = make_fx(functional, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    read_sizes_from_inputs(graph)
    spell_out_view_copies(graph)
    return Traced(graph, results[0], shapes, hints, bounds, labels, assumptions)


def trace_again(module: torch.fx.GraphModule, mode: FakeTensorMode) -> None:
    """Replace the graph's calls of Python functions with the ops that those run."""
    module.recompile()
    fakes = [node.meta["val"] for node in module.graph.find_nodes(op="placeholder")]
    with torch.no_grad(), mode:
        traced = make_fx(module, tracing_mode="symbolic", _allow_non_fake_inputs=True)(*fakes)
    for node in traced.graph.find_nodes(op="get_attr"):
        value = getattr(traced, node.target)
        module.register_buffer(node.target, value) if isinstance(value, Tensor) else setattr(module, node.target, value)
    module.graph = traced.graph


def _as_tensor(output: Any) -> Tensor:
    if isinstance(output, Tensor):
        return output
    return torch.scalar_tensor(output, dtype=number_dtype(output), device="cpu")


def number_dtype(number: Any) -> torch.dtype:
    if isinstance(number, bool | torch.SymBool):
        return torch.bool
    return torch.int64 if isinstance(number, int | torch.SymInt) else torch.float64


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fake tensors log a stack trace for a failure that is expected."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        yield
    finally:
        logging.disable(previous)


def _new_size(environment: ShapeEnv, hint: int, axis: Axis) -> Any:
    size = new_size(environment, hint)
    if axis.lower > 2 or axis.upper is not None:
        upper = axis.upper or torch.iinfo(torch.int64).max
        environment.constrain_symbol_range(size.node.expr, max(axis.lower, 2), upper)
    return size
