"""Finding how much of a model's work is tensor products and messages that no kernel of ours has taken over."""

import math
from collections import Counter
from collections.abc import Mapping
from typing import Any

import sympy
import torch
from torch import fx

from equi_export.compiler.indexing.spellings import as_sum
from equi_export.compiler.log import warn
from equi_export.kernels.registry import lookup
from equi_export.package.manifest import Manifest

aten, ours = torch.ops.aten, torch.ops.equi_export
_LARGE_SHARE = 0.3
# A product in such an op costs several of a kernel's or of BLAS's, because its short axes do not fill the vectors.
_PLAIN_COST = 4
# A number of an edge's message goes to memory and back, as does its gradient. That takes as long as several products.
_MESSAGE_COST = 4
# Products for each row of the longest axis. Fewer than this cost little, whatever their share.
_FEW_PRODUCTS = 2000


def measure_unfused_work(module: fx.GraphModule, traced_sizes: Mapping[sympy.Expr, int]) -> Manifest:
    """Estimate the share of the work that is products between the small axes of each row, and warn if it is large."""
    longest = max([1, *(hint for size, hint in traced_sizes.items() if not size.is_number)])

    def number(size: Any) -> int:
        """A size that is data, such as that of the distinct edges, counts as half of the longest."""
        size = size.meta["val"] if isinstance(size, fx.Node) else size
        expression = sympy.sympify(size.node.expr if isinstance(size, torch.SymInt) else size)
        return int(expression.xreplace({x: traced_sizes.get(x, longest // 2) for x in expression.free_symbols}))

    def shape(node: Any) -> list[int]:
        return list(map(number, node.meta["val"].shape))

    fused, unfused = 0, Counter[str]()
    node: Any
    for node in module.graph.nodes:
        op = getattr(node.target, "overloadpacket", None)
        if op in (ours.cpp_polynomial, ours.triton_polynomial):
            fused += number(node.args[4]) * sum(monomial.channels for monomial, _ in lookup(node.args[0]).terms)
        elif op in (aten.mm, aten.addmm):
            fused += math.prod(shape(node)) * shape(node.args[-1])[0]
        elif op in (ours.multiply_blocks, ours.triton_multiply_blocks):
            widths = shape(node.args[0])[1], shape(node)[1]
            fused += shape(node)[0] * max(widths) * min(*widths, 128)  # blocks are seldom deeper than that
        elif op is aten.bmm and min(shape(node)[1:] + shape(node.args[0])[2:]) < 16:  # too small for BLAS
            unfused[f"bmm, to rows of {shape(node)[1:]}"] += math.prod(shape(node)) * shape(node.args[0])[2]
        elif op is aten.mul and _is_outer_product(node):
            unfused[f"mul, to rows of {shape(node)[1:]}"] += math.prod(shape(node))
        elif op is not None and (found := as_sum(node)) and math.prod(shape(node)[1:]) > 1:
            unfused[f"a sum over edges, of rows of {shape(node)[1:]}"] += _MESSAGE_COST * math.prod(shape(found.values))
    share = _PLAIN_COST * unfused.total() / max(fused + _PLAIN_COST * unfused.total(), 1)
    if share > _LARGE_SHARE and unfused.total() > _FEW_PRODUCTS * longest:
        warn(
            f"left about {share:.0%} of this model's work unfused, most of all {unfused.most_common(1)[0][0]}. The "
            "package is right, but slower than with tensor products from e3nn, cuEquivariance or equi_export, whose "
            "results go straight into the sum over edges."
        )
    return {"unfused_share": round(share, 3)}


def _is_outer_product(node: fx.Node) -> bool:
    """Whether it has two or more axes in each row, and an operand that varies along some of those but not all."""

    def axes(x: fx.Node) -> int:
        return sum(isinstance(size, int) and size > 1 for size in getattr(x.meta.get("val"), "shape", ()))

    return any(0 < axes(x) < axes(node) for x in node.all_input_nodes)
