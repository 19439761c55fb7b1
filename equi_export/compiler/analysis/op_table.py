"""The ATen ops that the dependence analysis knows, by how the entries of their results come from their operands.

An op that is not here counts as depending on everything. That is always safe, and only keeps rewrites away from it.
"""

import enum
from typing import Any

import torch
from torch import fx

from equi_export.torch_private.tracing import OpOverload, schema_of


class Kind(enum.Enum):
    FACTORY = enum.auto()  # takes only shapes from its operands
    RANGE = enum.auto()  # counts from 0
    POINTWISE = enum.auto()  # keeps to each entry, or to axes of a fixed size
    REARRANGE = enum.auto()  # permutes, broadcasts or stacks whole axes
    VIEW = enum.auto()  # keeps the order of the entries, in another shape
    PICK = enum.auto()  # cuts, joins or reorders along some axes
    COMBINE = enum.auto()  # computes from all entries along some axes
    PRODUCT = enum.auto()  # of matrices
    GATHER = enum.auto()
    SCATTER = enum.auto()


_NAMES = {
    Kind.FACTORY: """empty empty_like empty_strided full full_like new_empty new_full new_ones new_zeros ones ones_like
        scalar_tensor zeros zeros_like""",
    Kind.RANGE: "arange",
    # With these go all ops that torch tags as pointwise.
    Kind.POINTWISE: """_to_copy celu copy elu fill floor_divide gelu hardsigmoid hardswish hardtanh leaky_relu
        log_sigmoid_forward masked_fill mish native_layer_norm _native_batch_norm_legit_no_training silu softplus""",
    Kind.REARRANGE: "alias clone contiguous detach expand lift_fresh_copy permute repeat stack t transpose",
    Kind.VIEW: "_unsafe_view reshape squeeze unsqueeze view",
    Kind.PICK: """cat constant_pad_nd diagonal flip roll select select_scatter slice slice_scatter split
        split_with_sizes unbind""",
    Kind.COMBINE: """_log_softmax _softmax all amax amin any argmax argmin cumprod cumsum glu linalg_cross
        linalg_vector_norm logsumexp max mean min norm prod sort std sum topk var var_mean""",
    Kind.PRODUCT: "addmm baddbmm bmm dot mm mv",
    Kind.GATHER: "embedding gather index index_select",
    Kind.SCATTER: "index_add index_copy index_fill index_put index_reduce scatter scatter_add scatter_reduce",
}
_KINDS = {getattr(torch.ops.aten, name): kind for kind, names in _NAMES.items() for name in names.split()}
MOVES = (Kind.REARRANGE, Kind.VIEW, Kind.PICK)


def kind_of(node: fx.Node) -> Kind | None:
    op = node.target
    if not isinstance(op, OpOverload) or op.namespace != "aten" or torch.Tag.nondeterministic_seeded in op.tags:
        return None
    if torch.Tag.pointwise in op.tags and _KINDS.get(op.overloadpacket) not in (Kind.FACTORY, Kind.REARRANGE):
        return Kind.POINTWISE
    return _KINDS.get(op.overloadpacket)


def is_call_of(node: fx.Node, *packets: Any) -> bool:
    return getattr(node.target, "overloadpacket", None) in packets


def arguments_of(node: fx.Node) -> dict[str, Any]:
    """Return an ATen call's arguments by name, defaults included."""
    parameters = schema_of(node.target).arguments
    defaults = {parameter.name: parameter.default_value for parameter in parameters}
    return {**defaults, **{parameter.name: value for parameter, value in zip(parameters, node.args)}, **node.kwargs}


def axes_of(node: fx.Node, rank: int) -> set[int]:
    """Return the axes of its first operand that a PICK or COMBINE op works along. Naming none means all."""
    given = arguments_of(node)
    if "pad" in given:
        return {rank - 1 - i // 2 for i, width in enumerate(given["pad"]) if width != 0}
    axes = [given["dim1"], given["dim2"]] if "dim1" in given else given.get("dim", given.get("dims"))
    return {axis % max(rank, 1) for axis in ([axes] if isinstance(axes, int) else axes or range(rank))}


def indices_of(node: fx.Node) -> dict[int, fx.Node]:
    """Return the index that a GATHER or SCATTER op has for each axis of its first operand."""
    given, rank = arguments_of(node), node.args[0].meta["val"].ndim  # type: ignore[union-attr]
    if "index" in given:
        return {given["dim"] % max(rank, 1): given["index"]}
    indices = given["indices"]
    return {0: indices} if isinstance(indices, fx.Node) else {i: x for i, x in enumerate(indices) if x is not None}


def summed_axes(node: fx.Node) -> list[tuple[Any, int]]:
    """Return the two factors of a PRODUCT op, each with the axis that is summed over."""
    first: Any
    second: Any
    first, second = node.args[1:3] if is_call_of(node, torch.ops.aten.addmm, torch.ops.aten.baddbmm) else node.args[:2]
    return [(first, first.meta["val"].ndim - 1), (second, max(second.meta["val"].ndim - 2, 0))]
