"""From frames to their results, or to the reason why they have none, a batch at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from ase import Atoms

from equi_export.package.loader import Package
from equi_export.screening.labels import Labelled, keep_labels
from equi_export.screening.readers.occupancy import check_ordered
from equi_export.screening.readers.text import show_bytes
from equi_export.screening.sources import SourceFrame, cause_of
from equi_export.structures.evaluation import AtomsGraph, evaluate, graph_of

Outcomes = list[tuple[SourceFrame, Labelled | str]]


def labelled_batches(
    package: Package, frames: Iterator[SourceFrame], batch_atoms: int, keep_going: bool
) -> Iterator[Outcomes]:
    """Each frame with its results, or with the cause of its failure.

    A batch depends only on the frames from its first on, so a resumed run makes the batches of an unbroken one.
    """
    batch: list[tuple[SourceFrame, Atoms | str]] = []
    size = 0
    for source in frames:
        atoms = parsed(source)
        count = 1 if isinstance(atoms, str) else max(len(atoms), 1)
        if batch and size + count > batch_atoms:
            yield _outcomes(package, batch)
            batch, size = [], 0
        batch.append((source, atoms))
        size += count
        if isinstance(atoms, str) and not keep_going:
            break
    if batch:
        yield _outcomes(package, batch)


def parsed(source: SourceFrame) -> Atoms | str:
    """The frame with its labels in their places, or the reason why it cannot be read."""
    try:
        atoms = source.frame.parse()
        check_ordered(atoms)
        origin = {"source_file": show_bytes(str(source.path)), "source_index": source.position}
        keep_labels(atoms, {**origin, **source.frame.origin})
    except Exception as error:  # ASE's readers raise all kinds
        return cause_of(error)
    return atoms


def _graph(package: Package, atoms: Atoms) -> AtomsGraph | str:
    try:
        return graph_of(atoms, package)
    except (ValueError, RuntimeError) as error:
        return str(error)


def _outcomes(package: Package, batch: Sequence[tuple[SourceFrame, Atoms | str]]) -> Outcomes:
    graphs = [atoms if isinstance(atoms, str) else _graph(package, atoms) for _, atoms in batch]
    results = iter(_results(package, [graph for graph in graphs if not isinstance(graph, str)]))
    return [(source, graph if isinstance(graph, str) else next(results)) for (source, _), graph in zip(batch, graphs)]


def _results(package: Package, graphs: Sequence[AtomsGraph]) -> list[Labelled | str]:
    """A batch that fails is halved, again and again, until the frames at fault stand alone."""
    if not graphs:
        return []
    try:
        results = evaluate(package, graphs)
        if not np.isfinite(np.concatenate([value for one in results for value in one.values()], axis=None)).all():
            raise ValueError("the model's results are not finite")
    except (ValueError, RuntimeError) as error:
        if len(graphs) == 1:
            return [str(error)]
        half = len(graphs) // 2
        return _results(package, graphs[:half]) + _results(package, graphs[half:])
    return [Labelled(graph.atoms, one) for graph, one in zip(graphs, results)]
