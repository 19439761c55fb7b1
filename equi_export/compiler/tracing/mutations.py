"""Making a graph functional without tracing it again, where its in-place ops change only values that are their own."""

from typing import Any

import torch
from torch import fx

from equi_export.torch_private.tracing import OpOverload, schema_of, written_alike

aten = torch.ops.aten


def remove_plain_mutations(module: fx.GraphModule) -> bool:
    """Return whether the graph is now functional, and has each op's shapes. Ops must be giving shapes alone."""
    node: Any
    for node in module.graph.nodes:
        if not hasattr(node.target, "namespace"):
            continue
        if not isinstance(node.target, OpOverload):  # a branch or a loop, with a graph of its own
            return False
        if schema_of(node.target).returns and "val" not in node.meta:
            return False
        if schema_of(node.target).is_mutable:
            if (twin := _functional_twin(node)) is None:
                return False
            node.target = twin
    module.recompile()
    return True


def _functional_twin(node: Any) -> OpOverload | None:
    name, overload = node.target.__name__.split(".")
    is_in_place = (
        node.target.namespace == "aten" and name.endswith("_") and torch.Tag.inplace_view not in node.target.tags
    )
    twin = getattr(getattr(aten, name[:-1], None), overload, None) if is_in_place else None
    if twin is None or schema_of(twin).is_mutable or not _is_fresh(node.args[0]) or len(node.args[0].users) > 1:
        return None
    if [one.name for one in schema_of(twin).arguments] != [one.name for one in schema_of(node.target).arguments]:
        return None
    args, kwargs = fx.map_arg((node.args, node.kwargs), lambda x: x.meta["val"])
    old, new = node.meta["val"], twin(*args, **kwargs)
    return twin if written_alike(*((x.dtype, x.shape, x.stride()) for x in (old, new))) else None


def _is_fresh(node: Any) -> bool:
    """Whether no other tensor has this one's memory."""
    op = getattr(node, "target", None)
    if not isinstance(op, OpOverload) or op.namespace != "aten" or op is aten._unsafe_view.default:
        return False
    return all(result.alias_info is None for result in schema_of(op).returns)
