"""The exchange of per-atom features between ranks. In a package a shim does it; here there are no other ranks."""

from typing import Any

import torch
from torch import Tensor


@torch.library.custom_op("equi_export::exchange_rows", mutates_args=())
def exchange_rows(x: Tensor, rows: int, reverse: bool) -> Tensor:
    """Return `x` with the rows of ghosts added at its end or, in `reverse`, summed into those of their owners."""
    if len(x) != rows:
        raise ValueError(f"there are {len(x)} and {rows} atoms on the two sides of an exchange, but no host to make it")
    return x.clone(memory_format=torch.contiguous_format)


@exchange_rows.register_fake
def _(x: Tensor, rows: int, reverse: bool) -> Tensor:
    return x.new_empty(rows, x.shape[1])


def _remember(ctx: Any, inputs: tuple[Tensor, int, bool], output: Tensor) -> None:
    ctx.rows, ctx.reverse = inputs[0].shape[0], inputs[2]


exchange_rows.register_autograd(
    lambda ctx, cotangent: (exchange_rows(cotangent, ctx.rows, not ctx.reverse), None, None), setup_context=_remember
)


def exchange(x: Tensor, rows: int, reverse: bool) -> Tensor:
    """`exchange_rows` for rows of any shape."""
    return exchange_rows(x.reshape(x.shape[0], x.shape[1:].numel()), rows, reverse).view(rows, *x.shape[1:])
