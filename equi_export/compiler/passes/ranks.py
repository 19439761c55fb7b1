"""Placing the exchanges between ranks, so that a rank computes its own atoms alone and needs ghosts within one cutoff.

A centre is always one of the rank's own atoms, and a neighbour may be a ghost. So a value that is read at neighbours
first gets its ghosts' rows, and one that is summed onto neighbours then hands those rows to their owners.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis import op_table
from equi_export.compiler.analysis.dependence import Pointee, Rows, dependence_of
from equi_export.compiler.analysis.op_table import Kind, is_call_of
from equi_export.compiler.analysis.walk import dependence_of_results, row_axis
from equi_export.compiler.graph import EnergyGraph, call_of, row_shape, tensors_of
from equi_export.kernels.exchange import exchange
from equi_export.package.manifest import Manifest

aten = torch.ops.aten


Placement = Callable[[], None] | None  # None: no exchange can serve that place


def place_exchanges(graph: EnergyGraph) -> Manifest:
    """The fact is the bytes of an atom in each exchange, or None if the model cannot be split and nothing has changed.

    Afterwards the graph's first input has the species of the rank's own atoms, and a new last one those of all.
    """
    placer = _Placer(graph)
    if not dependence_of_results(graph).is_followed or None in (crossings := list(placer.crossings())):
        return {"exchanges": None}
    with graph.module.graph.inserting_after(graph.inputs[-1]):
        graph.all_species = graph.module.graph.placeholder("all_species")
    graph.all_species.meta.update(graph.inputs[0].meta)
    # From the last, so that a sum's own exchange goes between it and any later reading of its result.
    for place in reversed(crossings):
        place()  # type: ignore[misc]
    graph.tidy()
    return {"exchanges": placer.row_bytes[::-1]}


def _reaches_ghosts(index: fx.Node) -> bool:
    return Pointee.NEIGHBOUR in dependence_of(index).targets


class _Placer:
    def __init__(self, graph: EnergyGraph) -> None:
        self.graph = graph
        self.extended: dict[fx.Node, fx.Node] = {}
        self.row_bytes: list[int] = []

    def crossings(self) -> Iterator[Placement]:
        """Yield a placement for each place where rows of atoms are read or written through the neighbours."""
        for node in self.graph.nodes:
            if self.graph.layer(node) is not None:
                yield from self._of_layer(node)
            elif (kind := op_table.kind_of(node)) in (Kind.GATHER, Kind.SCATTER) and node not in self.graph.lookups:
                source = node.all_input_nodes[0]
                index = op_table.indices_of(node).get(row_axis(source.meta["val"]))  # type: ignore[arg-type]
                if index is not None and _reaches_ghosts(index):
                    if kind is Kind.GATHER:
                        yield self._read(source, functools.partial(node.update_arg, 0))
                    else:
                        yield functools.partial(self._sum_of_op, node) if self._is_sum(node) else None

    def _of_layer(self, node: fx.Node) -> Iterator[Placement]:
        call = call_of(node)

        def set_input(i: int, new: fx.Node) -> None:
            node.update_arg(1, [new if j == i else x for j, x in enumerate(call_of(node).inputs)])

        for i, k in enumerate(call.addressing):
            if k >= 0 and _reaches_ghosts(call.indices[k]):
                if i < len(call.inputs):
                    yield self._read(call.inputs[i], functools.partial(set_input, i))
                else:
                    yield functools.partial(self._sum_of_layer, node, i - len(call.inputs))

    def _can_exchange(self, node: fx.Node) -> bool:
        [value] = tensors_of(node)
        is_of_atoms = dependence_of(node).rows is Rows.ATOM and row_shape(value, self.graph.inputs[0]) is not None
        return is_of_atoms and value.dtype in (torch.float32, torch.float64)

    def _is_sum(self, node: fx.Node) -> bool:
        accumulates = is_call_of(node, aten.index_put) and op_table.arguments_of(node)["accumulate"]
        return self._can_exchange(node) and (accumulates or is_call_of(node, aten.index_add, aten.scatter_add))

    def _read(self, source: fx.Node, use: Callable[[fx.Node], None]) -> Placement:
        possible = source in self.graph.lookups or self._can_exchange(source)
        return (lambda: use(self._with_ghosts(source))) if possible else None

    def _with_ghosts(self, source: fx.Node) -> fx.Node:
        """A value that depends on the element alone is looked up for the ghosts too, and needs no exchange."""
        graph, everyone = self.graph, self.graph.all_species
        if source is graph.species:
            return everyone
        if source not in self.extended:
            reader = source.next
            if source in graph.lookups:
                new = graph.add(
                    reader, aten.index_select.default, graph.add(reader, graph.lookups[source]), 0, everyone
                )
            else:
                new = self._exchange(reader, source, everyone, reverse=False)
            new.meta.update(source.meta)
            self.extended[source] = new
        return self.extended[source]

    def _exchange(self, before: fx.Node, value: fx.Node, species: fx.Node, reverse: bool) -> fx.Node:
        example: Tensor = value.meta["val"]
        self.row_bytes.append(math.prod(example.shape[1:]) * example.dtype.itemsize)
        return self.graph.add(before, exchange, value, self.graph.add(before, aten.sym_size.int, species, 0), reverse)

    def _to_owners(self, node: Any, base: fx.Node | None = None) -> None:
        """Follow a sum over all atoms with the reverse exchange, and add `base` to what that leaves."""
        users, after = list(node.users), node.next
        result = self._exchange(after, node, self.graph.inputs[0], reverse=True)
        result.meta.update(node.meta)
        if base is not None:
            result = self.graph.add(after, aten.add.Tensor, result, base)
            result.meta.update(node.meta)
        for user in users:
            user.replace_input_with(node, result)

    def _sum_of_op(self, node: Any) -> None:
        base, everyone = node.args[0], self.graph.add(node, aten.sym_size.int, self.graph.all_species, 0)
        node.update_arg(0, self.graph.add(node, aten.new_zeros.default, base, [everyone, *base.meta["val"].shape[1:]]))
        self._to_owners(node, base)

    def _sum_of_layer(self, node: fx.Node, number: int) -> None:
        everyone = self.graph.add(node, aten.sym_size.int, self.graph.all_species, 0)
        node.update_arg(4, [everyone if i == number else rows for i, rows in enumerate(call_of(node).output_rows)])
        for item in [user for user in node.users if user.target is operator.getitem and user.args[1] == number]:
            self._to_owners(item)
