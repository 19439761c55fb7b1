"""Running a replacement beside what it replaces, in case a library computes something else under the same names."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch.func import functional_call

from equi_export.conversion.errors import NotConvertible
from equi_export.conversion.examples import example_arguments, placement
from equi_export.kernels.selection import backend
from equi_export.torch_private.core import pytree

_ROWS = 3


def compare(replacement: Callable[[], object], source: Callable[[], object], device: torch.device) -> str | None:
    """Return None if the two calls agree, or the reason why they could not be compared.

    Raises:
        NotConvertible: The source gave a result, and the replacement did not give the same.
    """
    if device.type == "meta":
        return "tensors on the meta device have no values to compare"
    with torch.no_grad(), backend("aten"):
        try:
            expected = pytree.tree_leaves(source())
        except Exception as error:  # such as a CUDA-only op on the CPU
            return f"its source failed on made-up input ({_summary(error)})"
        try:
            actual = pytree.tree_leaves(replacement())
        except Exception as error:
            raise NotConvertible(f"its replacement failed on made-up input ({_summary(error)})") from error
    if len(actual) != len(expected) or not all(map(_agree, actual, expected)):
        raise NotConvertible("its replacement gave other values")
    return None


def compare_layers(layer: torch.nn.Module, source: torch.nn.Module, device: torch.device) -> str | None:
    """`compare` for one of our layers and the module that it was built from."""
    dtype = placement(source)[1] or torch.float32
    named = example_arguments(layer, _ROWS, dtype, device)
    # The one layer without an example is a change of layout that changes nothing, and takes any width.
    args, kwargs = ((torch.randn(_ROWS, 5).to(device, dtype),), {}) if named is None else ((), named)
    # Weights that start at zero would make any two layers agree.
    zeros = {name: x for name, x in source.named_parameters() if not x.is_meta and not x.any()}
    weights = {name: torch.randn(x.shape).to(x) for name, x in zeros.items()}

    def call(module: torch.nn.Module) -> object:
        return functional_call(module, weights, args, kwargs) if weights else module(*args, **kwargs)

    return compare(lambda: call(layer), lambda: call(source), device)


@contextlib.contextmanager
def evaluating(module: torch.nn.Module) -> Iterator[None]:
    """Put a module in evaluation mode for a while, so that a trial call drops nothing out and updates no statistics."""
    modes = {one: one.training for one in module.modules()}
    module.eval()
    try:
        yield
    finally:
        for one, training in modes.items():
            one.training = training


def _agree(ours: torch.Tensor | None, theirs: torch.Tensor | None) -> bool:
    if ours is None or theirs is None:
        return ours is theirs
    tolerance = max(1e-4, 8 * torch.finfo(theirs.dtype).eps) * (theirs.abs().max().item() if theirs.numel() else 0)
    return ours.shape == theirs.shape and torch.allclose(ours.to(theirs.dtype), theirs, rtol=0, atol=tolerance)


def _summary(error: Exception) -> str:
    # TorchScript puts a traceback first, and the cause last.
    last_line = str(error).strip().rpartition("\n")[2]
    return f"{type(error).__name__}: {last_line}"
