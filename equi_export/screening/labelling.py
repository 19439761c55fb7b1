"""A whole run: its checks, its progress, and what it leaves behind when it stops."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tqdm import tqdm

from equi_export.package.extra_inputs import extra_inputs_of
from equi_export.package.loader import Package
from equi_export.screening.batches import Outcomes, labelled_batches
from equi_export.screening.first_release import is_read_as_before
from equi_export.screening.labels import Labelled
from equi_export.screening.output import Output, PartialOutput
from equi_export.screening.sources import check_options, find_sources, source_frames
from equi_export.structures.charge_and_spin import CHARGE, SPIN, Quantity, quantity_of


@dataclass(frozen=True)
class Options:
    """The flags of `equi-export run`. `kind` is --format, and `types` holds atomic numbers."""

    kind: str | None = None
    types: Sequence[int] = ()
    batch_atoms: int = 1000
    keep_going: bool = False
    resume: bool = False
    quiet: bool = False
    force: bool = False


def label_files(package: Package, inputs: Sequence[str], output_name: Path, options: Options) -> None:
    """Write the inputs' frames with their results. Raises ValueError unless every frame was written."""
    if options.batch_atoms < 1:
        raise ValueError(f"--batch-atoms must be 1 or more, got {options.batch_atoms}")
    output = Output(output_name, options.force)
    sources = find_sources(inputs, output.is_scratch)
    paths = [package.path, *(source.path for source in sources)]
    if output.path.exists() and any(path.exists() and output.path.samefile(path) for path in paths):
        raise ValueError(f"{output_name} is also an input: choose another name for the results")
    check_options(sources, options.kind, options.types)
    output.check_replaceable()

    job = {"package": package.manifest["checksum"], "--format": options.kind, "--types": list(options.types)}
    partial = output.resume(job, _report_skip) if options.resume else None
    if options.resume and partial is None:
        _notify(f"{output_name} has no unfinished run, so this one starts at the first frame")
    if partial and partial.is_of_first_release:
        finished = source_frames(sources, options.kind, options.types, lambda _: None)
        if not is_read_as_before(package.manifest, finished, partial.progress):
            partial.close()
            _notify(f"{partial.path} is of an earlier release, which read other frames: starting at the first frame")
            partial = None
    with contextlib.closing(partial or output.start(job)) as partial, _saying_what_is_kept(partial):
        frames = source_frames(sources, options.kind, options.types, _notify)
        if not partial.progress.matches(frames):  # later frames may have been mended or added since the run stopped
            raise ValueError(
                f"the first {partial.progress.frames} frames, or the names of their files, are not those of the "
                "unfinished run. Leave out --resume to start again"
            )
        unused = {CHARGE, SPIN}.difference(map(quantity_of, extra_inputs_of(package.manifest)))
        # In a log file, each refresh of the bar is one more line.
        interval = 0.2 if sys.stderr.isatty() else 30
        with tqdm(unit=" frames", initial=partial.progress.frames, mininterval=interval, disable=options.quiet) as bar:
            for outcomes in labelled_batches(package, frames, options.batch_atoms, options.keep_going):
                _record(outcomes, partial, options.keep_going)
                unused -= _report_unused(unused, outcomes)
                bar.update(len(outcomes))
        if not partial.written:
            raise ValueError(f"no frame could be computed, so {output_name} was not written")
        partial.finish()
    if skipped := partial.progress.skipped:
        raise ValueError(f"skipped {skipped} of {partial.progress.frames} frames. The others are in {output_name}")


def _record(outcomes: Outcomes, partial: PartialOutput, keep_going: bool) -> None:
    progress, labelled, skips, failure = partial.progress, [], [], None
    for source, outcome in outcomes:
        if not isinstance(outcome, str):
            labelled.append(outcome)
        elif keep_going:
            skips.append(f"{source}: {outcome}")
        else:
            failure = f"{source}: {outcome}"
            break
        progress = progress.after(source)
    partial.append(labelled, skips, progress._replace(skipped=progress.skipped + len(skips)))
    for message in skips:
        _report_skip(message)
    if failure:
        raise ValueError(failure)


def _report_unused(quantities: set[Quantity], outcomes: Outcomes) -> set[Quantity]:
    """Warn of the first frame that states one of `quantities`, which the model ignores. Returns those it warned of."""
    told: set[Quantity] = set()
    for source, outcome in outcomes:
        for quantity in quantities - told:
            if isinstance(outcome, Labelled) and quantity.is_unusual(outcome.atoms):
                _notify(f"{source} states a {quantity.name}, but the model has no input for one")
                told.add(quantity)
    return told


@contextlib.contextmanager
def _saying_what_is_kept(partial: PartialOutput) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, KeyboardInterrupt) as error:
        if not partial.written:
            partial.discard()
            raise
        kept = f"The results up to {partial.progress.last} are in {partial.path}: {partial.written} frames"
        kept += ". --resume goes on from there"
        raise (
            KeyboardInterrupt(kept) if isinstance(error, KeyboardInterrupt) else ValueError(f"{error}\n{kept}")
        ) from error


def _report_skip(message: str) -> None:
    _notify(f"skipped {message}")


def _notify(message: str) -> None:
    tqdm.write(f"equi-export: {message}", file=sys.stderr)
