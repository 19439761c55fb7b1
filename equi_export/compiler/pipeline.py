"""`export`: the stages from a model to a package, in order."""

import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.compiler.describe import describe
from equi_export.compiler.destination import Destination
from equi_export.compiler.indexing.convolutions import fuse_traced_convolutions
from equi_export.compiler.inductor.compile import build
from equi_export.compiler.inductor.fallback import hide_ops, hide_sorts_of_dynamic_size, resolve_ops
from equi_export.compiler.inductor.products import keep_products_exact
from equi_export.compiler.inductor.tuning import choose_forms
from equi_export.compiler.inductor.workspace import workspace
from equi_export.compiler.log import Log, Progress
from equi_export.compiler.options import Options
from equi_export.compiler.passes.runner import Pass, run_passes
from equi_export.compiler.passes.unfused import measure_unfused_work
from equi_export.compiler.radial.unfit import UnfitForTables
from equi_export.compiler.subject import Subject
from equi_export.compiler.subjects.flux import flux_subjects
from equi_export.compiler.subjects.opening import open_subject
from equi_export.compiler.subjects.potential import PotentialSubject
from equi_export.compiler.tiling.programs import tile_convolutions
from equi_export.compiler.tracing.rewrites import simplify
from equi_export.compiler.tracing.trace import Traced
from equi_export.compiler.verification.first_run import first_run
from equi_export.package.isolation import Child
from equi_export.package.loader import Package
from equi_export.package.machine import on_device
from equi_export.torch_private.inductor import probing_the_compiler


def export(
    model: Any,
    args: Sequence[Any] | Tensor | None = None,
    kwargs: Mapping[str, Any] | None = None,
    *,
    path: str | os.PathLike[str] | None = None,
    dynamic_shapes: Any = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype | None = None,
    head: str | None = None,
    elements: Iterable[int | str] | None = None,
    outputs: Iterable[str] = (),
    heat_flux: bool = False,
    tabulate: bool | None = None,
    fallback_ops: Iterable[Any] = (),
    cpu_arch: str = "native",
    verify: bool = True,
    progress: Progress | bool | None = None,
) -> Package:
    """Compile `model`, in eval mode, into one .pt2 that needs only torch to run. `model` is not changed.

    Args:
        model: A known potential, a single layer, or any module together with `args`. A potential may also be given as
            a file, a published name, or a MACE or SevenNet calculator.
        args: The positional arguments of an example call. The package then has the model's own signature.
        kwargs: The keyword arguments of that call.
        path: Where to write the package. None: a temporary file that lives as long as the result.
        dynamic_shapes: As for `torch.export`. None: every size that the weights do not pin is dynamic.
        device: The device that the package runs on. None: the model's.
        dtype: The float type that the package computes in. None: the model's.
        head: The head of a multi-head potential.
        elements: The symbols or atomic numbers that a potential's package keeps weights for. None: all.
        outputs: What a potential's package gives besides the usual, such as a MACE's "descriptors".
        heat_flux: Whether a potential's package can also give the heat flux. That takes a second compile.
        tabulate: Whether a potential takes its radial functions from tables. None: the fastest form that meets the
            bound of its float type. The manifest's `radial_form` and `radial_form_reason` say which, and why.
        fallback_ops: ATen ops, or their names, that LibTorch must run in the place of compiled code.
        cpu_arch: "native", or a level such as "x86-64-v3" for a package that runs on other CPUs.
        verify: Compare the package with `model`, at several sizes, before writing it.
        progress: A function that gets a line for each stage. True prints them to stderr, False
            does not, and None prints them in a terminal or a notebook.

    Example:
        >>> package = equi_export.export("mace.model", path="mace.pt2", dtype=torch.float32)  # doctest: +SKIP
    """
    destination, ops, log = Destination(path), resolve_ops(fallback_ops), Log(progress)
    choices = (dynamic_shapes, device, dtype, head, elements, outputs, heat_flux, tabulate, ops, cpu_arch, verify, log)
    with workspace(cpu_arch) as scratch:
        subject = open_subject(model, Options(*choices), args, kwargs)
        with on_device(subject.device), probing_the_compiler():
            package, *flux_model = _in_the_fastest_form(subject, scratch)
        log.stage("writing")
        destination.write(package, *flux_model)
    log.stage(f"wrote {package.path}")
    return package


def _in_the_fastest_form(subject: Subject, scratch: Path) -> list[Package]:
    try:
        return _models(subject, scratch)
    except UnfitForTables as unfit:
        assert isinstance(subject, PotentialSubject)
        exact = subject.without_tables(str(unfit))
    return _models(exact, scratch)


def _models(subject: Subject, scratch: Path) -> list[Package]:
    """Return the package, and then its model for the heat flux if it has one."""
    return [_package(one, Path(tempfile.mkdtemp(dir=scratch))) for one in (subject, *flux_subjects(subject))]


def _package(subject: Subject, scratch: Path) -> Package:
    with Child() as child:
        traced, facts = subject.trace()
        facts |= run_passes(_package_passes(subject, traced), traced.graph, subject.options.log)
        archive, traced = build(traced, subject, scratch)
        return first_run(archive, describe(subject, traced, facts), subject, traced, child)


def _package_passes(subject: Subject, traced: Traced) -> list[Pass[fx.GraphModule]]:
    """Return the passes over the whole graph, forces included. `energy.py` has those over a potential's energy."""
    gpu_passes: list[Pass[fx.GraphModule]] = [
        partial(choose_forms, typical_inputs=subject.typical_inputs, progress=subject.options.log.stage),
        keep_products_exact,
    ]
    return [
        simplify,
        *([fuse_traced_convolutions] if subject.kind == "module" else []),
        partial(measure_unfused_work, traced_sizes=traced.traced_sizes),
        partial(hide_ops, ops=subject.options.fallback_ops),
        *(gpu_passes if subject.device.type == "cuda" else [tile_convolutions]),
        hide_sorts_of_dynamic_size,
    ]
