"""`convert`: a copy of a model with its equivariant modules replaced by ours."""

import copy
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch

from equi_export.conversion import allegro_layers, cuet_layers, e3nn_layers, mace_layers
from equi_export.conversion.comparison import compare_layers
from equi_export.conversion.errors import NotConvertible
from equi_export.conversion.examples import placement
from equi_export.conversion.fusion import Fusion, compare_blocks, convolution_fusion, replacement_for_export
from equi_export.conversion.identity import forward_owner, is_customised
from equi_export.conversion.source_keys import SourceKeys

Builder = Callable[[Any], torch.nn.Module]
# "unchecked" is swapped or fused without a comparison. "kept" needs no swap, and "left" could not have one.
Action = Literal["swapped", "fused", "unchecked", "kept", "left"]

# The keys are what `forward_owner` gives.
_BUILDERS: dict[tuple[str, str], Builder] = {
    ("allegro", "Contracter"): allegro_layers.Contracter,
    ("allegro", "MakeWeightedChannels"): allegro_layers.WeightedChannels,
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
    ("mace", "ChebychevBasis"): mace_layers.ChebyshevBasis,
    ("mace", "SHModule"): mace_layers.SolidHarmonics,
    ("mace", "SymmetricContraction"): mace_layers.SymmetricContraction,
}
_PLAIN_TORCH = {("e3nn", "Gate"), ("e3nn", "_Layer"), ("cuequivariance_torch", "BatchNorm")}


class Outcome(NamedTuple):
    name: str
    kind: str
    action: Action
    reason: str = ""

    @property
    def needs_warning(self) -> bool:
        return self.action in ("left", "unchecked")

    def __str__(self) -> str:
        return f"{self.action} {self.name or 'the model'} ({self.kind})" + (self.reason and f": {self.reason}")


def convert(model: torch.nn.Module, *, report: Callable[[str], object] | None = None) -> torch.nn.Module:
    """Return a trainable copy of a model whose cuEquivariance, e3nn, MACE and Allegro layers run on our kernels.

    A layer that had to be left as it is, or that could not be compared with its source, raises a warning.

    Args:
        model: It is not changed. Its state dict and the copy's load into each other.
        report: Gets a line for each module that was swapped, fused, kept or left.

    Example:
        >>> from e3nn import o3
        >>> fast = equi_export.convert(torch.nn.Sequential(o3.Linear("4x1o", "2x1o")), report=print)
        swapped 0 (Linear)
    """
    converted, outcomes = convert_with_outcomes(model)
    if report is not None:
        for outcome in outcomes:
            report(str(outcome))
    if concerns := [str(outcome) for outcome in outcomes if outcome.needs_warning]:
        warnings.warn("equi_export.convert " + "; ".join(concerns), stacklevel=2)
    return converted


def convert_with_outcomes(
    model: torch.nn.Module, share_tensors: bool = False, for_export: bool = False
) -> tuple[torch.nn.Module, list[Outcome]]:
    """With `share_tensors`, the copy has the model's own parameters and buffers, so training one trains both.

    `for_export` leaves convolutions in three steps, since the compiler finds them in the graph of any model.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"expected a torch.nn.Module, got {type(model).__name__}")
    if isinstance(model, torch.jit.ScriptModule):
        raise TypeError("a TorchScript module cannot be converted: load the model that it was compiled from")
    # deepcopy takes whatever its memo holds for an object, which swaps modules wherever they are
    # referred to, keeps tied weights tied, and never copies the TorchScript that is being replaced.
    tensors = [*model.parameters(), *model.buffers()] if share_tensors else []
    memo = _uncopyable_parts(model) | {id(x): x for x in tensors}
    with torch.random.fork_rng(devices=[]):
        outcomes = list(_swap_within(model, "", placement(model)[0], memo))
        finders = [replacement_for_export] if for_export else [replacement_for_export, convolution_fusion]
        return _fuse_within(copy_model(model, memo), finders, outcomes), outcomes


def copy_model(model: torch.nn.Module, memo: dict[int, Any] | None = None) -> torch.nn.Module:
    """Return a deep copy. MACE's Chebyshev basis gets the derivative that it lacks, so the copy's forces are right."""
    twin = copy.deepcopy(model, _uncopyable_parts(model) | (memo or {}))
    for module in twin.modules():
        if not isinstance(module, torch.jit.ScriptModule) and forward_owner(module) == ("mace", "ChebychevBasis"):
            module.register_forward_hook(mace_layers.add_chebyshev_slope)
    return twin


def _uncopyable_parts(model: torch.nn.Module) -> dict[int, Any]:
    """Return a memo for the parts that `deepcopy` fails on: e3nn's TorchScript functions and MACE's empty weights."""
    attributes = (value for module in model.modules() for value in vars(module).values())
    parts: dict[int, Any] = {id(value): value for value in attributes if isinstance(value, torch.jit.ScriptFunction)}
    empty = (x for x in model.parameters() if type(x).__name__ == "EmptyParam")
    return parts | {id(x): torch.nn.Parameter(x.data.clone(), x.requires_grad) for x in empty}


def _swap_within(module: torch.nn.Module, name: str, device: torch.device, memo: dict[int, Any]) -> Iterator[Outcome]:
    if id(module) in memo:
        return
    kind = type(module).__name__
    if isinstance(module, torch.jit.ScriptModule):
        yield Outcome(name, kind, "left", "it is TorchScript")
    elif builder := _BUILDERS.get(forward_owner(module)):
        try:
            memo[id(module)], why_unchecked = _replacement(module, builder, device, memo)
        except NotConvertible as reason:
            yield Outcome(name, kind, "left", str(reason))
        else:
            yield _replaced(name, kind, "swapped", why_unchecked)
    else:
        if forward_owner(module) in _PLAIN_TORCH:
            yield Outcome(name, kind, "kept", "its own code is plain torch, and traces as it is")
        for child_name, child in module.named_children():
            yield from _swap_within(child, f"{name}.{child_name}".lstrip("."), device, memo)


def _replacement(
    source: torch.nn.Module, builder: Builder, device: torch.device, memo: dict[int, Any]
) -> tuple[torch.nn.Module, str | None]:
    """Return our layer, and the reason if it could not be compared with `source`."""
    if is_customised(source):
        raise NotConvertible("it has hooks, or its forward method was replaced")
    if list(source.parameters()):
        device = placement(source)[0]
    layer = copy.deepcopy(builder(source), memo).to(device).train(source.training)
    why_unchecked = compare_layers(layer, source, device)
    SourceKeys(layer, source).attach(layer)
    return layer, why_unchecked


def _fuse_within(
    model: torch.nn.Module, finders: Sequence[Callable[[Any], Fusion | None]], outcomes: list[Outcome]
) -> torch.nn.Module:
    for name, block in list(model.named_modules(remove_duplicate=False)):
        if (fusion := next(filter(None, (find(block) for find in finders)), None)) is None:
            continue
        kind = type(block).__name__
        fusion.block.training = block.training
        try:
            why_unchecked = compare_blocks(fusion, block)
        except NotConvertible as reason:
            outcomes.append(Outcome(name, kind, "left", f"its convolution is not fused, because {reason}"))
            continue
        outcomes.append(_replaced(name, kind, "fused", why_unchecked))
        if type(fusion.block) is type(block):  # hooks and bound methods may refer to the block itself
            vars(block).update(vars(fusion.block))
        elif name:
            model.set_submodule(name, fusion.block)
        else:
            model = fusion.block
    return model


def _replaced(name: str, kind: str, action: Action, why_unchecked: str | None) -> Outcome:
    if why_unchecked:
        return Outcome(name, kind, "unchecked", f"it was {action}, but {why_unchecked}")
    return Outcome(name, kind, action)
