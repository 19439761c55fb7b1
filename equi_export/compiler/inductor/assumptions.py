"""What Inductor assumes about sizes. It goes by the example's, and writes no check of that into a package."""

from collections.abc import Mapping, Sequence
from typing import Any

import sympy
import torch
from torch.export import ExportedProgram

from equi_export.compiler.tracing.proof import Bounds, at_least, is_proved
from equi_export.torch_private.tracing import first_symbol

# With no bound on a size, Inductor picks 32-bit offsets if they serve the example. With one, it picks 64-bit offsets
# wherever they could overflow. This bound lets a single axis keep 32 bits, with room for a last, partial block.
LARGEST_GPU_SIZE = 2**31 - 2**20

# These functions of Inductor choose between two codes that are both right at every size.
_TUNING = ("need_use_acc_helper",)


def unproven_assumptions(
    program: ExportedProgram, shapes: Sequence[Sequence[sympy.Expr]], bounds: Bounds
) -> list[sympy.Basic]:
    """Return the conditions that compiling `program` relied on, and that are not proved for all sizes within `bounds`.

    `shapes` has the sizes of each input tensor, in the symbols that `bounds` and the conditions use.
    """
    names = set(program.graph_signature.user_inputs)
    inputs = [node.meta.get("val") for node in program.graph.find_nodes(op="placeholder") if node.name in names]
    tensors = [x for x in inputs if isinstance(x, torch.Tensor)]
    pairs = [pair for x, shape in zip(tensors, shapes, strict=True) for pair in zip(x.shape, shape)]
    free: list[Any] = [(size, ours) for size, ours in pairs if isinstance(size, torch.SymInt)]
    if not free:
        return []
    symbols = {first_symbol(size): ours for size, ours in free}
    conditions = [
        guard.expr.xreplace(symbols)
        for guard in free[0][0].node.shape_env.guards
        if guard.expr.free_symbols <= symbols.keys() and not any(name in str(guard.sloc) for name in _TUNING)
    ]
    # Like the tracer, Inductor writes code for sizes from 2 that serves 0 and 1 too. Verification runs at both.
    return [one for one in dict.fromkeys(conditions) if not is_proved(one, at_least(2, bounds))]


def margin(condition: sympy.Basic) -> sympy.Expr:
    """Return an integer expression that is negative just where `condition` fails. A shim takes no booleans."""
    if isinstance(condition, sympy.And | sympy.Or):
        return (sympy.Min if isinstance(condition, sympy.And) else sympy.Max)(*map(margin, condition.args))
    excess = condition.lhs - condition.rhs
    distance = sympy.Max(excess, -excess, evaluate=False)
    margins: Mapping[str, sympy.Expr] = {
        ">=": excess,
        ">": excess - 1,
        "<=": -excess,
        "<": -excess - 1,
        "==": -distance,
        "!=": distance - 1,
    }
    return margins[condition.rel_op]
