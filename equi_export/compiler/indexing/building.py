"""Adding nodes to a traced graph, with the shapes that later passes read."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.indexing.spellings import rows_of

aten = torch.ops.aten


def add(before: fx.Node, op: Any, *args: Any, **kwargs: Any) -> fx.Node:
    with before.graph.inserting_before(before):
        node = before.graph.call_function(op, args, kwargs)
    args, kwargs = fx.map_arg((args, kwargs), lambda x: x.meta["val"])  # type: ignore[assignment]
    with mode_of(before.graph), torch.no_grad():
        node.meta["val"] = op(*args, **kwargs)
    return node


def mode_of(graph: fx.Graph) -> Any:
    """Return the context in which ops give shapes alone, as they did when the graph was traced."""
    return graph.find_nodes(op="placeholder")[0].meta["val"].fake_mode


def dense(before: fx.Node, node: fx.Node) -> fx.Node:
    if node.meta["val"].is_contiguous():
        return node
    return add(before, aten.clone.default, node, memory_format=torch.contiguous_format)


def with_other_rows(before: fx.Node, node: fx.Node, operands: Mapping[fx.Node, fx.Node], count: fx.Node) -> fx.Node:
    """Return the same op on other operands, which have `count` rows."""

    def argument(x: fx.Node) -> fx.Node:
        size = x.meta.get("val")
        return count if isinstance(size, torch.SymInt) and size.node.expr == rows_of(node) else operands.get(x, x)

    args: Any = fx.map_arg(node.args, argument)
    if node.target in (aten.view.default, aten._unsafe_view.default):
        # With no rows, a size of -1 could be anything. The strides may differ from those that the view was traced on.
        shape = [count, *map(int, node.meta["val"].shape[1:])]
        return add(before, aten.view.default, dense(before, args[0]), shape)
    return add(before, node.target, *args, **fx.map_arg(node.kwargs, argument))  # type: ignore[arg-type]


def bring_before(anchor: fx.Node, *nodes: fx.Node) -> bool:
    """Move what these nodes need in front of `anchor`. If they need `anchor` itself, move nothing and return False."""
    late: set[fx.Node] = set()
    pending = list(nodes)
    while pending:
        if (node := pending.pop()) >= anchor and node not in late:
            late.add(node)
            pending += node.all_input_nodes
    for node in sorted(late) if anchor not in late else ():
        anchor.prepend(node)
    return anchor not in late


def free_zeros(graph: fx.Graph) -> None:
    """`messages.new_zeros(...)` reads only a type from the messages, but would keep them alive."""
    for node in list(graph.nodes):
        value = node.meta.get("val")
        if node.target is aten.new_zeros.default and isinstance(value, Tensor) and rows_of(node):
            node.replace_all_uses_with(
                add(node, aten.zeros.default, node.args[1], dtype=value.dtype, device=value.device)
            )
            graph.erase_node(node)
