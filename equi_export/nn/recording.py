"""Tracing a model with each layer's call as one node, so that a rewrite can see its polynomial."""

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

from equi_export.kernels.call import Call

_LIBRARY = torch.library.Library("equi_export", "FRAGMENT")
_LIBRARY.define(
    "layer(int number, int[] addressing, Tensor[] inputs, Tensor[] indices, SymInt rows, SymInt[] output_rows, "
    "int[] output_sizes) -> Tensor[]"
)
LAYER_OP = torch.ops.equi_export.layer.default
_recorded: ContextVar[list[Any] | None] = ContextVar("recorded layers", default=None)


@torch.library.register_fake(LAYER_OP, lib=_LIBRARY)
def _(number: int, *arguments: Any) -> list[Tensor]:
    call, output_sizes = Call(*arguments[:-1]), arguments[-1]
    return [call.inputs[0].new_empty(shape) for shape in zip(call.output_rows, output_sizes)]


@contextlib.contextmanager
def recording() -> Iterator[list[Any]]:
    """Yields the list of layers that the nodes' numbers refer to."""
    layers: list[Any] = []
    token = _recorded.set(layers)
    try:
        yield layers
    finally:
        _recorded.reset(token)


def record(layer: Any, call: Call) -> Sequence[Tensor] | None:
    """The call's outputs, if it was recorded. One that the model differentiates itself has to be traced."""
    if (layers := _recorded.get()) is None or not call.inputs or any(x.requires_grad for x in call.inputs):
        return None
    layers.append(layer)
    return LAYER_OP(len(layers) - 1, *call, layer.path_sum.output_sizes)
