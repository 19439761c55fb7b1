"""Folding each stretch of frozen linear ops into one block product.

Linear layers, products with a one-hot, constant factors, sums and changes of layout are collected
as a `LinearMap`, which is computed only where something else needs the result.
"""

import math
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from equi_export.compiler.graph import EnergyGraph, call_of, row_shape, tensors_of
from equi_export.compiler.passes.block_products import BlockProducts
from equi_export.compiler.passes.linear_map import LinearMap, map_of_paths, spread
from equi_export.kernels.block_matrix import Block, BlockMatrix
from equi_export.polynomial.form import PER_ROW, SHARED
from equi_export.torch_private.core import pytree

aten = torch.ops.aten
_MOVES = {
    *(aten.view, aten._unsafe_view, aten.expand, aten.squeeze, aten.unsqueeze, aten.permute, aten.transpose),
    *(aten.clone, aten.slice, aten.select, aten.index_select, aten.split, aten.split_with_sizes, aten.unbind),
    *(aten.cat, aten.stack),
}
# An operand, its width, and the blocks that read it.
_Product = tuple[fx.Node, int, list[Block]]


class _Pending(NamedTuple):
    """A node's value, not yet computed: the map's result, multiplied or divided by a number for each row."""

    map: LinearMap
    row_factors: tuple[tuple[Any, fx.Node], ...] = ()
    shared: bool = False  # something else needs the same products


def fold_linear_maps(graph: EnergyGraph) -> None:
    (folder := Folder(graph)).walk()
    folder.products.finish()
    graph.tidy()


def _divided(x: Tensor, divisors: Tensor) -> Tensor:
    return _Division.apply(x, divisors)


class _Division(torch.autograd.Function):
    """Of each row by a number. It keeps its result, as the next kernel does anyway, and not the dividend."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, divisors: Tensor) -> Tensor:
        ctx.save_for_backward(result := x / divisors, divisors)
        return result

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, Tensor]:
        result, divisors = ctx.saved_tensors
        of_x = cotangent / divisors
        return of_x, -(of_x * result).sum(1, keepdim=True)


def _width(node: fx.Node) -> int:
    return math.prod(node.meta["val"].shape[1:])


class Folder:
    def __init__(self, graph: EnergyGraph) -> None:
        self.graph = graph
        self.pending: dict[fx.Node, _Pending] = {}
        self.products = BlockProducts(graph)

    def walk(self) -> list[fx.Node]:
        """Return the nodes that are no part of a linear map. Their operands have been computed."""
        others = []
        for node in self.graph.nodes:
            found = self.absorb(node) if tensors_of(node) else None
            if found is None:
                others.append(node)
                for source in node.all_input_nodes:
                    self.compute(source)
            elif isinstance(found, list):
                self.pending.update({item: found[item.args[1]] for item in node.users})  # type: ignore[index]
            else:
                self.pending[node] = found
        return others

    def read(self, node: Any, like: fx.Node) -> _Pending | None:
        """Return an operand as a pending map, if it has the rows and the type of `like`'s result."""
        value: Any = getattr(node, "meta", {}).get("val")
        result: Any = tensors_of(like)[0]
        if row_shape(value) is None or value.shape[0].node.expr != result.shape[0].node.expr:
            return None
        if value.dtype != result.dtype or not _width(node):
            return None
        found = self.pending.get(node) or _Pending(LinearMap.identity(node, _width(node)))
        return found._replace(shared=found.shared or len(node.users) > 1)

    def absorb(self, node: fx.Node) -> _Pending | list[_Pending] | None:
        if node in self.pending:
            return self.pending[node]
        if not all(x.dtype in (torch.float32, torch.float64) and row_shape(x) is not None for x in tensors_of(node)):
            return None
        if node.target is spread:
            return self._spread(node, *node.args)
        op = getattr(node.target, "overloadpacket", None)
        if op in _MOVES:
            return self._move(node)
        if op in (aten.mul, aten.div) and not node.kwargs:
            first, second = node.args
            return self._scale(node, first, second) or (self._scale(node, second, first) if op is aten.mul else None)
        if op is aten.add and not node.kwargs and len(node.args) == 2:
            return self._add(node, *node.args) or self._add(node, *node.args[::-1])
        if op in (aten.mm, aten.addmm) and not node.kwargs:
            return self._multiply(node)
        return self._layer(node)

    def _spread(self, node: fx.Node, source: Any, columns: Any, width: Any) -> _Pending:
        [(_, block)] = LinearMap.identity(source, _width(source)).parts
        writes: Any = self.graph.constant(columns)
        return _Pending(LinearMap(width, ((source, block._replace(writes=writes.cpu())),)))

    def _move(self, node: fx.Node) -> _Pending | list[_Pending] | None:
        """Runs the op on two rows of column numbers, to see where each goes."""
        sources = list(dict.fromkeys(pytree.tree_leaves(node.args[0])))
        found = [operand for source in sources if (operand := self.read(source, node))]
        if len(found) < len(sources) or len({(one.map.dense, one.row_factors) for one in found}) > 1:
            return None
        joined = LinearMap.side_by_side([one.map for one in found])
        pieces = torch.arange(2 * joined.width).view(2, -1).split([one.map.width for one in found], dim=1)
        known: dict[fx.Node, Any] = {
            source: piece.reshape(2, *source.meta["val"].shape[1:]).contiguous()
            for source, piece in zip(sources, pieces)
        }
        rows = node.meta["val"][0].shape[0] if isinstance(node.meta["val"], list | tuple) else node.meta["val"].shape[0]
        for other in set(node.all_input_nodes) - known.keys():
            if (constant := self.graph.constant(other)) is not None:
                known[other] = constant.cpu()
            elif isinstance(size := other.meta.get("val"), torch.SymInt) and size.node.expr == rows.node.expr:
                known[other] = 2
            else:
                return None
        args, kwargs = fx.map_arg((node.args, node.kwargs), known.__getitem__)
        moved = node.target(*args, **kwargs)  # type: ignore[operator]
        results = [x.reshape(len(x), -1) for x in pytree.tree_leaves(moved)]
        if any(len(x) != 2 or not torch.equal(x[0] + joined.width, x[1]) for x in results):
            return None
        taken = [_Pending(joined.take(x[0]), found[0].row_factors, any(one.shared for one in found)) for x in results]
        return taken[0] if isinstance(moved, Tensor) else taken

    def _each_column(self, value: Any, node: fx.Node) -> Tensor | None:
        """Return a constant or a lookup as it broadcasts over the node's result: [species or 1, width]."""
        shape = node.meta["val"].shape
        if isinstance(value, int | float):
            return torch.full((1, _width(node)), value, dtype=torch.float64)
        table = self.graph.lookups.get(value, self.graph.constant(value))
        if table is None or (value in self.graph.lookups and table.ndim != len(shape)):
            return None
        rows = len(table) if table.ndim == len(shape) else 1
        return table.to("cpu", torch.float64).expand(rows, *shape[1:]).reshape(rows, -1)

    def _whole(self, operand: Any, node: fx.Node) -> _Pending | None:
        """Return an operand as a pending map, unless the op broadcasts it."""
        found = self.read(operand, node)
        return found if found and operand.meta["val"].shape[1:] == node.meta["val"].shape[1:] else None

    def _scale(self, node: fx.Node, operand: Any, factor: Any) -> _Pending | None:
        found, divides = self._whole(operand, node), node.target.overloadpacket is aten.div  # type: ignore[union-attr]
        if found is None:
            return None
        factors = self._each_column(factor, node)
        if factors is not None and len(factors) == 1:
            return found._replace(map=found.map.scaled(1 / factors[0] if divides else factors[0]))
        one_a_row = self.read(factor, node) and factor.meta["val"].shape[1:] == (1,) * (node.meta["val"].ndim - 1)
        if not (found.map.dense and one_a_row and _width(node) > 1):
            return None
        applied = (_divided if divides else aten.mul.Tensor, self.compute(factor))
        return found._replace(row_factors=(*found.row_factors, applied))

    def _add(self, node: fx.Node, operand: Any, addend: Any) -> _Pending | None:
        found = self._whole(operand, node)
        if found is None or not found.map.dense or found.row_factors:
            return None
        if (bias := self._each_column(addend, node)) is not None:
            return found._replace(map=found.map.plus(LinearMap(found.map.width, (), True, bias)))
        other = self._whole(addend, node)
        if other is None or not other.map.dense or other.row_factors:
            return None
        return _Pending(found.map.plus(other.map), (), found.shared or other.shared)

    def _multiply(self, node: fx.Node) -> _Pending | None:
        *addend, operand, weights = node.args
        matrix = self.graph.constant(weights)
        biases = [self._each_column(one, node) for one in addend]
        if matrix is None or any(bias is None for bias in biases):
            return None
        block = Block(torch.arange(len(matrix)), torch.arange(_width(node)), matrix.to("cpu", torch.float64)[None])
        return self._compose(node, operand, LinearMap(_width(node), ((None, block),), True, *biases))

    def _layer(self, node: fx.Node) -> list[_Pending] | None:
        layer = self.graph.layer(node)
        if layer is None or not layer.dense or layer.num_outputs != 1:
            return None
        call = call_of(node)
        tables = [self._table(x, k, call) for x, k in zip(call.inputs, call.addressing)]
        variable = [i for i, table in enumerate(tables) if table is None]
        if len(variable) != 1 or {call.addressing[variable[0]], call.addressing[-1]} != {PER_ROW}:
            return None
        outer = map_of_paths(layer.path_sum, layer.coefficients.cpu(), tables)
        composed = outer and self._compose(node, call.inputs[variable[0]], outer)
        return [composed] if composed else None

    def _table(self, operand: fx.Node, addressing: int, call: Any) -> Tensor | None:
        """Return a layer's input as a table, if it is constant or depends on the species alone."""
        table = self.graph.lookups.get(operand) if addressing == PER_ROW else self.graph.constant(operand)
        if table is not None and addressing not in (PER_ROW, SHARED):
            index = self.graph.lookups.get(call.indices[addressing])
            table = None if index is None else table.cpu()[index]
        return None if table is None else table.to("cpu", torch.float64)

    def _compose(self, node: fx.Node, operand: Any, outer: LinearMap) -> _Pending | None:
        found = self.read(operand, node)
        if found is None:
            return None
        budget = outer.cost + (0 if found.shared else found.map.cost)
        if found.map.dense and (found.map.cost_after(outer) > budget or (found.row_factors and outer.bias is not None)):
            found = _Pending(LinearMap.identity(self.compute(operand), found.map.width))
        return _Pending(found.map.then(outer), found.row_factors)

    def _joined(self, node: fx.Node, products: list[_Product]) -> _Product:
        blocks, start = [], 0
        for _, width, own in products:
            blocks += [block._replace(reads=block.reads + start) for block in own]
            start += width
        return self.graph.add(node, aten.cat.default, [operand for operand, _, _ in products], 1), start, blocks

    def compute(self, node: fx.Node) -> fx.Node:
        """Return the node that holds this one's value from now on."""
        found, graph = self.pending.get(node), self.graph
        if found is None:
            return node
        value, source = node.meta["val"], found.map.unchanged_source()

        def reshaped(x: fx.Node, *shape: int) -> fx.Node:
            rows = graph.add(node, aten.sym_size.int, found.map.parts[0][0], 0)
            return graph.add(node, aten.reshape.default, x, [rows, *shape])

        if found.map.dense and found.map.parts:
            by_source = defaultdict(list)
            for source, block in [part for part in found.map.parts if part[1].values.any()] or found.map.parts:
                by_source[source].append(block)
            products = [(x, _width(x), blocks) for x, blocks in by_source.items()]
            # Each product writes every column. Where those outnumber the operands', joining the operands moves less.
            if sum(width for _, width, _ in products) < (len(products) - 1) * found.map.width:
                products = [self._joined(node, [(reshaped(x, width), width, own) for x, width, own in products])]
            terms = [
                self.products.add(node, operand, BlockMatrix(width, found.map.width, tuple(blocks)), value.dtype)
                for operand, width, blocks in products
            ]
            if (bias := found.map.bias) is not None and bias.any():
                terms.append((graph.add_lookup if len(bias) > 1 else graph.add)(node, bias.to(value.dtype)))
            result = terms[0]
            for op, term in [*((operator.add, term) for term in terms[1:]), *found.row_factors]:
                result = graph.add(node, op, result, term if op is operator.add else reshaped(term, 1))
        elif source is not None and _width(source) == found.map.width:
            result = graph.add(node, aten.contiguous.default, source)
        else:  # its own ops stay
            if found.map.dense:
                del self.pending[node]
                for operand in (node.all_input_nodes[0] if node.target is operator.getitem else node).all_input_nodes:
                    self.compute(operand)
            return node
        del self.pending[node]
        graph.replace(node, result := reshaped(result, *value.shape[1:]))
        return result
