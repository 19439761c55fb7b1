"""`export`: the stages in order."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from equi_export.compiler.describe import describe
from equi_export.compiler.energy import specialise
from equi_export.compiler.graph import Target
from equi_export.compiler.inductor.compile import compile_graph
from equi_export.compiler.inductor.cpu_arch import check_cpu_arch
from equi_export.compiler.inductor.fallback import Op, hide_ops, hide_sorts_of_dynamic_size, keeping_whole, resolve_ops
from equi_export.compiler.inductor.native import NativeCode
from equi_export.compiler.inductor.products import keep_products_exact
from equi_export.compiler.inductor.tuning import choose_forms
from equi_export.compiler.inductor.workspace import workspace
from equi_export.compiler.subject import Subject, prepare, too_old
from equi_export.compiler.tracing.rewrites import simplify
from equi_export.compiler.tracing.trace import Traced, trace
from equi_export.compiler.typical import typical_inputs
from equi_export.compiler.unfused import unfused_share
from equi_export.compiler.verification.first_run import checked_package
from equi_export.compiler.verification.reach import settle_reach
from equi_export.kernels import selection
from equi_export.kernels.cpp.compiler import CompilerError, missing_compiler, vector_bytes
from equi_export.package.archive import write_package
from equi_export.package.errors import ExportError
from equi_export.package.loader import Package, temporary_path
from equi_export.package.machine import full_precision, on_device, requirements
from equi_export.package.manifest import Manifest
from equi_export.potentials.choices import check_flags
from equi_export.potentials.model_files import without_script_warnings
from equi_export.potentials.sources import model_of
from equi_export.potentials.structures import small_molecule
from equi_export.torch_private.inductor import probing_the_compiler, quiet_about_fallbacks

Progress = Callable[[str], object] | bool | None

# Tracing and Inductor both keep state in the process.
_ONE_AT_A_TIME = threading.Lock()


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
    tabulate: bool = False,
    fallback_ops: Iterable[Any] = (),
    cpu_arch: str = "native",
    verify: bool = True,
    progress: Progress = None,
) -> Package:
    """Compile `model`, in eval mode, into one .pt2 that needs only torch to run. `model` is not changed.

    Args:
        model: A known potential, a single layer, or any module together with `args`. A potential may also be given as
            a file, a published name, or a MACE or SevenNet calculator.
        args, kwargs: An example call. The package then has the model's own signature.
        path: Where to write the package. None: a temporary file that lives as long as the result.
        dynamic_shapes: As for `torch.export`. None: every size that the weights do not pin is dynamic.
        device, dtype: Those of the package. None: the model's.
        head: The head of a multi-head potential.
        elements: The symbols or atomic numbers that a potential's package keeps weights for. None: all.
        outputs: What a potential's package gives besides the usual, such as a MACE's "descriptors".
        tabulate: Take a potential's radial functions from tables, to an error that the manifest gives.
        fallback_ops: ATen ops, or their names, that LibTorch must run in the place of compiled code.
        cpu_arch: "native", or a level such as "x86-64-v3" for a package that runs on other CPUs.
        verify: Compare the package with `model`, at several sizes, before writing it.
        progress: A function that gets a line for each stage. True prints them to stderr, False
            does not, and None prints them in a terminal or a notebook.
    """
    destination = None if path is None else _checked_destination(path)
    if complaint := missing_compiler():
        raise ExportError(f"an export needs a compiler, but {complaint}")
    check_cpu_arch(cpu_arch)
    check_flags(tabulate=tabulate, verify=verify)
    fallbacks = resolve_ops(fallback_ops)
    stage = _Stages(progress)
    temporaries = tempfile.gettempdir()  # the workspace may give it another name for a while

    with _ONE_AT_A_TIME, _isolated(), workspace() as scratch, contextlib.ExitStack() as beside:
        model, head = model_of(model, head)
        beside.enter_context(probing_the_compiler())  # only now, so that a bad file's error need not wait for it
        stage("converting the model")
        subject = prepare(model, args, kwargs, dynamic_shapes, device, dtype, head, elements, outputs)
        for outcome in subject.outcomes:
            if outcome.needs_warning:
                warnings.warn(f"equi_export.export {outcome}", stacklevel=2)

        with on_device(subject.device):
            stage("tracing")
            backend = selection.chosen_backend() or selection.default_backend(subject.device.type)
            target = Target(backend, subject.device, vector_bytes(cpu_arch) if backend == "cpp" else 0)
            with selection.backend(backend), keeping_whole(fallbacks), _blaming_a_broken_source(subject):
                module, of_kind = specialised(subject, target, tabulate, stage)
                traced = trace(module, subject.signature, subject.axes)
            of_build = _made_ready(traced, subject, fallbacks, stage) | requirements(subject.device, cpu_arch)

            stage("compiling the package")
            native = NativeCode(traced.graph, subject.device.type, cpu_arch, subject.adapter is not None)
            try:
                with quiet_about_fallbacks() if fallbacks else contextlib.nullcontext():
                    archive, traced = compile_graph(traced, subject.signature, native, scratch)
            except CompilerError as error:
                raise ExportError(str(error)) from error

            if verify:
                stage("verifying against the model")
            manifest = describe(subject, traced, backend, of_kind, of_build)
            package = checked_package(archive, manifest, subject, traced, verify)

        stage("writing")
        written = destination or temporary_path(temporaries)
        package.manifest.update(write_package(archive, package.manifest, written))
        package.path = written
        if destination is None:
            package._own_its_file()
    stage(f"wrote {written}")
    return package


def specialised(
    subject: Subject, target: Target, tabulate: bool, progress: Callable[[str], object] = str
) -> tuple[torch.nn.Module, Manifest]:
    """Return the module to compile, and the manifest's fields for its kind."""
    if tabulate and (subject.adapter is None or target.backend == "aten"):
        raise ValueError("tabulate applies only to a known potential with fused kernels, without example arguments")
    if subject.adapter is None:
        return subject.module, {"kind": "module"}
    potential = subject.potential
    result = specialise(potential, subject.signature.args, target, tabulate, progress)
    reach = settle_reach(result.dependence, subject, subject.adapter)
    return potential.with_energy(result.energy, result.exchanges is not None), {
        "kind": "potential",
        "cutoff": potential.cutoff,
        "layers": reach.layers,
        "local": reach.local,
        "elements": potential.elements,
        "head": subject.adapter.head,
        "heads": list(subject.adapter.heads),
        "tables": result.tables,
        "exchanges": result.exchanges,
        "dropped": result.dropped,
        "reference_energies": potential.reference_energies.tolist(),
        "extra_inputs": [one.described() for one in potential.extra_inputs],
        "descriptor_layers": subject.adapter.descriptor_layers if "descriptors" in potential.extra_outputs else None,
    }


def _made_ready(
    traced: Traced, subject: Subject, fallbacks: Sequence[Op], progress: Callable[[str], object]
) -> Manifest:
    """Make the last changes to the graph before Inductor gets it, and return what the manifest says of them."""
    simplify(traced.graph)
    facts: Manifest = {"unfused_share": unfused_share(traced), "fallback_ops": hide_ops(traced.graph, fallbacks)}
    if subject.device.type == "cuda":
        facts["kernel_forms"] = choose_forms(traced.graph, functools.partial(typical_inputs, subject), progress)
        keep_products_exact(traced.graph)
    hide_sorts_of_dynamic_size(traced.graph)
    return facts


@contextlib.contextmanager
def _blaming_a_broken_source(subject: Subject) -> Iterator[None]:
    """A model that was saved by a much older release of its library opens, and then lacks what today's code needs."""
    try:
        yield
    except Exception:
        if subject.adapter is not None:
            try:
                subject.reference(*subject.placed(small_molecule(subject.potential.elements, subject.potential.cutoff)))
            except AttributeError as failure:
                raise too_old(failure) from failure
        raise


def _checked_destination(path: str | os.PathLike[str]) -> Path:
    """Fail now rather than after minutes of compiling."""
    destination = Path(path).expanduser().absolute()
    if destination.suffix != ".pt2":
        raise ValueError(f"torch loads only packages whose name ends in .pt2, got {destination.name}")
    if destination.is_dir():
        raise IsADirectoryError(f"{destination} is a folder")
    if not destination.parent.is_dir():
        raise FileNotFoundError(f"the folder {destination.parent} does not exist")
    if not os.access(destination.parent, os.W_OK):
        raise PermissionError(f"cannot write to {destination.parent}")
    return destination


@contextlib.contextmanager
def _isolated() -> Iterator[None]:
    """Leave the caller's random state alone, and do not depend on their grad mode or their precision of products."""
    devices = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with (
        torch.random.fork_rng(devices=devices),
        torch.inference_mode(False),
        torch.no_grad(),
        full_precision(),
        without_script_warnings(),
    ):
        yield


class _Stages:
    def __init__(self, progress: Progress) -> None:
        if progress is None:
            progress = sys.stderr.isatty() or "ipykernel" in sys.modules
        self.progress, self.start = progress, time.monotonic()

    def __call__(self, stage: str) -> None:
        if callable(self.progress):
            self.progress(stage)
        elif self.progress:
            print(f"[equi_export {time.monotonic() - self.start:4.0f} s] {stage}", file=sys.stderr, flush=True)
