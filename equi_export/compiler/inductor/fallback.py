"""ATen ops that LibTorch has to run, in the place of compiled code.

Each is hidden behind a stand-in op, which no decomposition knows, and which Inductor lowers to a
call of the real one.
"""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.log import warn
from equi_export.compiler.tracing.rewrites import graph_modules
from equi_export.package.manifest import Manifest
from equi_export.torch_private.inductor import lower_to_call
from equi_export.torch_private.tracing import Op, OpOverload, overloads_of, schema_of

_LIBRARY = torch.library.Library("equi_export_fallback", "DEF")


def resolve_ops(given: Iterable[Any]) -> list[Op]:
    """Look up ops that are given by names such as "floor_divide", "aten.div.Tensor_mode" and "aten::sort"."""
    return [_resolved(one) for one in ([given] if isinstance(given, str | Op) else given)]


def _resolved(given: Any) -> Op:
    op = given
    if isinstance(given, str):
        name = given.strip().replace("::", ".").removeprefix("torch.ops.").removeprefix("aten.")
        op = torch.ops.aten
        for part in name.split("."):
            op = getattr(op, part, None)
    if not isinstance(op, Op) or not str(op).startswith("aten."):
        raise ValueError(f"fallback_ops holds {given!r}, which is not an ATen op such as torch.ops.aten.floor_divide")
    return op


def hide_ops(module: fx.GraphModule, ops: Sequence[Op]) -> Manifest:
    """The fact is how many calls of each op LibTorch will run."""
    calls: Counter[str] = Counter()
    for op in ops:
        for graph_module in graph_modules(module):
            for node in [node for node in graph_module.graph.nodes if node.target in overloads_of(op)]:
                calls[str(node.target)] += 1
                _wrap_numbers(node)
                node.target = _stand_in(node.target)
            graph_module.recompile()
        if not any(str(one) in calls for one in overloads_of(op)):
            warn(f"has nothing to do where fallback_ops names {op}, which the model's graph does not call")
    return {"fallback_ops": dict(calls)}


def hide_sorts_of_dynamic_size(module: fx.GraphModule) -> None:
    """Inductor takes a sort to have fewer than 32,767 entries if the example's has, and then all of that axis too."""
    for graph_module in graph_modules(module):
        node: Any
        for node in graph_module.graph.nodes:
            if node.target in (torch.ops.aten.sort.default, torch.ops.aten.sort.stable):
                dim = node.args[1] if len(node.args) > 1 else node.kwargs.get("dim", -1)
                if isinstance((node.meta["val"][0].shape or [1])[dim], torch.SymInt):
                    node.target = _stand_in(node.target)
        graph_module.recompile()


def _wrap_numbers(node: Any) -> None:
    """Python may give a number where an op takes a tensor, as in `x // 3`. A package may not."""
    for i, (parameter, given) in enumerate(zip(schema_of(node.target).arguments, node.args)):
        value = given.meta.get("val", torch.empty(0)) if isinstance(given, fx.Node) else given
        if isinstance(parameter.type, torch.TensorType) and not isinstance(value, Tensor):
            number = 0.0 if isinstance(value, float | torch.SymFloat) else False if isinstance(value, bool) else 0
            other = next((x.meta["val"] for x in node.all_input_nodes if isinstance(x.meta.get("val"), Tensor)), None)
            other = node.meta["val"] if other is None else other
            options = {"dtype": torch.result_type(torch.empty(1, dtype=other.dtype), number), "device": other.device}
            with node.graph.inserting_before(node):
                node.update_arg(i, node.graph.call_function(torch.ops.aten.scalar_tensor.default, (given,), options))


@functools.cache
def _stand_in(op: OpOverload) -> OpOverload:
    if op.is_view:
        raise ValueError(f"fallback_ops names {op}, which is a view and so computes nothing")
    name, schema = str(op).replace(".", "_"), str(schema_of(op))
    _LIBRARY.define(name + schema[schema.index("(") :])
    _LIBRARY.impl(name, op, "CompositeExplicitAutograd")
    torch.library.register_fake(f"equi_export_fallback::{name}", lambda *a, **k: op(*a, **k), lib=_LIBRARY)
    stand_in = getattr(torch.ops.equi_export_fallback, name).default
    lower_to_call(stand_in, op)
    return stand_in
