"""A MACE's twin: a converted copy that computes with the model's own parameters."""

import logging
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.swap import convert_with_outcomes
from equi_export.kernels.cpp.compiler import CompilerError
from equi_export.kernels.selection import backend, chosen_backend, default_backend, require_backend
from equi_export.package.errors import ExportError
from equi_export.torch_private.core import version_of
from equi_export.training.by_element import use_present_elements
from equi_export.training.pairs import EdgePairs, share_radial_networks
from equi_export.training.pieces import split_contractions


class Twin:
    """Gradients of its results reach the parameters of the model that it was made from."""

    def __init__(self, model: Any) -> None:
        device = next(model.parameters()).device
        self.backend = chosen_backend() or default_backend(device.type)
        if self.backend == "aten" and chosen_backend() is None:
            raise ExportError(f"there are no fused kernels for {device.type}: use --device cpu or cuda")
        try:
            require_backend(self.backend, device.type)
        except CompilerError as error:
            raise ExportError(f"the fused kernels cannot be built: {error}") from error

        converted, outcomes = convert_with_outcomes(model, share_tensors=True)
        faults = [str(outcome) for outcome in outcomes if outcome.needs_warning]
        fused = {outcome.name for outcome in outcomes if outcome.action == "fused"}
        faults += [
            f"the convolution of {name} ({type(block).__name__}) has no fused form"
            for name, block in model.named_modules()
            if name.split(".")[-2:-1] == ["interactions"] and name not in fused
        ]
        if faults or not fused:
            reasons = "; ".join(faults) or "it has no convolution of a known kind"
            raise ExportError(f"this model cannot run on the fused layers: {reasons}. Use mace_run_train.")
        self.module, self.pairs = converted, EdgePairs()
        if self.backend == "triton":
            split_contractions(converted)
        with torch.random.fork_rng(devices=[]):
            use_present_elements(converted)
        # On a GPU the gradients of shared weights would need atomics.
        self.shared = share_radial_networks(converted, self.pairs) if device.type == "cpu" else 0
        logging.info(
            f"equi_export: {type(model).__name__} runs on the {self.backend} kernels, with {len(fused)} fused "
            f"convolutions, of which {self.shared} compute their radial weights once for each pair of atoms"
        )
        self.parts = _parts(model)
        self.buffers = [_Snapshot(buffer) for buffer in model.buffers()]

    def is_stale(self, model: torch.nn.Module) -> bool:
        """Whether the model has other parts by now, or other values in a buffer that a kernel may have built in."""
        return list(map(id, _parts(model))) != list(map(id, self.parts)) or any(b.changed() for b in self.buffers)

    def run(self, training_mode: bool, data: Any, *args: Any, **kwargs: Any) -> Any:
        if self.module.training != training_mode:
            self.module.train(training_mode)
        # A force for each edge needs each edge's own radial weights.
        by_edge = args or kwargs.get("compute_edge_forces") or kwargs.get("compute_atomic_stresses")
        self.pairs.start_batch(data, share=self.shared > 0 and not by_edge)
        with backend(self.backend):
            return torch.nn.Module.__call__(self.module, data, *args, **kwargs)


def _parts(model: torch.nn.Module) -> list[object]:
    """All that a model holds, without the model itself: a twin must not keep that alive."""
    return [*list(model.modules())[1:], *model.parameters(), *model.buffers()]


class _Snapshot:
    def __init__(self, buffer: Tensor) -> None:
        self.buffer, self.version, self.values = buffer, version_of(buffer), buffer.detach().clone()

    def changed(self) -> bool:
        # Loading a checkpoint writes to every buffer, and so does each step of a distributed run.
        if version_of(self.buffer) != self.version and not torch.equal(self.buffer, self.values):
            return True
        self.version = version_of(self.buffer)
        return False
