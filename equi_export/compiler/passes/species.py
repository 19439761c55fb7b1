"""Whatever depends on an atom's element, or on an edge's two, becomes a table, for the chosen elements only."""

import operator

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.dependence import On, Rows, dependence_of
from equi_export.compiler.analysis.probe import Probe, agree, along_x, probing_inputs
from equi_export.compiler.analysis.walk import analyse, assertions_of
from equi_export.compiler.graph import EnergyGraph, Kernel, call_of, row_shape, tensors_of
from equi_export.polynomial.form import Polynomial
from equi_export.polynomial.weights import ColumnOrder, is_linear_in, laid_out

aten = torch.ops.aten


def drop_passing_checks(graph: EnergyGraph) -> None:
    """Analyse the graph, and remove the assertions that every element passes, such as that a one-hot is one."""
    while True:
        analyse(graph)
        tables = Probe(graph.module, *probing_inputs(torch.arange(graph.count), graph.cutoff))
        checks = [node for node in graph.nodes if node.target is aten.all.default]
        passing = [node for node in checks if _is_per_element(node.all_input_nodes[0], graph) and tables[node]]
        if not passing:
            return
        for node in passing:
            for assertion in assertions_of(node):
                graph.module.graph.erase_node(assertion)
            graph.replace(node, graph.add(node, torch.tensor(True)))
        graph.tidy()


def _is_per_element(node: fx.Node, graph: EnergyGraph) -> bool:
    """Whether the node has a row for each atom, which depends on nothing but that atom's element."""
    if not tensors_of(node) or not dependence_of(node).depends_only_on(Rows.ATOM, On.ELEMENTS):
        return False
    return all(row_shape(x, graph.inputs[0]) is not None for x in tensors_of(node))


def fold_species(graph: EnergyGraph) -> None:
    """Replace each value that depends on an atom's element alone with a lookup."""
    count, cutoff = graph.count, graph.cutoff
    species = graph.species = graph.inputs[0]
    folded = {node for node in graph.nodes if node.op != "output" and _is_per_element(node, graph)}
    # As a second check, each table has to give the rows of another composition, in another order.
    mixed = torch.cat([torch.arange(count).flip(0), torch.arange(count // 2 + 3) % count])
    tables, check = (Probe(graph.module, *probing_inputs(one, cutoff)) for one in (torch.arange(count), mixed))
    needed = [node for node in graph.nodes if node in folded - {species} and not folded.issuperset(node.users)]
    found = {node: tables[node] for node in needed if isinstance(node.meta["val"], Tensor)}
    for node, table in [(node, table) for node, table in found.items() if agree(check[node], table[mixed])]:
        graph.replace(node, graph.add_lookup(node, table.to(node.meta["val"].dtype).contiguous()))
    graph.lookups[species] = torch.arange(count)
    graph.tidy()


def find_pair_tables(graph: EnergyGraph) -> None:
    """Find the numbers of an edge that depend only on its two elements, and their values for each ordered pair."""
    count, cutoff = graph.count, graph.cutoff
    by_pair = {
        node
        for node in graph.nodes
        if tensors_of(node) and dependence_of(node).on == On.ELEMENTS and dependence_of(node).rows is Rows.EDGE
    }
    needed = [
        node
        for node in graph.nodes
        if node in by_pair and not by_pair.issuperset(node.users) and _is_one_float(node, graph.inputs[1])
    ]
    centres, neighbours = torch.cartesian_prod(torch.arange(count), torch.arange(count)).T.contiguous()
    lengths = torch.ones(count * count, dtype=torch.float64)
    tables = Probe(graph.module, torch.arange(count), centres, neighbours, along_x(lengths), lengths > 0)
    species, *edges = probing_inputs(torch.arange(count + 7).flip(0) % count, cutoff)
    check, pairs = Probe(graph.module, species, *edges), _ordered_pairs(species, edges[0], edges[1], count)
    confirmed = [node for node in needed if agree(check[node], tables[node][pairs])]
    graph.pair_tables = {node: tables[node].to(node.meta["val"].dtype) for node in confirmed}


def _is_one_float(node: fx.Node, like: fx.Node) -> bool:
    return row_shape(node.meta["val"], like) in ((), (1,)) and node.meta["val"].is_floating_point()


def _ordered_pairs(species: Tensor, centres: Tensor, neighbours: Tensor, count: int) -> Tensor:
    return species[centres] * count + species[neighbours]


def fold_pairs(graph: EnergyGraph) -> None:
    """Replace the nodes that `find_pair_tables` found with lookups, if the passes between have left them."""
    tables = graph.pair_tables
    for node in filter(tables.__contains__, graph.nodes):
        pairs = graph.add(node, _ordered_pairs, graph.all_species, *graph.inputs[1:3], graph.count)
        graph.replace(node, graph.add(node, aten.index.Tensor, graph.add(node, tables[node].contiguous()), [pairs]))
    graph.tidy()


def specialise_weights(graph: EnergyGraph) -> None:
    """Where a kernel picks weights by element, keep only those of the chosen elements, in the order it reads them."""
    for node in graph.nodes:
        if (polynomial := graph.polynomial(node)) is None:
            continue
        call = call_of(node)
        inputs, indices = list(call.inputs), list(call.indices)
        for operand, k in enumerate(call.addressing[: len(inputs)]):
            weights = graph.constant(inputs[operand])
            if weights is None or k < 0 or indices[k] not in graph.lookups or not is_linear_in(polynomial, operand):
                continue
            used, renumbered = graph.lookups[indices[k]].unique(return_inverse=True)
            polynomial, merged = _merged(polynomial, operand, weights.cpu()[used].double())
            layout = ColumnOrder(polynomial, operand, graph.target.lanes(weights.dtype))
            polynomial = laid_out(polynomial, operand, layout)
            inputs[operand] = graph.add(node, merged[:, layout.columns].to(weights.dtype))
            indices[k] = graph.add_lookup(node, renumbered)
        if inputs != list(call.inputs):
            call = call._replace(inputs=inputs, indices=indices)
            graph.replace(node, graph.add(node, Kernel(polynomial, graph.target), *call))
    graph.tidy()


def _merged(polynomial: Polynomial, operand: int, weights: Tensor) -> tuple[Polynomial, Tensor]:
    widths = set(map(operator.attrgetter("channels"), dict(polynomial.terms)))
    if len(widths) > 1:
        return polynomial, weights
    [channels] = widths
    merged, sums = polynomial.merged(operand)
    if len(merged.terms) == len(polynomial.terms):
        return polynomial, weights
    steps = torch.arange(channels)
    columns = [sum(c * weights[:, slot.offset + slot.stride * steps] for slot, c in parts) for parts in sums]
    return merged, torch.cat(columns, dim=1)  # type: ignore[arg-type]
