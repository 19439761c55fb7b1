"""From frames to their results, or to the reason why they have none, a batch at a time."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from ase import Atoms

from equi_export.opening import committee
from equi_export.opening.model import OpenModel
from equi_export.screening.labels import Labelled, labelled
from equi_export.screening.sources import SourceFrame
from equi_export.structures.evaluation import AtomsGraph, evaluate, graph_of

Outcomes = list[tuple[SourceFrame, Labelled | str]]
Graphs = list[AtomsGraph]  # of one structure, for each member of a committee


def labelled_batches(model: OpenModel, frames: Iterator[SourceFrame], batch_atoms: int) -> Iterator[Outcomes]:
    """Each frame with its results, or with the cause of its failure.

    A batch depends only on the frames from its first on, so a resumed run makes the batches of an unbroken one.
    """
    batch: list[tuple[SourceFrame, Graphs | str]] = []
    size = 0
    for source in frames:
        try:
            graphs = graphs_of(model, source.atoms())
        except ValueError as error:
            graphs = str(error)
        count = 1 if isinstance(graphs, str) else max(len(graphs[0].atoms), 1)
        if batch and size + count > batch_atoms:
            yield _outcomes(model, batch)
            batch, size = [], 0
        batch.append((source, graphs))
        size += count
    if batch:
        yield _outcomes(model, batch)


def _outcomes(model: OpenModel, batch: Sequence[tuple[SourceFrame, Graphs | str]]) -> Outcomes:
    found = results_or_causes(model, [graphs for _, graphs in batch])
    return [
        (source, results if isinstance(results, str) else labelled(graphs[0].atoms, results, model.outputs))  # type: ignore[union-attr]
        for (source, graphs), results in zip(batch, found)
    ]


def graphs_of(model: OpenModel, atoms: Atoms) -> Graphs | str:
    try:
        return [graph_of(atoms, package) for package in model.packages]
    except (ValueError, RuntimeError) as error:
        return str(error)


def results_or_causes(model: OpenModel, batch: Sequence[Graphs | str]) -> list[dict[str, Any] | str]:
    results = iter(_results(model, [graphs for graphs in batch if not isinstance(graphs, str)]))
    return [graphs if isinstance(graphs, str) else next(results) for graphs in batch]


def _results(model: OpenModel, batch: Sequence[Graphs]) -> list[dict[str, Any] | str]:
    """A batch that fails is halved, again and again, until the frames at fault stand alone."""
    if not batch:
        return []
    try:
        members = [evaluate(one, graphs, list(model.outputs)) for one, graphs in zip(model.packages, zip(*batch))]
        added = model.dispersion.results([one[0].atoms for one in batch]) if model.dispersion else [{}] * len(batch)
        results: list[Any] = list(map(committee.combined, zip(*members), added))
        if not np.isfinite(np.concatenate([value for one in results for value in one.values()], axis=None)).all():
            raise ValueError("the model's results are not finite")
    except (ValueError, RuntimeError) as error:
        if len(batch) == 1:
            return [str(error)]
        half = len(batch) // 2
        return _results(model, batch[:half]) + _results(model, batch[half:])
    return results
