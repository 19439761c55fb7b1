"""For `is_grads_batched` and `vectorize=True`, which still use torch's old vmap.

That has no rule for our ops, and loops by itself only over an op that takes and returns no lists.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_LIBRARY = torch.library.Library("equi_export_looped", "DEF")
_RUNNING: dict[int, Callable[..., Sequence[Tensor]]] = {}


def each_in_turn(
    function: Callable[..., Sequence[Tensor]], tensors: Sequence[Tensor], results: int
) -> Sequence[Tensor]:
    _RUNNING[id(function)] = function
    try:
        outputs = _op(len(tensors), results)(id(function), *tensors)
    finally:
        del _RUNNING[id(function)]
    return outputs if results > 1 else [outputs]


@functools.cache
def _op(operands: int, results: int) -> Any:
    def run(key: int, *tensors: Tensor) -> Any:
        outputs = tuple(_RUNNING[key](*tensors))
        return outputs if results > 1 else outputs[0]

    name = f"call_{operands}_{results}"
    parameters = ", ".join(f"Tensor x{i}" for i in range(operands))
    _LIBRARY.define(f"{name}(int key, {parameters}) -> ({', '.join(['Tensor'] * results)})")
    _LIBRARY.impl(name, run, "CompositeImplicitAutograd")
    return getattr(torch.ops.equi_export_looped, name).default
