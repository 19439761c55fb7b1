"""The analysis and the rewrites of a potential's energy, in order."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.compiler.analysis.dependence import Dependence, Rows, dependence_of, union
from equi_export.compiler.graph import GRAPH_INPUTS, EnergyGraph, Layer, Target, call_of
from equi_export.compiler.passes import species
from equi_export.compiler.passes.linear import fold_linear_maps
from equi_export.compiler.passes.ranks import place_exchanges
from equi_export.compiler.passes.tidying import inline_exponents, undo_joins
from equi_export.compiler.radial import uses as radial
from equi_export.compiler.radial.idle import without_idle_paths
from equi_export.compiler.radial.knots import Progress
from equi_export.compiler.radial.pairs import Pairs
from equi_export.compiler.radial.sharing import SharedFunctions
from equi_export.compiler.radial.tables import Tables
from equi_export.compiler.radial.visiting import order_visits
from equi_export.compiler.tracing.rewrites import fold_constants, merge_repeats
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.compiler.tracing.trace import trace
from equi_export.kernels.selection import backend
from equi_export.nn.recording import LAYER_OP, recording
from equi_export.package import fields
from equi_export.package.errors import ExportError
from equi_export.package.manifest import TableFacts
from equi_export.potentials.contract import Potential


class Specialised(NamedTuple):
    energy: torch.nn.Module  # computes what the potential's own does, but faster
    dependence: Dependence  # of the atoms' energies and any other outputs
    tables: TableFacts | None
    dropped: dict[str, str]  # how many of its paths each layer has lost
    exchanges: list[int] | None  # the bytes of an atom in each exchange between ranks; None if it cannot be split


def specialise(
    potential: Potential, example: Sequence[Tensor], target: Target, tabulate: bool, progress: Progress
) -> Specialised:
    """Trace a potential's energy, analyse it and rewrite it. The ATen backend gets no rewrites."""
    count, cutoff, given = len(potential.elements), potential.cutoff, fields.by_name(example)
    graph = _traced(potential, example, target)
    [output] = graph.module.graph.find_nodes(op="output")
    with torch.device("cpu"):
        species.drop_passing_checks(graph, count, cutoff)
        dependence, facts = union(list(map(dependence_of, output.all_input_nodes)), Rows.ATOM, (1, 1)), None
        if target.backend == "aten":
            return Specialised(potential.energy, dependence, None, {}, None)
        species.fold_species(graph, count, cutoff)
        for node in graph.module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy.default):
            graph.replace(node, graph.add(node, _copied, *node.args[:2]))  # ATen's op has no derivative
        graph.tidy()
        uses = radial.find_uses(graph, count, cutoff)
        if tabulate:
            _report_untabulated(graph, uses, potential)
        # Sharing counts the distinct lengths, and a GPU would have to be waited for to learn that count.
        keeps_weights = not tabulate and target.backend != "cpp"
        part = graph.extract([use.function for use in uses])
        by_pair = species.pair_tables(graph, count, cutoff)
        exchanges = place_exchanges(graph) if dependence.is_followed else None
        uses, dropped = _live_uses(graph, uses, potential, keeps_weights)
        rows = None
        if uses and not keeps_weights:
            pairs = Pairs(part, count, cutoff)
            orders = [radial.column_order(use, target, tabulate) for use in uses]
            source: torch.nn.Module
            if tabulate:
                source = tables = Tables(part, pairs, orders, [use.dtype for use in uses], target, progress)
                facts = tables.facts
            else:
                source = SharedFunctions(part, pairs, orders, given["edge_vectors"].dtype, target)
            rows = radial.connect(graph, uses, orders, source)
        if target.backend == "triton":
            order_visits(graph, rows)
        species.fold_pairs(graph, by_pair, count)
        species.specialise_weights(graph)
        fold_linear_maps(graph)
    return Specialised(_without_denormals(graph.tidy()), dependence, facts, dropped, exchanges)


def _live_uses(
    graph: EnergyGraph, uses: Sequence[radial.Use], potential: Potential, keeps_weights: bool
) -> tuple[list[radial.Use], dict[str, str]]:
    live, dropped = [], {}
    for use in uses:
        narrowed, idle, paths = without_idle_paths(graph, use, keeps_weights)
        live.append(narrowed)
        if idle and use.layer is not None:
            dropped[_layer_name(graph.layer(use.layer), potential)] = f"{idle} of {paths} paths"
    graph.module.graph.eliminate_dead_code()
    return live, dropped


def _layer_name(layer: Any, potential: Potential) -> str:
    return next(name for name, one in potential.energy.named_modules() if one is layer).removeprefix("adapter.model.")


def _without_denormals(module: torch.nn.Module) -> torch.nn.Module:
    """Weight decay leaves numbers below the type's normal range. Many CPUs take a hundred times as long over one."""
    for part in module.modules():
        for name, x in [*part.named_buffers(recurse=False), *part.named_parameters(recurse=False)]:
            if x.is_floating_point() and (denormal := (x != 0) & (x.abs() < torch.finfo(x.dtype).tiny)).any():
                flushed = x.masked_fill(denormal, 0)
                setattr(
                    part, name, torch.nn.Parameter(flushed, False) if isinstance(x, torch.nn.Parameter) else flushed
                )
    return module


def _traced(potential: Potential, example: Sequence[Tensor], target: Target) -> EnergyGraph:
    """Return the energy's graph, with each call of a layer as one node."""
    energy, given, extras = potential.energy, fields.by_name(example), fields.extras_of(example)
    centres, neighbours = given["edge_index"]
    inputs = (given["atomic_numbers"], centres, neighbours, given["edge_vectors"], centres.bool(), *extras)
    axes = [{0: Axis(required=True, name=name)} for name in "NEEEE" + "N" * len(extras)]
    with recording() as layers:
        graph = EnergyGraph(trace(energy, Signature(energy, inputs, {}), axes, differentiable=True).graph, target)
    for node, extra in zip(graph.inputs[GRAPH_INPUTS:], potential.extra_inputs, strict=True):
        node.meta["extra"] = extra
    for layer in layers:
        if layer.has_kernel:
            layer.refuse_edited_coefficients()
    for node in graph.nodes:
        if node.target is LAYER_OP:
            graph.replace(node, graph.add(node, Layer(layers[node.args[0]]), *node.args[1:-1]))  # type: ignore[index]
        elif node.target is torch.ops.aten.new_zeros.default and len(node.all_input_nodes) == 1:
            zeros = torch.zeros(node.meta["val"].shape, dtype=node.meta["val"].dtype)  # such as an absent bias
            graph.replace(node, graph.add(node, zeros))
    undo_joins(graph)
    merge_repeats(graph.tidy().graph)
    with backend("aten"):
        fold_constants(graph.module)
    inline_exponents(graph)
    graph.tidy()
    return graph


def _copied(like: Tensor, source: Tensor) -> Tensor:
    return source.to(like.dtype).expand_as(like).contiguous()


def _report_untabulated(graph: EnergyGraph, uses: Sequence[radial.Use], potential: Potential) -> None:
    if not uses:
        raise ExportError(
            "tabulate=True found no learned function of an edge's length and elements alone. Export without tables."
        )
    for node in set(graph.nodes) - {use.layer for use in uses}:
        if (layer := graph.layer(node)) is not None and layer.has_kernel and len(call_of(node).indices) > 1:
            warnings.warn(
                f"equi_export.export left the weights of {_layer_name(layer, potential)} untabulated: they depend on "
                "more than an edge's length and elements",
                stacklevel=2,
            )
