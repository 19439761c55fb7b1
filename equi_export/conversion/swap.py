"""`convert`: a copy of a model with its equivariant modules replaced by ours."""

from __future__ import annotations

import copy
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch.utils import _pytree as pytree

from equi_export.conversion import cuet_layers, e3nn_layers, mace_layers
from equi_export.conversion.errors import NotConvertible
from equi_export.conversion.examples import example_arguments, placement
from equi_export.conversion.fusion import fused
from equi_export.conversion.identity import forward_owner, is_customised
from equi_export.kernels.selection import backend

Builder = Callable[[Any], torch.nn.Module]

# By `forward_owner`.
_BUILDERS: dict[tuple[str, str], Builder] = {
    ("cuequivariance_torch", "ChannelWiseTensorProduct"): cuet_layers.channel_wise,
    ("cuequivariance_torch", "FullyConnectedTensorProduct"): cuet_layers.fully_connected,
    ("cuequivariance_torch", "Linear"): cuet_layers.linear,
    ("cuequivariance_torch", "SegmentedPolynomial"): cuet_layers.segmented_polynomial,
    ("cuequivariance_torch", "SphericalHarmonics"): cuet_layers.spherical_harmonics,
    ("cuequivariance_torch", "SymmetricContraction"): cuet_layers.symmetric_contraction,
    ("cuequivariance_torch", "TransposeIrrepsLayout"): cuet_layers.transpose_layout,
    ("cuequivariance_torch", "TransposeSegments"): cuet_layers.transpose_segments,
    ("e3nn", "Extract"): lambda source: e3nn_layers.Extract(source, single=type(source).__name__ == "ExtractIr"),
    ("e3nn", "Linear"): e3nn_layers.Linear,
    ("e3nn", "SphericalHarmonics"): e3nn_layers.SphericalHarmonics,
    ("e3nn", "TensorProduct"): e3nn_layers.TensorProduct,
    ("e3nn", "TensorSquare"): e3nn_layers.TensorSquare,
    ("mace", "SymmetricContraction"): mace_layers.SymmetricContraction,
}
_PLAIN_TORCH = {("e3nn", "Gate"), ("e3nn", "_Layer"), ("cuequivariance_torch", "BatchNorm")}


class Outcome(NamedTuple):
    name: str
    kind: str
    action: str  # "swapped", "fused", "kept" or "left"
    reason: str = ""

    def __str__(self) -> str:
        return f"{self.action} {self.name or 'the model'} ({self.kind})" + (self.reason and f": {self.reason}")


def convert(model: torch.nn.Module, *, report: Callable[[str], object] | None = None) -> torch.nn.Module:
    """A trainable copy of `model` whose cuEquivariance, e3nn and MACE layers run on our kernels.

    `report`, such as `print`, gets a line for each module that was swapped, fused, kept or left.
    One that had to be left also raises a warning.
    """
    converted, outcomes = convert_with_outcomes(model)
    if report is not None:
        for outcome in outcomes:
            report(str(outcome))
    if left := [str(outcome) for outcome in outcomes if outcome.action == "left"]:
        warnings.warn("equi_export.convert " + "; ".join(left), stacklevel=2)
    return converted


def convert_with_outcomes(model: torch.nn.Module) -> tuple[torch.nn.Module, list[Outcome]]:
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be converted: load the model that it was compiled from")
    # deepcopy takes whatever its memo holds for an object, which swaps modules wherever they are
    # referred to, keeps tied weights tied, and never copies the TorchScript that is being replaced.
    memo: dict[int, Any] = {}
    with torch.random.fork_rng(devices=[]):
        outcomes = list(_swap_within(model, "", placement(model)[0], memo))
    converted = copy_model(model, memo)
    for name, module in list(converted.named_modules(remove_duplicate=False)):
        if (replacement := fused(module)) is not None:
            outcomes.append(Outcome(name, type(module).__name__, "fused"))
            if name:
                converted.set_submodule(name, replacement.train(module.training))
            else:
                converted = replacement
    return converted, outcomes


def copy_model(model: torch.nn.Module, memo: dict[int, Any] | None = None) -> torch.nn.Module:
    """A deep copy that shares TorchScript functions, such as e3nn's harmonics, which cannot be copied."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    functions = {id(value): value for value in attributes if isinstance(value, torch.jit.ScriptFunction)}
    return copy.deepcopy(model, {**functions, **(memo or {})})


def _swap_within(module: torch.nn.Module, name: str, device: torch.device, memo: dict[int, Any]) -> Iterator[Outcome]:
    if id(module) in memo:
        return
    kind = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        yield Outcome(name, kind, "left", "it is TorchScript")
    elif builder := _BUILDERS.get(forward_owner(module)):
        try:
            memo[id(module)] = _replacement(module, builder, device, memo)
        except NotConvertible as reason:
            yield Outcome(name, kind, "left", str(reason))
        else:
            yield Outcome(name, kind, "swapped")
    else:
        if forward_owner(module) in _PLAIN_TORCH:
            yield Outcome(name, kind, "kept", "its own code is plain torch, and traces as it is")
        for child_name, child in module.named_children():
            yield from _swap_within(child, f"{name}.{child_name}".lstrip("."), device, memo)


def _replacement(
    source: torch.nn.Module, builder: Builder, device: torch.device, memo: dict[int, Any]
) -> torch.nn.Module:
    if is_customised(source):
        raise NotConvertible("it has hooks, or its forward method was replaced")
    if list(source.parameters()):
        device = placement(source)[0]
    layer = copy.deepcopy(builder(source), memo).to(device).train(source.training)
    _compare(layer, source, device)
    return layer


def _compare(layer: torch.nn.Module, source: torch.nn.Module, device: torch.device) -> None:
    """A guard against library releases that compute something else under the same attributes."""
    dtype = placement(source)[1] or torch.float32
    arguments = example_arguments(layer, 3, dtype, device)
    if arguments is None or device.type == "meta":
        return
    with torch.no_grad(), backend("aten"):
        try:
            expected = source(**arguments)
        except Exception:  # such as a CUDA-only op on the CPU: nothing to compare with
            return
        actual = layer(**arguments)
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        tolerance = max(1e-4, 8 * torch.finfo(dtype).eps) * (theirs.abs().max().item() if theirs.numel() else 0)
        if ours.shape != theirs.shape or not torch.allclose(ours.to(theirs.dtype), theirs, rtol=0, atol=tolerance):
            raise NotConvertible("its replacement gave other values")
