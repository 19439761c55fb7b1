"""ASE's results for one or more structures, from one call of a package."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from ase import Atoms

from equi_export.package import fields
from equi_export.package.inputs import check_elements, check_shortest_edge
from equi_export.package.loader import call_from_host
from equi_export.package.manifest import has_energy, is_local
from equi_export.structures.eager import EagerModel, Runner
from equi_export.structures.extras import extras_of
from equi_export.structures.limits import volume_of
from equi_export.structures.neighbours import NeighbourList, edges_once

# Where xx, yy, zz, yz, xz and xy lie in a flattened matrix.
_VOIGT = np.array([0, 4, 8, 5, 2, 1])


class AtomsGraph(NamedTuple):
    atoms: Atoms
    inputs: fields.Inputs


def graph_of(
    atoms: Atoms, package: Runner, neighbours: NeighbourList | None = None, keys: Mapping[str, str] | None = None
) -> AtomsGraph:
    """Return checked inputs. `neighbours` is a list that is kept between the states of one structure."""
    manifest, numbers = package.manifest, torch.from_numpy(atoms.numbers.astype(np.int64))
    check_elements(manifest["elements"], numbers)
    extras = extras_of(atoms, manifest, keys or {})
    if neighbours is None:
        edge_index, vectors = edges_once(atoms, manifest["cutoff"], manifest["dtype"])
    else:
        edge_index, vectors = neighbours.edges(atoms, manifest["dtype"])
    check_shortest_edge(manifest, float(np.sqrt((np.square(vectors) @ np.ones(3, vectors.dtype)).min(initial=np.inf))))
    edges = {"edge_index": torch.from_numpy(edge_index), "edge_vectors": torch.from_numpy(vectors)}
    return AtomsGraph(atoms, fields.inputs_from(*map(torch.from_numpy, extras), atomic_numbers=numbers, **edges))


def evaluate(package: Runner, graphs: Sequence[AtomsGraph], extras: Sequence[str] = ()) -> list[dict[str, Any]]:
    """Return each structure's results. They share one call, unless the model would let them affect each other.

    `extras` names further results: the package's extra outputs, or `virials` for those of each atom.
    """
    if isinstance(package, EagerModel):
        return [_of_eager_model(package, graph, extras) for graph in graphs]
    if len(graphs) > 1 and not is_local(package.manifest):
        return [results for graph in graphs for results in evaluate(package, [graph], extras)]
    starts = np.cumsum([0, *(len(graph.atoms) for graph in graphs)]).tolist()
    inputs = fields.joined([graph.inputs for graph in graphs])
    names = ["energies", "forces", "virials", *("edge_gradients" if name == "virials" else name for name in extras)]
    energies, forces, virials, *others = (y.numpy() for y in call_from_host(package, inputs, names))
    forces, virials = forces.astype(np.float64), virials.astype(np.float64)
    further = {name: virials + _evened(inputs, y) if name == "virials" else y for name, y in zip(extras, others)}
    totals, with_energy = package.manifest.get("totals", ()), has_energy(package.manifest)
    return [
        (results_of(graph.atoms, energies[own], forces[own], virials[own].sum(0)) if with_energy else {})
        | {name: y[own].sum(0, dtype=np.float64) if name in totals else y[own] for name, y in further.items()}
        for graph, own in zip(graphs, map(slice, starts, starts[1:]))
    ]


def _of_eager_model(model: EagerModel, graph: AtomsGraph, extras: Sequence[str]) -> dict[str, Any]:
    found = model.results(*graph, extras)
    usual = results_of(graph.atoms, found["energies"], found["forces"], found["virial"])
    energy = float(found["energy"])  # a long-range part may belong to no atom
    return usual | {"energy": energy, "free_energy": energy} | {name: found[name][()] for name in extras}


def _evened(inputs: fields.Inputs, gradients: np.ndarray) -> np.ndarray:
    """Return what moves half of each edge's virial from its centre to its neighbour, as in MACE and LAMMPS."""
    given = fields.by_name(inputs)
    products = given["edge_vectors"].double()[:, :, None] * torch.from_numpy(gradients).double()[:, None, :]
    virials = products.new_zeros(len(given["owned"]), 3, 3)
    for ends, sign in zip(given["edge_index"], (-1, 1)):
        virials.index_add_(0, ends, products, alpha=sign)
    return ((virials + virials.mT) / -4).numpy()


def results_of(atoms: Atoms, energies: np.ndarray, forces: np.ndarray, virial: np.ndarray) -> dict[str, Any]:
    energy = float(energies.sum())
    results = {"energy": energy, "free_energy": energy, "energies": energies, "forces": forces}
    if volume := volume_of(atoms.cell.array):
        results["stress"] = (virial + virial.T).take(_VOIGT) / (-2 * volume)
    return results
