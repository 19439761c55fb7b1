"""The order in which a GPU's convolutions visit the edges.

Atoms of one element run side by side, and each goes through its edges by their rows of the tables. So programs that
share a cache read the same rows at about the same time. Edges past the cutoff, as in the skin of a neighbour list, come
last and are skipped: a potential has to give the same results without them.
"""

from typing import Any

from equi_export.compiler.graph import EnergyGraph, Kernel, Layer
from equi_export.compiler.radial.feeding import RadialKernel
from equi_export.kernels.call import Call
from equi_export.kernels.triton.grouping import with_preferences


def order_visits(graph: EnergyGraph) -> None:
    species, centres, neighbours, _, inside, *_ = graph.inputs
    species_of_ends = {centres: species, neighbours: graph.all_species}
    for node in graph.module.graph.find_nodes(op="call_module"):
        if not isinstance(graph.module.get_submodule(node.target), Layer | Kernel | RadialKernel):
            continue
        call: Any = Call._make(node.args[-len(Call._fields) :])
        only_sums = all(k >= 0 for k in call.addressing[len(call.inputs) :])
        # A kernel groups its rows by its last index.
        if only_sums and call.indices and (ends := call.indices[-1]) in species_of_ends:
            ordered = graph.add(node, with_preferences, ends, inside, graph.table_rows or 0, species_of_ends[ends])
            call = call._replace(indices=[*call.indices[:-1], ordered])
            node.args = (*node.args[: -len(call)], *call)
    graph.tidy()
