"""A whole run: its checks, its progress, and what it leaves behind when it stops."""

import contextlib
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from tqdm import tqdm

from equi_export.opening import cache
from equi_export.opening.model import OpenModel, export_options, open_model
from equi_export.package.extra_inputs import extra_inputs_of
from equi_export.screening.batches import labelled_batches
from equi_export.screening.first_release import is_read_as_before
from equi_export.screening.labels import Labelled
from equi_export.screening.output import Output, PartialOutput
from equi_export.screening.relaxation import Relax
from equi_export.screening.relaxing import relaxed_batches
from equi_export.screening.sources import SourceFrame, check_options, find_sources, source_frames
from equi_export.structures.charge_and_spin import CHARGE, SPIN, quantity_of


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
    export: cache.Options = export_options()  # noqa: RUF009
    dispersion: Mapping[str, Any] | None = None
    relax: Relax | None = None
    settings: Mapping[str, Any] | None = None  # of the model


def label_files(source: Any, inputs: Sequence[str], output_name: Path, options: Options) -> None:
    """Write the inputs' frames with their results. Raises ValueError unless every frame was written."""
    if options.batch_atoms < 1:
        raise ValueError(f"--batch-atoms must be 1 or more, got {options.batch_atoms}")
    output = Output(output_name, options.force)
    sources = find_sources(inputs, output.is_scratch)
    _check_not_an_input(output, [one.path for one in sources])
    check_options(sources, options.kind, options.types)
    output.check_replaceable()
    model = open_model(source, options.export, options.dispersion, not options.quiet, options.settings)  # for minutes
    if options.relax:
        model.check_has_energy("--relax")
    _check_not_an_input(output, [one for one in model.sources if isinstance(one, Path)])

    job = {
        "package": model.identity(),
        "--format": options.kind,
        "--types": list(options.types),
        "setting of --dispersion": model.dispersion and model.dispersion.settings,
        "setting of --relax": options.relax and asdict(options.relax),
        "--outputs": list(model.outputs) or None,
        "--pbc-handling": options.settings or None,
    }
    unfinished = output.unfinished(job) if options.resume else None
    if options.resume and not unfinished:
        _notify(f"{output_name} has no unfinished run, so this one starts at the first frame")
    frames = source_frames(sources, options.kind, options.types, _notify)
    with contextlib.closing(PartialOutput(output, unfinished or output.start(job), _notify)) as partial:
        partial.replay()
        manifest = model.packages[0].manifest
        if partial.is_of_first_release and not is_read_as_before(manifest, frames, partial.progress):
            _notify(f"{partial.path} is of an earlier release, which read other frames: starting at the first frame")
            return label_files(source, inputs, output_name, replace(options, resume=False))
        with _saying_what_is_kept(partial):
            # Later frames may have been mended or added since the run stopped.
            if not partial.is_of_first_release and not partial.progress.matches(frames):
                raise ValueError(
                    f"the first {partial.progress.frames} frames, or the names of their files, are not those of the "
                    "unfinished run. Leave out --resume to start again"
                )
            _label(model, frames, partial, options)
            if not partial.written:
                raise ValueError(f"no frame could be computed, so {output_name} was not written")
            partial.finish()
    if unconverged := partial.progress.unconverged:
        _notify(f"{unconverged} of {partial.written} structures did not converge, and have relax_converged=False")
    if skipped := partial.progress.skipped:
        raise ValueError(f"skipped {skipped} of {partial.progress.frames} frames. The others are in {output_name}")


def _check_not_an_input(output: Output, paths: Sequence[Path]) -> None:
    if output.path.exists() and any(path.exists() and output.path.samefile(path) for path in paths):
        raise ValueError(f"{output.path} is also an input: choose another name for the results")


def _label(model: OpenModel, frames: Iterator[SourceFrame], partial: PartialOutput, options: Options) -> None:
    taken = [set(map(quantity_of, extra_inputs_of(package.manifest))) for package in model.packages]
    ignored = {CHARGE, SPIN} - set.intersection(*taken)
    if options.relax:
        batches = relaxed_batches(model, frames, options.batch_atoms, options.relax, partial)
    else:
        batches = labelled_batches(model, frames, options.batch_atoms)
    interval = 0.2 if sys.stderr.isatty() else 30  # in a log file, each refresh of the bar is one more line
    with tqdm(unit=" frames", initial=partial.progress.frames, mininterval=interval, disable=options.quiet) as bar:
        for outcomes in batches:
            for index, (source, outcome) in enumerate(outcomes):
                if isinstance(outcome, Labelled):
                    for quantity in [one for one in ignored if one.is_unusual(outcome.atoms)]:
                        _notify(f"{source} states a {quantity.name}, but the model has no input for one")
                        ignored.remove(quantity)  # only the first such frame is named
                    if cause := outcome.atoms.info.get("relax_error"):
                        _notify(f"{source} blew up, and is written as it was when its forces were smallest: {cause}")
                elif not options.keep_going:
                    partial.append(outcomes[:index])
                    raise ValueError(f"{source}: {outcome}")
            partial.append(outcomes)
            bar.update(len(outcomes))


@contextlib.contextmanager
def _saying_what_is_kept(partial: PartialOutput) -> Iterator[None]:
    try:
        yield
    except (ValueError, OSError, KeyboardInterrupt) as error:
        if not partial.written and not partial.waiting:
            partial.discard()
            raise
        kept = f"The results up to {partial.progress.last} are in {partial.path}: {partial.written} frames. "
        kept = kept if partial.written else ""
        if partial.waiting:
            kept += f"The journal of {partial.path} holds {len(partial.waiting)} further relaxed structures. "
        kept += "--resume goes on from there"
        raise (
            KeyboardInterrupt(kept) if isinstance(error, KeyboardInterrupt) else ValueError(f"{error}\n{kept}")
        ) from error


def _notify(message: str) -> None:
    tqdm.write(f"equi-export: {message}", file=sys.stderr)
