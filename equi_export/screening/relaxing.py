"""Relaxing many frames side by side. One that ends gives its place in the batch to the next."""

import hashlib
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from equi_export.opening.model import OpenModel
from equi_export.screening.batches import Outcomes, graphs_of, results_or_causes
from equi_export.screening.labels import Labelled, labelled
from equi_export.screening.output import PartialOutput
from equi_export.screening.relaxation import Relax, Relaxation
from equi_export.screening.sources import SourceFrame


@dataclass
class _Entry:
    number: int  # among all frames of the run
    source: SourceFrame
    outcome: Labelled | str | None = None

    def key(self) -> str:
        return hashlib.sha256(self.source.identity()).hexdigest()


def relaxed_batches(
    model: OpenModel, frames: Iterator[SourceFrame], batch_atoms: int, options: Relax, partial: PartialOutput
) -> Iterator[Outcomes]:
    """Yield outcomes in the order of the frames. The journal keeps each from its end until its turn comes."""
    entries = (_Entry(number, source) for number, source in enumerate(frames, partial.progress.frames))
    finished = {one["key"]: one["state"] for one in partial.waiting.values()}
    in_order: deque[_Entry] = deque()
    running: list[tuple[_Entry, Atoms, Relaxation]] = []
    while True:
        room = batch_atoms - sum(len(atoms) for _, atoms, _ in running)
        while room > 0 and (entry := next(entries, None)):
            in_order.append(entry)
            try:
                atoms = entry.source.atoms()
                if (state := finished.pop(entry.key(), None)) is not None:
                    entry.outcome = _relaxed(atoms, state, model)
                else:
                    running.append((entry, atoms, Relaxation(atoms, options)))
            except ValueError as error:
                entry.outcome = str(error)
            room -= 1 if entry.outcome else max(len(atoms), 1)
        if not in_order:
            return

        found = results_or_causes(model, [graphs_of(model, relaxation.atoms) for _, _, relaxation in running])
        for (entry, atoms, relaxation), results in zip(running, found):
            try:
                if not relaxation.advance(results):
                    entry.outcome = _relaxed(atoms, relaxation.state, model)
            except ValueError as error:
                entry.outcome = str(error)
            if isinstance(entry.outcome, Labelled):
                partial.keep_waiting(entry.number, entry.key(), relaxation.state)
        running = [one for one in running if one[0].outcome is None]

        ready: Outcomes = []
        while in_order and in_order[0].outcome is not None:
            ready.append((in_order[0].source, in_order[0].outcome))
            in_order.popleft()
        if ready:
            yield ready


def _relaxed(atoms: Atoms, state: dict[str, Any], model: OpenModel) -> Labelled:
    """`state` is that of a `Relaxation`, which may have been through JSON."""
    atoms.positions, atoms.cell = np.reshape(state["positions"], (-1, 3)), state["cell"]
    results: Any = {
        name: np.array(value) if np.ndim(value) else float(value) for name, value in state["results"].items()
    }
    per_atom = {name: results[name].reshape(-1, 3) for name in ("forces", "forces_var") if name in results}
    return labelled(atoms, results | per_atom, model.outputs, **state["labels"])
