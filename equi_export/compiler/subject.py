"""What the stages of an export ask of the thing that they export."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from equi_export.compiler.graph import Target
from equi_export.compiler.options import Options
from equi_export.compiler.source import SourceModel
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.compiler.tracing.trace import Traced, trace
from equi_export.kernels.selection import backend
from equi_export.package.manifest import Manifest
from equi_export.torch_private.inductor import keeping_composites_whole

# Calls the package with each list of input tensors.
Run = Callable[[Sequence[list[Tensor]]], list[Any]]


@dataclass(frozen=True)
class Subject(ABC):
    module: torch.nn.Module  # converted, cast and on the package's device
    signature: Signature
    axes: list[dict[int, Axis]]
    reference: SourceModel  # called like the package
    target: Target
    dtype: torch.dtype
    precision: torch.dtype  # the narrowest float type in the source's arithmetic or the package's
    options: Options
    kind: ClassVar[str]

    @property
    def device(self) -> torch.device:
        return self.target.device

    def trace(self) -> tuple[Traced, Manifest]:
        """Return the whole graph of the package, and what the manifest says of this kind of subject."""
        self.options.log.stage("tracing")
        with backend(self.target.backend), keeping_composites_whole(self.options.fallback_ops):
            module, facts = self.frozen()
            return trace(module, self.signature, self.axes), facts

    @abstractmethod
    def frozen(self) -> tuple[torch.nn.Module, Manifest]:
        """Return the module after any rewrites that its constant weights allow, and the manifest's facts of them."""

    @abstractmethod
    def typical_inputs(self) -> list[Tensor]:
        """Return inputs like those that the package will get, on which the forms of its GPU kernels are timed."""

    @abstractmethod
    def check(self, run: Run, traced: Traced, manifest: Manifest) -> Manifest:
        """Verify a new package, unless the options forbid it, and return the manifest's record of its results."""
