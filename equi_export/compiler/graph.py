"""The traced graph of a potential's energy, while it is being rewritten."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from equi_export.compiler.tracing.rewrites import drop_unused
from equi_export.kernels import ops
from equi_export.kernels.call import Call
from equi_export.kernels.registry import lookup, register
from equi_export.nn.evaluator import Evaluator
from equi_export.polynomial.form import Polynomial
from equi_export.torch_private.core import pytree

# The species, centres, neighbours, vectors and `inside`. Any extra inputs follow.
GRAPH_INPUTS = 5


class Target(NamedTuple):
    backend: str
    device: torch.device
    vector_bytes: int  # of the CPU that C++ kernels are compiled for; 0 if there are none

    def lanes(self, dtype: torch.dtype) -> int:
        return self.vector_bytes // dtype.itemsize


class Layer(torch.nn.Module):
    """One call of an equivariant layer. Its node's arguments are a `Call`."""

    def __init__(self, evaluator: Evaluator, name: str) -> None:
        super().__init__()
        self.evaluator, self.name = evaluator, name

    def forward(self, *call: Any) -> list[Tensor]:
        return list(self.evaluator.evaluate(Call(*call), call[1][0].dtype))


class Kernel(torch.nn.Module):
    """A `Layer` whose polynomial was rewritten."""

    def __init__(self, polynomial: Polynomial, target: Target) -> None:
        super().__init__()
        self.name, self.backend = register(polynomial), target.backend

    def forward(self, *call: Any) -> Sequence[Tensor]:
        return ops.evaluate(ops.Route(self.backend), self.name, Call(*call))


class Use(NamedTuple):
    """A radial function, and the layer that takes it as its weights; None for all of its other users."""

    function: fx.Node
    layer: fx.Node | None
    polynomial: Polynomial
    operand: int

    @property
    def dtype(self) -> torch.dtype:
        return self.function.meta["val"].dtype


class EnergyGraph:
    """A graph for `count` species, and what earlier passes have found in it for later ones."""

    def __init__(self, module: fx.GraphModule, target: Target, count: int, cutoff: float) -> None:
        self.module, self.target, self.count, self.cutoff = module, target, count, cutoff
        self.inputs = list(module.graph.find_nodes(op="placeholder"))
        self.species: fx.Node | None = None
        self.all_species = self.inputs[0]  # with those of the ghosts, once exchanges are placed
        # The nodes that are rows of a table, one for each species.
        self.lookups: dict[fx.Node, Tensor] = {}
        # The nodes that depend on an edge's two species alone, with a value for each ordered pair.
        self.pair_tables: dict[fx.Node, Tensor] = {}
        # For some kernels: the channels in which each term can affect a result, as an array of booleans.
        self.needed_terms: dict[fx.Node, list[Any]] = {}
        self.radial_uses: list[Use] = []
        self.radial_part: EnergyGraph  # computes the functions of those uses
        self.table_rows: fx.Node | None = None  # each edge's row of the tables
        self._names = (f"frozen{i}" for i in itertools.count())

    @property
    def nodes(self) -> list[fx.Node]:
        return list(self.module.graph.nodes)

    def constant(self, node: Any) -> Tensor | None:
        value = operator.attrgetter(node.target)(self.module) if getattr(node, "op", None) == "get_attr" else None
        return value if isinstance(value, Tensor) else None

    def layer(self, node: fx.Node) -> Evaluator | None:
        called = self.module.get_submodule(str(node.target)) if node.op == "call_module" else None
        return called.evaluator if isinstance(called, Layer) else None

    def polynomial(self, node: fx.Node) -> Polynomial | None:
        """Return that of a `Kernel`, or of a `Layer` that has a kernel."""
        if (layer := self.layer(node)) is not None:
            return lookup(layer.kernel_name) if layer.has_kernel else None
        called = self.module.get_submodule(str(node.target)) if node.op == "call_module" else None
        return lookup(called.name) if isinstance(called, Kernel) else None

    def layer_name(self, node: fx.Node) -> str:
        return str(self.module.get_submodule(str(node.target)).name)

    def add(self, before: fx.Node, what: Any, *args: Any) -> fx.Node:
        """Return a new node: a constant, or a call of a module or a function."""
        graph = self.module.graph
        with graph.inserting_before(before):
            if isinstance(what, Tensor):
                self.module.register_buffer(name := next(self._names), what.to(self.target.device))
                return graph.get_attr(name)
            if isinstance(what, torch.nn.Module):
                self.module.add_module(name := next(self._names), what.to(self.target.device))
                return graph.call_module(name, args)
            return graph.call_function(what, args)

    def add_lookup(self, before: fx.Node, table: Tensor) -> fx.Node:
        if self.species is not None and table.dtype == torch.int64 and torch.equal(table, torch.arange(len(table))):
            return self.species
        node = self.add(before, torch.ops.aten.index_select.default, self.add(before, table), 0, self.species)
        self.lookups[node] = table
        return node

    def replace(self, old: fx.Node, new: fx.Node) -> None:
        new.meta.update({key: old.meta[key] for key in ("val", "dependence") if key in old.meta})
        old.replace_all_uses_with(new)

    def tidy(self) -> fx.GraphModule:
        drop_unused(self.module)
        self.module.delete_all_unused_submodules()
        self.module.recompile()
        return self.module

    def extract(self, outputs: Sequence[fx.Node]) -> EnergyGraph:
        """Return the part of the graph that computes `outputs`, which depend on no extra input."""
        needed = {*self.inputs[:GRAPH_INPUTS], *outputs}
        for node in reversed(self.nodes):
            if node in needed:
                needed.update(node.all_input_nodes)
        part = fx.Graph()
        copies: dict[fx.Node, fx.Node] = {}
        for node in filter(needed.__contains__, self.nodes):
            copies[node] = part.node_copy(node, copies.__getitem__)
        part.output([copies[node] for node in outputs])
        return EnergyGraph(fx.GraphModule(self.module, part), self.target, self.count, self.cutoff)


def call_of(layer: fx.Node) -> Any:
    """Return a layer's `Call`, with nodes in the place of tensors and sizes."""
    return Call._make(layer.args)


def tensors_of(node: fx.Node) -> list[Tensor]:
    return [leaf for leaf in pytree.tree_leaves(node.meta.get("val")) if isinstance(leaf, Tensor)]


def row_shape(x: Any, like: fx.Node | None = None) -> tuple[int, ...] | None:
    """Return the shape of one row of `x`, if only its first axis is free. With `like`, it must have as many rows."""
    if not isinstance(x, Tensor) or not x.ndim or not isinstance(x.shape[0], torch.SymInt):
        return None
    if like is not None and x.shape[0].node.expr != like.meta["val"].shape[0].node.expr:
        return None
    return tuple(x.shape[1:]) if all(isinstance(size, int) for size in x.shape[1:]) else None
