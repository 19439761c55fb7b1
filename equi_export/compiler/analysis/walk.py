"""The dependence analysis: one walk over the energy's graph, which every rewrite and the reach are read from."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis import op_table
from equi_export.compiler.analysis.dependence import (
    Dependence,
    On,
    Pointee,
    Rows,
    dependence_of,
    gathered,
    scattered,
    union,
)
from equi_export.compiler.analysis.op_table import Kind, is_call_of
from equi_export.compiler.analysis.probe import Probe, agree, along_x
from equi_export.compiler.graph import GRAPH_INPUTS, EnergyGraph, call_of, tensors_of
from equi_export.polynomial.form import PER_ROW, SHARED

aten = torch.ops.aten
# A polynomial of degree 2 has ten coefficients, so this many random vectors settle an identity between two of them.
_VECTORS = 16


def analyse(graph: EnergyGraph) -> None:
    """Give each node its `Dependence`. One with several results gets their union."""
    walker = _Walker(graph)
    edge = Dependence(Rows.EDGE, degree=None)
    inputs = [
        Dependence(Rows.ATOM, on=On.ELEMENTS, degree=None),
        edge.but(on=On.NUMBERING, targets=frozenset({Pointee.CENTRE})),
        edge.but(on=On.NUMBERING, targets=frozenset({Pointee.NEIGHBOUR})),
        edge.but(on=On.LENGTH | On.DIRECTION, degree=1),
        edge.but(on=On.LENGTH),
        *(Dependence(Rows.ATOM, on=On.EXTRA_INPUTS, degree=None) for _ in graph.inputs[GRAPH_INPUTS:]),
    ]
    for node, dependence in zip(graph.inputs, inputs, strict=True):
        node.meta["dependence"] = dependence
    for node in graph.nodes:
        if node.op in ("call_function", "call_module"):
            node.meta["dependence"] = walker.visit(node)


def dependence_of_results(graph: EnergyGraph) -> Dependence:
    """Return what the atoms' energies, and any other outputs of an analysed graph, depend on."""
    [output] = graph.module.graph.find_nodes(op="output")
    return union(list(map(dependence_of, output.all_input_nodes)), Rows.ATOM, (1, 1))


def row_axis(value: Any) -> int | None:
    free = [axis for axis, size in enumerate(getattr(value, "shape", ())) if _is_free(size)]
    return free[0] if len(free) == 1 else None


def _is_free(size: Any) -> bool:
    return isinstance(size, torch.SymInt) and not size.node.expr.is_number


def _is_size(node: fx.Node) -> bool:
    """Whether it is a formula in the sizes of tensors, and so in no tensor's values."""
    if is_call_of(node, aten.sym_size, aten.sym_numel, aten.sym_stride):
        return True
    is_number = isinstance(node.meta.get("val"), torch.SymInt | torch.SymFloat | torch.SymBool)
    return is_number and all(map(_is_size, node.all_input_nodes))


def assertions_of(node: fx.Node) -> list[fx.Node]:
    """Return the assertions that the result of an `all` is true. On a GPU, `require` first compares it with 1."""
    casts = [user for user in node.users if is_call_of(user, aten._to_copy)]
    compared = [user for cast in casts for user in cast.users if user.target is aten.ge.Tensor and user.args[0] is cast]
    return [user for x in (node, *compared) for user in x.users if is_call_of(user, aten._assert_async)]


class _Walker:
    def __init__(self, graph: EnergyGraph) -> None:
        self.graph = graph
        self.counts = {Rows.ATOM: graph.inputs[0], Rows.EDGE: graph.inputs[1]}
        self.results: dict[fx.Node, list[Dependence]] = {}  # of the nodes that have several
        self.checks: set[fx.Node] = set()
        # Each random vector comes again along x. Centres are the first half of the atoms, and neighbours the rest.
        vectors = torch.randn(_VECTORS, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
        centres, neighbours = torch.arange(4 * _VECTORS).chunk(2)
        species, inside = torch.zeros(4 * _VECTORS, dtype=torch.int64), torch.ones(2 * _VECTORS, dtype=torch.bool)
        vectors = torch.cat([vectors, along_x(vectors.norm(dim=1))])
        self.probe = Probe(graph.module, species, centres, neighbours, vectors, inside)

    def visit(self, node: fx.Node) -> Dependence:
        if _is_size(node):  # which counts only where it is used as a number
            return Dependence().mixed("the number of atoms or edges")
        if node.target is operator.getitem and node.args[0] in self.results:
            found = self.results[node.args[0]][node.args[1]]  # type: ignore[index]
            return self._refined(node, found)
        value = node.meta.get("val")
        if not isinstance(value, list | tuple):
            return self._refined(node, self._result(node, value, 0))
        parts = self.results[node] = [self._result(node, one, i) for i, one in enumerate(value)]
        kinds = {part.rows for part in parts}
        return union(parts, kinds.pop() if len(kinds) == 1 else Rows.OTHER, (1, 1))

    def _rows(self, value: Any) -> tuple[Rows, int]:
        """Return what the free axis of `value` counts, and how many of its entries go to each."""
        free = [size.node.expr for size in getattr(value, "shape", ()) if _is_free(size)]
        for rows, node in self.counts.items():
            if len(free) == 1 and (each := free[0] / node.meta["val"].shape[0].node.expr).is_Integer:
                return rows, int(each)
        return Rows.OTHER if free else Rows.NONE, 1

    def _row_by_row(self, name: str, value: Any, parts: Sequence[Dependence]) -> Dependence:
        """Return the dependence of a result whose rows ought to line up with those of `parts`."""
        rows, each = self._rows(value)
        given = {(part.rows, part.packing) for part in parts if part.rows is not Rows.NONE}
        packing = next((packing for _, packing in given if math.prod(packing) == each), (1, each))
        result = union(parts, rows, packing)
        if Rows.OTHER in (rows, *(part.rows for part in parts)):
            return result.through_unknown(name)
        if given and rows is Rows.NONE:
            return result.mixed(name)
        return result if given <= {(rows, packing)} else result.through_unknown(name)

    def _result(self, node: fx.Node, value: Any, number: int) -> Dependence:
        if self.graph.layer(node) is not None:
            return self._layer(call_of(node), value, number)
        kind, name = op_table.kind_of(node), str(getattr(node.target, "overloadpacket", node.target))
        operands = [x for x in node.all_input_nodes if not (_is_size(x) and kind in (Kind.REARRANGE, Kind.VIEW))]
        parts = list(map(dependence_of, operands))
        first = node.all_input_nodes[0] if operands else node
        axis = row_axis(first.meta.get("val"))
        if is_call_of(node, aten.all) and self._rows(value)[0] is Rows.NONE and assertions_of(node):
            self.checks.add(node)
            return Dependence(on=On.CHECK, degree=None)
        if is_call_of(node, aten.where) and first in self.checks and isinstance(kept := node.args[1], fx.Node):
            found = self._row_by_row(name, value, [dependence_of(kept), parts[0]])
            return found.but(targets=dependence_of(kept).targets)
        match kind:
            case Kind.FACTORY:
                filling = [op_table.arguments_of(node).get(name) for name in ("fill_value", "s")]
                return self._row_by_row(name, value, [dependence_of(x) for x in filling if isinstance(x, fx.Node)])
            case Kind.RANGE:
                return self._range(node, name, value)
            case Kind.POINTWISE | Kind.REARRANGE:
                return self._row_by_row(name, value, parts)
            case Kind.VIEW if axis is not None:
                return self._view(name, first.meta["val"], value, parts[0])
            case Kind.VIEW:
                return self._row_by_row(name, value, parts)
            case Kind.PICK | Kind.COMBINE:
                return self._along_axes(node, name, value, kind)
            case Kind.PRODUCT:
                found = self._row_by_row(name, value, parts)
                over_rows = any(row_axis(x.meta["val"]) == summed for x, summed in op_table.summed_axes(node))
                return found.mixed(name) if over_rows and not found.unknown else found
            case Kind.GATHER | Kind.SCATTER:
                return self._indexed(node, name, value, kind)
        found = union(parts, self._rows(value)[0], (1, self._rows(value)[1]))
        return found.through_unknown(name)

    def _range(self, node: fx.Node, name: str, value: Any) -> Dependence:
        given, found = op_table.arguments_of(node), self._row_by_row(name, value, [])
        if not node.all_input_nodes:
            return found
        if found.rows in self.counts and (given.get("start", 0), given.get("step", 1), found.packing) == (0, 1, (1, 1)):
            return found.but(on=On.NUMBERING, targets=frozenset({Pointee.OWN_ROW}), degree=None)
        return found.through_unknown(name)

    def _view(self, name: str, source: Tensor, value: Tensor, dependence: Dependence) -> Dependence:
        """A view keeps the number of entries that come before and after the rows in its order."""
        old, new = row_axis(source), row_axis(value)
        if old is not None and new is not None:
            before, extra_before = divmod(
                _product(source.shape[:old]) * dependence.packing[0], _product(value.shape[:new])
            )
            after, extra_after = divmod(
                _product(source.shape[old + 1 :]) * dependence.packing[1], _product(value.shape[new + 1 :])
            )
            if not extra_before and not extra_after:
                return self._row_by_row(name, value, [dependence.but(packing=(before, after))])
        return self._row_by_row(name, value, [dependence]).through_unknown(name)

    def _along_axes(self, node: fx.Node, name: str, value: Any, kind: Kind) -> Dependence:
        tensors = [x for x in node.all_input_nodes if tensors_of(x)]
        source = tensors[0].meta["val"]
        given = op_table.arguments_of(node)
        is_whole = (
            is_call_of(node, aten.slice, aten.slice_scatter) and given["start"] in (0, None) and given["step"] == 1
        )
        is_whole = is_whole and self._rows(tensors[-1].meta["val"]) == self._rows(source) == self._rows(value)
        if row_axis(source) not in op_table.axes_of(node, source.ndim):
            return self._row_by_row(name, value, list(map(dependence_of, node.all_input_nodes)))
        parts = list(map(dependence_of, tensors))
        if is_whole:  # as in x[:]
            return self._row_by_row(name, value, parts)
        found = union(parts, self._rows(value)[0], (1, self._rows(value)[1]))
        is_certain = kind is Kind.COMBINE and all(part.rows in self.counts for part in parts)
        return found.mixed(name) if is_certain else found.through_unknown(name)

    def _indexed(self, node: fx.Node, name: str, value: Any, kind: Kind) -> Dependence:
        source = node.all_input_nodes[0]
        axis, indices = row_axis(source.meta["val"]), op_table.indices_of(node)
        parts = list(map(dependence_of, node.all_input_nodes))
        if any(x.meta["val"].dtype == torch.bool for x in indices.values()):
            # x[mask] = constant is pointwise. Anything else with a mask has a size that is data.
            is_fill = kind is Kind.SCATTER and list(indices) == [0] and dependence_of(node.args[2]).rows is Rows.NONE  # type: ignore[arg-type]
            found = self._row_by_row(name, value, parts)
            return found if is_fill else found.through_unknown(name)
        if axis not in indices:
            found = self._row_by_row(name, value, parts)
            # These take an index of the result's shape, so its rows stay with those of the other operands.
            is_aligned = is_call_of(node, aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce)
            axes = {row_axis(x.meta["val"]) for x in indices.values()} - {None, axis if is_aligned else None}
            return found.through_unknown(name) if axis is not None and axes else found
        index = dependence_of(indices[axis])
        # The same node may be both the index and the values.
        others = [dependence_of(x) for x in _leaves(node)[1:]]
        others.remove(index)
        if kind is Kind.GATHER:
            return self._row_by_row(name, value, [gathered(parts[0], index, name), *others])
        sent = [scattered(one, index, parts[0].rows, name) for one in others or [Dependence()]]
        return self._row_by_row(name, value, [parts[0], *sent])

    def _layer(self, call: Any, value: Tensor, number: int) -> Dependence:
        name, indices = "a layer's index", list(map(dependence_of, call.indices))
        parts = [
            gathered(part, indices[k], name) if k >= 0 and part.rows is not Rows.NONE else part
            for part, k in zip(map(dependence_of, call.inputs), call.addressing)
        ]
        parts += [
            indices[k] for x, k in zip(call.inputs, call.addressing) if k >= 0 and row_axis(x.meta["val"]) is None
        ]
        k = call.addressing[len(call.inputs) + number]
        if k in (PER_ROW, SHARED):
            return self._row_by_row("a layer", value, parts)
        each = self._row_by_row("a layer", call.indices[k].meta["val"], parts)
        rows = self._rows(value)[0]
        return self._row_by_row(
            name, value, [each, indices[k]] if rows is Rows.NONE else [scattered(each, indices[k], rows, name)]
        )

    def _refined(self, node: fx.Node, found: Dependence) -> Dependence:
        """Follow indices and polynomials through the ops that keep them so."""
        made_by: Any = node.args[0] if node.target is operator.getitem else node
        kind = op_table.kind_of(made_by)
        operands = [dependence_of(x) for x in made_by.all_input_nodes if not _is_size(x)]
        if found.rows not in self.counts or found.unknown or found.mixed_by or not operands:
            return found
        is_cast = is_call_of(node, aten._to_copy) and node.meta["val"].dtype.itemsize >= 4
        is_float = node.meta["val"].is_floating_point()
        moves = kind in op_table.MOVES and not is_call_of(made_by, aten.constant_pad_nd)
        if (moves or is_cast) and not is_float and all(operand.targets for operand in operands):
            return found.but(targets=self._targets(node, frozenset().union(*(x.targets for x in operands))))
        if found.on != On.LENGTH | On.DIRECTION or not is_float:
            return found
        degree = _degree(made_by, moves or is_cast)
        if (degree == 2 or _is_norm_of_linear(node)) and self._is_isotropic(node, found):
            return found.but(on=On.LENGTH, degree=None)
        return found.but(degree=degree)

    def _targets(self, node: fx.Node, possible: frozenset[Pointee]) -> frozenset[Pointee]:
        """Which entries a move keeps does not depend on their values, so one run shows it."""
        if Pointee.OWN_ROW in possible:
            return possible if len(possible) == 1 else frozenset()
        is_neighbour = (self.probe[node] >= 2 * _VECTORS).unique().tolist()
        return frozenset(Pointee.NEIGHBOUR if one else Pointee.CENTRE for one in is_neighbour)

    def _is_isotropic(self, node: fx.Node, found: Dependence) -> bool:
        values = rows_first(self.probe[node], row_axis(node.meta["val"]), found.packing)
        return agree(values[:_VECTORS], values[_VECTORS:])


def rows_first(values: Tensor, axis: Any, packing: tuple[int, int]) -> Tensor:
    """Return a node's real values as a matrix, with one row for each atom or edge."""
    values = values.unflatten(axis, (packing[0], -1, packing[1])).movedim(axis + 1, 0)
    return values.flatten(1)


def _leaves(node: fx.Node) -> list[fx.Node]:
    leaves: list[fx.Node] = []
    fx.map_arg((node.args, node.kwargs), leaves.append)  # type: ignore[arg-type]
    return leaves


def _product(sizes: Sequence[Any]) -> int:
    return max(1, math.prod(map(int, sizes)))


def _degree(node: fx.Node, moves: bool) -> int | None:
    """Return the node's degree as a polynomial in the edge vector, if it is one."""
    degrees: list[Any] = [dependence_of(x).degree for x in _leaves(node) if not (moves and _is_size(x))]
    if None in degrees:
        return None
    if moves or is_call_of(node, aten.neg, aten.add, aten.sub, aten.rsub, aten.sum, aten.mean):
        return max(degrees)
    if is_call_of(node, aten.mul, aten.mm, aten.bmm, aten.mv):
        return sum(degrees)
    if node.target is aten.div.Tensor and isinstance(node.args[0], fx.Node) and degrees[1:] in ([], [0]):
        return degrees[0]
    return 2 * degrees[0] if node.target is aten.pow.Tensor_Scalar and node.args[1] == 2 else None


def _is_norm_of_linear(node: fx.Node) -> bool:
    """The square of such a norm is a polynomial of degree 2."""
    if not is_call_of(node, aten.linalg_vector_norm, aten.norm):
        return False
    given = op_table.arguments_of(node)
    return given.get("ord", given.get("p")) in (2, None) and dependence_of(given["self"]).degree == 1
