"""What a trace took for granted about its sizes. Each such condition is proved, checked in the package, or refused."""

from collections.abc import Collection, Iterator

import sympy
import torch

from equi_export.compiler.log import warn
from equi_export.compiler.tracing.diagnosis import Condition, LocatingShapeEnv
from equi_export.compiler.tracing.proof import Bounds, at_least, is_proved
from equi_export.package.errors import ExportError

aten = torch.ops.aten
# How far to search for the least size at which an op such as x[5:][1] finds its row.
_LARGEST_FLOOR = 256


def settle_conditions(
    graph: torch.fx.Graph, environment: LocatingShapeEnv, declared: Bounds, required: Collection[sympy.Symbol]
) -> tuple[Bounds, list[sympy.Basic]]:
    """Return the bounds of each size, and the other conditions, that the package has to check.

    Args:
        graph, environment: What the tracer recorded.
        declared: The range that the user gave each free size.
        required: The sizes that must work over all of that range, such as a potential's.
    """
    bounds = {size: _bounds(environment, size, low) for size, (low, _) in declared.items()}
    of_ops = [one for one in _needs_of_ops(graph, environment) if one.free_symbols <= bounds.keys()]
    for need in of_ops:
        bounds |= _with_floor(need, bounds)

    for question, line in environment.unguarded_questions():
        if question.free_symbols <= bounds.keys() and not is_proved(question, bounds):
            narrower = _without_0_or_1(question, bounds, required)
            if narrower is None:
                raise _refusal(Condition(question, line))
            bounds |= narrower
            warn(
                f"found that the model's code takes another path for a size of 0 or 1, at {line}. The package refuses "
                "those sizes. To say that this is meant, give the size a `min` in `dynamic_shapes`."
            )

    unproved = [Condition(need, "an op of the model") for need in of_ops if not is_proved(need, bounds)]
    for i, (guard, line) in enumerate(zip(environment.guards, environment.lines)):
        condition = environment.replace(guard.expr)
        if not condition.free_symbols <= bounds.keys() or environment.is_routine(i):
            continue
        if i in environment.asked_by_user:
            # torch has narrowed `bounds` to fit this very branch, so they would prove anything.
            if not is_proved(condition, declared):
                raise _refusal(Condition(condition, line))
        elif not is_proved(condition, at_least(2, bounds)):  # torch's own ops work alike at sizes 0 and 1
            unproved.append(Condition(condition, line))
    for one in unproved:
        if one.expression.free_symbols & set(required) or not _is_on_integers(one.expression):
            raise _refusal(one)
    return bounds, list(dict.fromkeys(one.expression for one in unproved))


def _refusal(condition: Condition) -> ExportError:
    return ExportError(
        f"the model's code path depends on a size at {condition.line}: it was traced with {condition.expression}, "
        "which may not hold for other sizes. Remove that branch, or fix or bound the size with `dynamic_shapes`."
    )


def _is_on_integers(condition: sympy.Basic) -> bool:
    """A package can check no other kind of condition."""
    if isinstance(condition, sympy.And | sympy.Or):
        return all(map(_is_on_integers, condition.args))
    return bool(condition.is_Relational and all(side.is_integer for side in condition.args))


def _bounds(environment: LocatingShapeEnv, symbol: sympy.Symbol, least: int) -> tuple[int, int | None]:
    limits = environment.var_to_range[symbol]
    bounded = isinstance(limits.upper, sympy.Integer) and limits.upper < 2**40
    routine = all(environment.is_routine(i) for i, guard in enumerate(environment.guards) if guard.expr.has(symbol))
    lower = int(limits.lower) - 2 if routine or limits.lower == 2 else int(limits.lower)
    return max(lower, least), int(limits.upper) if bounded else None


def _needs_of_ops(graph: torch.fx.Graph, environment: LocatingShapeEnv) -> Iterator[sympy.Basic]:
    """Yield what x[1], x[:2] and x[1:].squeeze() need. The tracer notes none of it: it takes sizes to be 2 or more."""
    for node in graph.nodes:
        if node.target in (aten.select.int, aten.slice.Tensor) and len(node.args) > 2:
            source, dim, start, *rest = node.args
            size = source.meta["val"].shape[dim]
            if not isinstance(size, torch.SymInt) or not isinstance(start, int):
                continue
            if node.target is aten.select.int:
                yield sympy.Ge(environment.replace(size.node.expr), max(start + 1, -start), evaluate=False)
            elif isinstance(length := node.meta["val"].shape[dim], int) and rest and length:
                yield sympy.Ge(environment.replace(size.node.expr), max(start + length, -start), evaluate=False)
        elif node.target in (aten.squeeze.default, aten.squeeze.dim, aten.squeeze.dims):
            shape = node.args[0].meta["val"].shape
            dims = node.args[1] if len(node.args) > 1 else range(len(shape))
            for size in (shape[dim] for dim in ([dims] if isinstance(dims, int) else dims) if shape):
                # An input's own size of 1 is among the sizes that a package is verified at.
                if isinstance(size, torch.SymInt) and not (formula := environment.replace(size.node.expr)).is_Atom:
                    yield sympy.Ne(formula, 1, evaluate=False)


def _with_floor(need: sympy.Basic, bounds: Bounds) -> Bounds:
    """Return the bounds of the sizes in `need`, raised to where it begins to hold."""
    own = {size: bounds[size] for size in need.free_symbols}
    for least in range(_LARGEST_FLOOR if isinstance(need, sympy.Ge) else 0):
        if is_proved(need, {size: (low, low) for size, (low, _) in at_least(least, own).items()}):
            return at_least(least, own)
    return own


def _without_0_or_1(question: sympy.Basic, bounds: Bounds, required: Collection[sympy.Symbol]) -> Bounds | None:
    """Return bounds under which the model's question always has the traced answer, or None if there are none."""
    optional = {size: bounds[size] for size in question.free_symbols if size not in required}
    tries = (at_least(least, optional) for least in (1, 2))
    return next((narrower for narrower in tries if is_proved(question, bounds | narrower)), None)
