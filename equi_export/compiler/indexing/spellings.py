"""Recognising ops that read or add whole rows through an index, and ops that treat every row alike."""

import operator
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.op_table import (
    MOVES,
    Kind,
    arguments_of,
    axes_of,
    indices_of,
    is_call_of,
    kind_of,
)
from equi_export.compiler.graph import tensors_of

aten = torch.ops.aten


class Indexed(NamedTuple):
    """A gather, `values[picks]`, or a sum, `base[picks] += values`."""

    values: fx.Node
    picks: fx.Node  # the index, of rank 1
    wraps: bool  # a negative entry counts from the end
    base: fx.Node | None = None


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def rows_of(node: Any) -> Any:
    """Return the formula for the number of a node's rows, if they are its only free axis. Otherwise None."""
    shapes: list[Any] = [x.shape for x in tensors_of(node)] if isinstance(node, fx.Node) else []
    if not shapes or not all(shape and _is_free(shape[0]) and not any(map(_is_free, shape[1:])) for shape in shapes):
        return None
    first, *others = (shape[0].node.expr for shape in shapes)
    return first if all(other == first for other in others) else None


def columns_of(node: fx.Node) -> list[int]:
    return [int(size.node.expr) if isinstance(size, torch.SymInt) else size for size in node.meta["val"].shape[1:]]


def is_rowless(node: fx.Node) -> bool:
    value = node.meta.get("val")
    return isinstance(value, Tensor) and not any(map(_is_free, value.shape))


def is_zeros(node: Any) -> bool:
    if is_call_of(node, aten.full, aten.new_full, aten.full_like):
        return arguments_of(node)["fill_value"] == 0
    return is_call_of(node, aten.zeros, aten.new_zeros, aten.zeros_like, aten.zero)


def _row_index(node: fx.Node) -> fx.Node | None:
    """Return the index of a gather or a scatter along the rows alone. Some take it repeated for each column."""
    if list(indices := indices_of(node)) != [0]:
        return None
    index: Any = indices[0]
    takes_a_matrix = is_call_of(node, aten.gather, aten.scatter_add, aten.scatter_reduce)
    while takes_a_matrix and index.meta["val"].ndim > 1 and index.op == "call_function":
        if kind_of(index) not in (Kind.REARRANGE, Kind.VIEW) or rows_of(index.args[0]) != rows_of(index):
            break
        index = index.args[0]
    value = index.meta["val"]
    return index if value.ndim == 1 and value.dtype in (torch.int32, torch.int64) and rows_of(index) else None


def as_gather(node: Any) -> Indexed | None:
    if kind_of(node) is not Kind.GATHER or (index := _row_index(node)) is None or rows_of(node) != rows_of(index):
        return None
    source: Any = node.args[0]
    is_whole = (rows_of(source) or is_rowless(source)) and columns_of(source) == columns_of(node)
    return Indexed(source, index, is_call_of(node, aten.index)) if is_whole else None


def as_sum(node: Any) -> Indexed | None:
    if kind_of(node) is not Kind.SCATTER or not _adds(node) or (index := _row_index(node)) is None:
        return None
    given, base = arguments_of(node), node.args[0]
    values = next(given[name] for name in ("source", "src", "values") if name in given)
    if not rows_of(base) or rows_of(values) != rows_of(index) or columns_of(values) != columns_of(base):
        return None
    if "src" in given and columns_of(given["index"]) != columns_of(values):  # a narrower index takes only some columns
        return None
    return Indexed(values, index, is_call_of(node, aten.index_put), base)


def _adds(scatter: fx.Node) -> bool:
    given = arguments_of(scatter)
    if is_call_of(scatter, aten.scatter_reduce):
        return given["reduce"] == "sum" and (given["include_self"] or is_zeros(scatter.args[0]))
    if is_call_of(scatter, aten.index_put):
        return bool(given["accumulate"])
    return is_call_of(scatter, aten.scatter_add) or (is_call_of(scatter, aten.index_add) and given["alpha"] == 1)


def linear_operands(node: Any) -> list[fx.Node] | None:
    """If a node applies one linear map to each row, return the operands that have those rows. Zeros have none.

    Such an op gives the same result before a gather as after it, and after a sum over edges as before it.
    """
    rows = rows_of(node)
    if not rows or node.op != "call_function" or not all(x.is_floating_point() for x in tensors_of(node)):
        return None
    if is_zeros(node):
        return [] if all(not tensors_of(x) for x in node.all_input_nodes) else None
    tensors = [x for x in node.all_input_nodes if tensors_of(x)]
    operands, constants = [x for x in tensors if rows_of(x) == rows], list(filter(is_rowless, tensors))
    if len(operands) + len(constants) < len(tensors) or not operands:
        return None
    if not all(x.is_floating_point() for operand in operands for x in tensors_of(operand)):
        return None
    has_free_sizes = any(_is_free(x.meta.get("val")) for x in node.all_input_nodes)
    takes_a_shape = kind_of(node) in (Kind.VIEW, Kind.REARRANGE) or is_call_of(node, *_PADDING_BACK)
    return operands if (takes_a_shape or not has_free_sizes) and _is_linear(node, operands, constants) else None


# The derivatives of a slice and of a selection, which put zeros around their operand.
_PADDING_BACK = (aten.slice_backward, aten.select_backward)


def _is_linear(node: Any, operands: list[fx.Node], constants: list[fx.Node]) -> bool:
    if node.target is operator.getitem:
        return isinstance(node.args[0], fx.Node) and linear_operands(node.args[0]) is not None
    kind, first = kind_of(node), operands[0]
    if kind is None and not is_call_of(node, *_PADDING_BACK):
        return False
    given, rank = arguments_of(node), first.meta["val"].ndim
    if is_call_of(node, *_PADDING_BACK):
        return given["dim"] % node.meta["val"].ndim != 0
    if is_call_of(node, aten.mul):
        return sum(x is first for x in node.args) == len(operands) == 1
    if is_call_of(node, aten.div, aten.mm, aten.neg, aten._to_copy):
        is_plain = not given.get("rounding_mode") and node.meta["val"].device == first.meta["val"].device
        return is_plain and operands == [node.args[0]] and first not in node.args[1:]
    if is_call_of(node, aten.add, aten.sub):
        return all(x in operands for x in node.args[:2])
    if is_call_of(node, aten.index_select, aten.index_add):
        return given["dim"] % rank != 0 and constants == [given["index"]]
    if constants or is_call_of(node, aten.roll, aten.flip, aten.diagonal) or given.get("value"):
        return False
    return (kind in MOVES or is_call_of(node, aten.sum)) and (kind in _WHOLE_AXES or 0 not in axes_of(node, rank))


_WHOLE_AXES = (Kind.VIEW, Kind.REARRANGE)
