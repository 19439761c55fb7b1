"""Any module, exported under its own signature."""

import torch
from torch import Tensor

from equi_export.compiler.subject import Run, Subject
from equi_export.compiler.tracing.trace import Traced
from equi_export.compiler.verification.modules import verify_module
from equi_export.package.manifest import Manifest


class ModuleSubject(Subject):
    kind = "module"

    def frozen(self) -> tuple[torch.nn.Module, Manifest]:
        return self.module, {"kind": "module"}

    def typical_inputs(self) -> list[Tensor]:
        return list(self.signature.tensors.values())

    def check(self, run: Run, traced: Traced, manifest: Manifest) -> Manifest:
        return {"verified": verify_module(run, self, traced) if self.options.verify else None}
