"""Dividing a CPU kernel's narrow input by a number for each row, in the place of its wide result.

A MACE divides each atom's messages by its density. Their gradient would otherwise exist twice.
"""

import operator
from typing import Any

import torch
from torch import fx

from equi_export.compiler.passes.tiles import is_idle_view
from equi_export.kernels.call import Call
from equi_export.kernels.registry import lookup
from equi_export.polynomial.form import PER_ROW
from equi_export.polynomial.weights import is_linear_in
from equi_export.torch_private.tracing import written_alike

aten = torch.ops.aten


def divide_before_kernels(module: fx.GraphModule) -> None:
    graph = module.graph
    division: Any
    for division in graph.find_nodes(op="call_function", target=aten.div.Tensor):
        result, divisors = division.args
        while isinstance(result, fx.Node) and len(result.users) == 1 and is_idle_view(result):
            result = result.args[0]
        if (found := _narrow_operand(result, divisors)) is None:
            continue
        kernel, operand = found
        inputs = list(kernel.args[2])
        with graph.inserting_before(kernel):
            inputs[operand] = graph.call_function(aten.div.Tensor, (inputs[operand], divisors))
        inputs[operand].meta["val"] = kernel.args[2][operand].meta["val"] / divisors.meta["val"]
        kernel.update_arg(2, inputs)
        division.replace_all_uses_with(division.args[0])
        graph.erase_node(division)
    module.recompile()


def _narrow_operand(result: Any, divisors: Any) -> tuple[Any, int] | None:
    """Return the kernel whose only result this is, and an input that it is proportional to, if that is narrower."""
    if not isinstance(divisors, fx.Node) or getattr(result, "target", None) is not operator.getitem:
        return None
    kernel, value, of_rows = result.args[0], result.meta["val"], divisors.meta["val"]
    if kernel.target is not torch.ops.equi_export.cpp_polynomial.default or len(result.users) > 1 or divisors > kernel:
        return None
    if not torch.is_tensor(of_rows) or of_rows.dtype != value.dtype or len(kernel.users) > 1:
        return None
    polynomial, call = lookup(kernel.args[0]), Call._make(kernel.args[1:])
    if call.addressing[len(call.inputs) :] != [PER_ROW] or not written_alike([*of_rows.shape], [value.shape[0], 1]):
        return None
    narrow = [i for i, size in enumerate(polynomial.input_sizes) if size < value.shape[1]]
    fit = [i for i in narrow if call.addressing[i] == PER_ROW and is_linear_in(polynomial, i)]
    return (kernel, fit[0]) if fit and not polynomial.definitions else None
