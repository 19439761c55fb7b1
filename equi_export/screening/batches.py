"""From frames to their results, or to the reason why they have none, a batch at a time."""

from collections.abc import Iterator, Sequence

import numpy as np

from equi_export.package.loader import Package
from equi_export.screening.labels import Labelled
from equi_export.screening.sources import SourceFrame
from equi_export.structures.evaluation import AtomsGraph, evaluate, graph_of

Outcomes = list[tuple[SourceFrame, Labelled | str]]


def labelled_batches(package: Package, frames: Iterator[SourceFrame], batch_atoms: int) -> Iterator[Outcomes]:
    """Each frame with its results, or with the cause of its failure.

    A batch depends only on the frames from its first on, so a resumed run makes the batches of an unbroken one.
    """
    batch: list[tuple[SourceFrame, AtomsGraph | str]] = []
    size = 0
    for source in frames:
        try:
            graph: AtomsGraph | str = graph_of(source.atoms(), package)
        except (ValueError, RuntimeError) as error:
            graph = str(error)
        count = 1 if isinstance(graph, str) else max(len(graph.atoms), 1)
        if batch and size + count > batch_atoms:
            yield _outcomes(package, batch)
            batch, size = [], 0
        batch.append((source, graph))
        size += count
    if batch:
        yield _outcomes(package, batch)


def _outcomes(package: Package, batch: Sequence[tuple[SourceFrame, AtomsGraph | str]]) -> Outcomes:
    results = iter(_results(package, [graph for _, graph in batch if not isinstance(graph, str)]))
    return [(source, graph if isinstance(graph, str) else next(results)) for source, graph in batch]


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
