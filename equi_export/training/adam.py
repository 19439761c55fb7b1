"""Adam's update in one pass over the weights, for an optimiser that someone else builds and saves."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook


@contextlib.contextmanager
def fused_adam_steps() -> Iterator[None]:
    """In this block, Adam and AdamW use torch's fused kernel on the CPU, unless they were told which to use.

    Their default there makes ten passes, which for a foundation model is a tenth of a step. The
    option is set only while a step runs, so checkpoints do not have it.
    """
    switched: list[dict[str, Any]] = []

    def before(optimiser: torch.optim.Optimizer, *_: Any) -> None:
        if type(optimiser) in (torch.optim.Adam, torch.optim.AdamW):
            for group in optimiser.param_groups:
                if group["fused"] is None and group["foreach"] is None and all(map(_suits_kernel, group["params"])):
                    group["fused"] = True
                    switched.append(group)

    def after(*_: Any) -> None:
        while switched:
            switched.pop()["fused"] = None

    with register_optimizer_step_pre_hook(before), register_optimizer_step_post_hook(after):
        yield


def _suits_kernel(weight: torch.Tensor) -> bool:
    # The kernel walks a weight and its gradient in memory order, and does not check that the two agree.
    return weight.is_cpu and weight.is_contiguous() and (weight.grad is None or weight.grad.is_contiguous())
