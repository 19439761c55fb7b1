"""What opening and converting other libraries' modules needs of torch's private names."""

import contextlib
import functools
from collections.abc import Iterator
from unittest import mock

import torch


@contextlib.contextmanager
def loading_to_cpu() -> Iterator[None]:
    """Make every load in this block ignore the device that its tensors were saved from.

    e3nn loads the code inside its layers by itself, so the `map_location` of the outer `torch.load` does not reach it.
    """
    with contextlib.ExitStack() as patches:
        patches.enter_context(mock.patch("torch.serialization.default_restore_location", lambda storage, _: storage))
        if load := getattr(torch.jit, "load", None):  # later releases of torch drop TorchScript
            patches.enter_context(mock.patch("torch.jit.load", functools.partial(load, map_location="cpu")))
        yield


def has_hooks(module: torch.nn.Module) -> bool:
    """No public method lists a module's hooks."""
    return bool(module._forward_hooks or module._forward_pre_hooks or module._backward_hooks)
