"""A potential's energy as a graph, and the passes that it goes through before it is differentiated."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from equi_export.compiler.graph import GRAPH_INPUTS, EnergyGraph, Layer, Target
from equi_export.compiler.indexing.convolutions import fuse_convolutions
from equi_export.compiler.indexing.products import multiply_before_gathering
from equi_export.compiler.log import Log
from equi_export.compiler.passes import species, tidying
from equi_export.compiler.passes.channels import drop_idle_channels
from equi_export.compiler.passes.linear import fold_linear_maps
from equi_export.compiler.passes.liveness import find_needed_terms
from equi_export.compiler.passes.ranks import place_exchanges
from equi_export.compiler.passes.runner import Pass, run_passes
from equi_export.compiler.radial.idle import drop_idle_paths
from equi_export.compiler.radial.sharing import share_radial_functions
from equi_export.compiler.radial.tables import tabulate_radial_functions
from equi_export.compiler.radial.uses import find_radial_functions
from equi_export.compiler.radial.visiting import order_visits
from equi_export.compiler.radial_form import RadialForm
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.compiler.tracing.trace import trace
from equi_export.nn.recording import LAYER_OP, recording
from equi_export.package import fields
from equi_export.potentials.contract import Potential

# These prepare the graph for the analysis, which the last of them runs.
_TIDYING: list[Pass[EnergyGraph]] = [
    tidying.undo_joins,
    tidying.evaluate_constants,
    tidying.inline_exponents,
    fuse_convolutions,
    multiply_before_gathering,
    species.drop_passing_checks,
]


def energy_passes(target: Target, form: RadialForm, log: Log) -> list[Pass[EnergyGraph]]:
    radial: list[Pass[EnergyGraph]] = []
    if form.table_precision:
        radial = [partial(tabulate_radial_functions, form=form, progress=log.stage)]
    elif target.backend == "cpp":  # sharing counts the distinct lengths, and for that count a GPU would be waited for
        radial = [share_radial_functions]
    return [
        species.fold_species,
        tidying.spell_out_copies,
        # These two run parts of the graph, which they cannot do once it has exchanges.
        find_radial_functions,
        species.find_pair_tables,
        place_exchanges,
        find_needed_terms,
        partial(drop_idle_paths, keeps_weights=not radial),
        drop_idle_channels,
        *radial,
        *([order_visits] if target.backend == "triton" else []),
        species.fold_pairs,
        species.specialise_weights,
        fold_linear_maps,
        tidying.flush_denormals,
    ]


def trace_energy(potential: Potential, example: Sequence[Tensor], target: Target, log: Log) -> EnergyGraph:
    """Return the energy's graph, analysed, with each call of a layer as one node."""
    energy, given, extras = potential.energy, fields.by_name(example), fields.extras_of(example)
    centres, neighbours = given["edge_index"]
    inputs = (given["atomic_numbers"], centres, neighbours, given["edge_vectors"], centres.bool(), *extras)
    axes = [{0: Axis(required=True, name=name)} for name in "NEEEE" + "N" * len(extras)]
    with recording() as layers:
        traced = trace(energy, Signature(energy, inputs, {}), axes, differentiable=True)
    graph = EnergyGraph(traced.graph, target, len(potential.elements), potential.cutoff)
    for node, extra in zip(graph.inputs[GRAPH_INPUTS:], potential.extra_inputs, strict=True):
        node.meta["extra"] = extra
    names = {layer: name.removeprefix("adapter.model.") for name, layer in energy.named_modules()}
    for node in traced.graph.graph.find_nodes(op="call_function", target=LAYER_OP):
        if (layer := layers[node.args[0]]).has_kernel:
            layer.refuse_edited_coefficients()
        graph.replace(node, graph.add(node, Layer(layer, names.get(layer, "a layer")), *node.args[1:-1]))
    with torch.device("cpu"):
        run_passes(_TIDYING, graph, log)
    return graph
