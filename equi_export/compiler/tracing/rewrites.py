"""Exact rewrites of a traced, functional graph."""

import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.package.errors import ExportError
from equi_export.torch_private.core import pytree
from equi_export.torch_private.tracing import OpOverload, schema_of, written_alike

aten = torch.ops.aten
_CONTROL_FLOW = {torch.ops.higher_order.cond, torch.ops.higher_order.while_loop}


def simplify(module: fx.GraphModule) -> None:
    _refuse_mutation(module)
    for graph_module in graph_modules(module):
        _drop_aliases(graph_module.graph)
        _keep_booleans_in_tensors(graph_module.graph)
        _inline_fixed_sizes(graph_module)
        merge_repeats(graph_module.graph)
        graph_module.graph.eliminate_dead_code()
        fold_constants(graph_module)
        _lift_scalars(graph_module)
        graph_module.recompile()


def graph_modules(module: fx.GraphModule) -> Iterator[fx.GraphModule]:
    """The graph, and those of its branches and loop bodies."""
    return (one for one in list(module.modules()) if isinstance(one, fx.GraphModule))


def calls_ops_of_the_user(module: fx.GraphModule) -> bool:
    """Whether the graph has an op, or a Triton kernel, that is neither torch's own nor ours."""
    ops = {node.target for one in graph_modules(module) for node in one.graph.nodes} - _CONTROL_FLOW
    namespaces = {op.namespace for op in ops if hasattr(op, "namespace")}
    return any(name not in ("aten", "prims") and not name.startswith("equi_export") for name in namespaces)


def _refuse_mutation(module: fx.GraphModule) -> None:
    for node in module.graph.nodes:
        if isinstance(node.target, OpOverload) and schema_of(node.target).is_mutable:
            raise ExportError(
                f"the model changes an input or one of its own buffers in place ({node.target}). "
                "A package keeps no state and leaves its inputs alone: work on a clone."
            )


def _is_pure(node: fx.Node) -> bool:
    if node.op == "call_module":  # only a layer of ours is still a module in a traced graph
        return True
    is_op = isinstance(node.target, OpOverload)
    seeded = is_op and torch.Tag.nondeterministic_seeded in node.target.tags  # type: ignore[union-attr]
    return (
        node.op == "call_function" and (is_op or node.target is operator.getitem) and not (seeded or node.is_impure())
    )


def _drop_aliases(graph: fx.Graph) -> None:
    for node in list(graph.nodes):
        if node.target in (aten.detach.default, aten.alias.default) or _is_idle_view(node):
            node.replace_all_uses_with(node.args[0])
            graph.erase_node(node)


def _is_idle_view(node: Any) -> bool:
    if node.target is not aten.view.default or "val" not in node.meta or "val" not in node.args[0].meta:
        return False
    return written_alike(node.meta["val"].shape, node.args[0].meta["val"].shape)


def _keep_booleans_in_tensors(graph: fx.Graph) -> None:
    """AOTInductor mishandles `.item()` of a bool tensor. A branch and an output can take the tensor itself."""
    for item in graph.find_nodes(op="call_function", target=aten._local_scalar_dense.default):
        for user in list(item.users) if isinstance(item.meta.get("val"), torch.SymBool) else ():
            with graph.inserting_before(user):
                held = graph.call_function(aten.reshape.default, (item.args[0], []))
            if user.target is torch.ops.higher_order.cond and user.args[0] is item:
                user.update_arg(0, held)
            elif user.target is aten.scalar_tensor.default:
                user.target, user.args = aten._to_copy.default, (held,)


def _inline_fixed_sizes(module: fx.GraphModule) -> None:
    """Write fixed sizes into branches and loop bodies, because Inductor cannot pass them a plain int."""
    node: Any
    for node in module.graph.nodes:
        if node.target not in _CONTROL_FLOW:
            continue
        operands = node.args[3]
        bodies = node.args[1:3] if node.target is torch.ops.higher_order.cond else node.args[:2]
        for body in (getattr(module, one.target) for one in bodies):
            parameters = body.graph.find_nodes(op="placeholder")
            for parameter, operand in zip(parameters[len(parameters) - len(operands) :], operands):
                if isinstance(operand, int):
                    _replace_with_number(parameter, operand)
        node.update_arg(3, tuple(operand for operand in operands if not isinstance(operand, int)))


def _replace_with_number(node: fx.Node, number: int) -> None:
    for user in list(node.users):
        user.args, user.kwargs = fx.map_arg((user.args, user.kwargs), lambda x: number if x is node else x)
    node.graph.erase_node(node)


def merge_repeats(graph: fx.Graph) -> None:
    """Compute equal things once, such as the lookups that every layer makes on the same edges."""
    seen: dict[Any, fx.Node] = {}
    for node in list(graph.nodes):
        if _is_pure(node) or node.op == "get_attr":
            # repr tells 1 from 1.0 and True, and gives nodes by their unique names.
            first = seen.setdefault((node.target, repr((node.args, node.kwargs))), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)


def fold_constants(module: fx.GraphModule) -> None:
    """Evaluate now whatever depends on the weights alone."""
    values: dict[fx.Node, Any] = {}
    for node in module.graph.nodes:
        if node.op == "get_attr":
            if isinstance(value := operator.attrgetter(node.target)(module), Tensor):
                values[node] = value.detach()
        elif _is_pure(node) and node.all_input_nodes and all(source in values for source in node.all_input_nodes):
            args, kwargs = fx.map_arg((node.args, node.kwargs), values.__getitem__)
            value = (module.get_submodule(node.target) if node.op == "call_module" else node.target)(*args, **kwargs)
            tensors = pytree.tree_leaves(value)
            # A broadcast is cheaper to repeat than to store.
            if all(isinstance(x, Tensor) and x.untyped_storage().nbytes() >= x.nbytes for x in tensors):
                values[node] = value
    for i, (node, value) in enumerate(values.items()):
        if isinstance(value, Tensor) and any(user not in values for user in node.users):
            # A dense copy with the same strides, so that views of it stay valid and nothing else is stored.
            module.register_buffer(f"constant{i}", value.clone(memory_format=torch.preserve_format))
            with module.graph.inserting_before(node):
                constant = module.graph.get_attr(f"constant{i}")
            constant.meta["val"] = value
            node.replace_all_uses_with(constant)
    drop_unused(module)


def drop_unused(module: fx.GraphModule) -> None:
    module.graph.eliminate_dead_code()
    used = {node.target for node in module.graph.nodes if node.op == "get_attr"}
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False, remove_duplicate=False)]
    for name in dict(own).keys() - used:
        delattr(module, name)


def read_sizes_from_inputs(module: fx.GraphModule) -> None:
    """A size that is read from a result would keep a pass from replacing that result."""
    graph, inputs = module.graph, module.graph.find_nodes(op="placeholder")
    axes = {str(size): (x, axis) for x in reversed(inputs) for axis, size in enumerate(x.meta["val"].shape)}
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        node.args = axes.get(str(node.meta["val"]), node.args)
    module.recompile()


def pin_default_dtype(module: fx.GraphModule) -> None:
    """Spell out the float type of ops that took it from torch's default, which the model may have set for itself."""
    for node in list(module.graph.nodes):
        value = node.meta.get("val")
        if not isinstance(node.target, OpOverload) or not isinstance(value, Tensor):
            continue
        operands = [x for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor)]
        if value.dtype == torch.get_default_dtype() or not value.is_floating_point():
            continue
        if any(x.meta["val"].is_floating_point() for x in operands):
            continue
        if any(argument.name == "dtype" and argument.kwarg_only for argument in schema_of(node.target).arguments):
            node.update_kwarg("dtype", value.dtype)
        elif torch.Tag.pointwise in node.target.tags:
            with module.graph.inserting_before(node):
                for x in operands:
                    cast = module.graph.call_function(aten._to_copy.default, (x,), {"dtype": value.dtype})
                    node.replace_input_with(x, cast)
    module.recompile()


def spell_out_view_copies(module: fx.GraphModule) -> None:
    """Write `select_copy` and its kind, which stand for the views in a branch or a loop, as a view and a clone.

    AOTInductor has no code for those ops, and would call each through LibTorch with a warning.
    """
    dense = {"memory_format": torch.contiguous_format}
    for graph_module in graph_modules(module):
        node: Any
        for node in list(graph_module.graph.nodes):
            if isinstance(node.target, OpOverload) and torch.Tag.view_copy in node.target.tags:
                name, overload = node.target.__name__.split(".")
                node.target = getattr(getattr(aten, name.removesuffix("_copy")), overload)
                for view in [node] if isinstance(node.meta["val"], Tensor) else list(node.users):
                    with node.graph.inserting_after(view):
                        copy = node.graph.call_function(aten.clone.default, (view,), dense)
                    copy.meta["val"] = view.meta["val"]
                    view.replace_all_uses_with(copy, delete_user_cb=lambda user, copy=copy: user is not copy)
        graph_module.recompile()


def _lift_scalars(module: fx.GraphModule) -> None:
    """Inductor turns a rank-0 buffer into a bare number, on which its views fail (torch up to 2.13)."""
    buffers = dict(module.named_buffers(recurse=False, remove_duplicate=False))
    for node in list(module.graph.find_nodes(op="get_attr")):
        value = buffers.get(node.target)
        if value is not None and value.ndim == 0:
            module.register_buffer(node.target, value.reshape(1))
            with module.graph.inserting_after(node):
                scalar = module.graph.call_function(aten.select.int, (node, 0, 0))
            scalar.meta["val"] = value
            node.replace_all_uses_with(scalar, delete_user_cb=lambda user, scalar=scalar: user is not scalar)
