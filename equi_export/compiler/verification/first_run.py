"""The first calls of a package that has just been compiled: its verification and its known answer."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from equi_export.compiler.subject import Subject
from equi_export.compiler.tracing.rewrites import calls_ops_of_the_user
from equi_export.compiler.tracing.trace import Traced
from equi_export.package.errors import ExportError
from equi_export.package.inputs import prepare_inputs
from equi_export.package.isolation import Child, RunFailure
from equi_export.package.loader import Package
from equi_export.package.manifest import Manifest


def first_run(archive: Path, manifest: Manifest, subject: Subject, traced: Traced, child: Child) -> Package:
    """Return the package, with the results of those calls added to its manifest."""
    if subject.options.verify:
        subject.options.log.stage("verifying against the model")
    package = Package(archive, manifest, subject.device)
    # A package calls a user's own op through torch's registry, and another process would lack it.
    runner = _Runner(package, subject, None if calls_ops_of_the_user(traced.graph) else child)
    package.manifest.update(subject.check(runner, traced, manifest))
    return package


class _Runner:
    """Makes its first calls in another process, so that a fault in compiled code is an error and does not end ours."""

    def __init__(self, package: Package, subject: Subject, child: Child | None) -> None:
        self.package, self.signature, self.child = package, subject.signature, child

    def __call__(self, calls: Sequence[list[Tensor]]) -> list[Any]:
        package, arguments = self.package, list(map(self.signature.call_with, calls))
        if self.child is None:
            return [package(*args, **kwargs) for args, kwargs in arguments]
        inputs = [prepare_inputs(package.manifest, package.device, *one) for one in arguments]
        try:
            results = self.child.run(package.path, package.device, inputs)
        except RunFailure as failure:
            raise ExportError(
                f"verification failed: the compiled code {failure}\nIf you suspect an op, name it in `fallback_ops`. "
                "No file was written."
            ) from None
        self.child = None
        return list(map(package._structured, results))
