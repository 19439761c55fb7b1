"""Joining a CPU convolution with the linear layer on its messages, and the derivatives of the two likewise."""

import operator
from typing import Any

import torch
from torch import fx

from equi_export.kernels import tiles  # noqa: F401  it defines the op below
from equi_export.kernels.call import Call
from equi_export.kernels.problems import problem_of
from equi_export.kernels.schedule import heaviest_addressing
from equi_export.torch_private.tracing import written_alike

aten, ours = torch.ops.aten, torch.ops.equi_export
_PRODUCT = ours.multiply_blocks.default


def tile_messages(module: fx.GraphModule) -> None:
    graph = module.graph
    kernel: Any
    for kernel in graph.find_nodes(op="call_function", target=ours.cpp_polynomial.default):
        call: Any = Call._make(kernel.args[1:])
        problem = problem_of(kernel.args[0], call.addressing, kernel.meta["val"][0].dtype)
        # The messages are the operand by whose index the kernel groups its edges.
        group = heaviest_addressing(problem)
        if not problem.convolves or call.addressing.count(group) != 1:
            continue
        operand = call.addressing.index(group)
        (_absorb_before if operand < len(call.inputs) else _absorb_after)(kernel, operand)
    graph.eliminate_dead_code()
    module.recompile()


def is_idle_view(node: Any) -> bool:
    return node.target is aten.view.default and written_alike(node.meta["val"].shape, node.args[0].meta["val"].shape)


def _absorb_before(kernel: Any, operand: int) -> None:
    inputs = list(kernel.args[2])
    product = inputs[operand]
    while len(product.users) == 1 and is_idle_view(product):
        product = product.args[0]
    if len(product.users) == 1 and product.target is _PRODUCT and inputs.count(inputs[operand]) == 1:
        inputs[operand] = product.args[0]
        kernel.update_arg(2, inputs)
        _join(kernel, operand, product)


def _absorb_after(kernel: Any, operand: int) -> None:
    number = operand - len(kernel.args[2])
    items = [user for user in kernel.users if user.target is operator.getitem and user.args[1] == number]
    readers = [reader for item in items for reader in item.users]
    while len(readers) == 1 and is_idle_view(readers[0]):
        readers = list(readers[0].users)
    if len(items) != 1 or len(readers) != 1 or (product := readers[0]).target is not _PRODUCT:
        return
    late = [x for x in product.args[1:4] if x > kernel]
    if all(x.op == "get_attr" for x in late):
        for constant in late:
            kernel.prepend(constant)
        _join(kernel, operand, product)
        items[0].meta["val"] = value = product.meta["val"]
        kernel.meta["val"] = [value if i == number else y for i, y in enumerate(kernel.meta["val"])]
        product.replace_all_uses_with(items[0])


def _join(kernel: fx.Node, operand: int, product: fx.Node) -> None:
    kernel.target = ours.cpp_polynomial_in_tiles.default
    kernel.args = (*kernel.args, operand, list(product.args[1:4]), product.args[4])
