"""Equivariant batch normalisation."""

import cuequivariance as cue
import torch
from torch import Tensor

from equi_export.nn.arguments import LayoutArgument, resolve_irreps, resolve_layout


class BatchNorm(torch.nn.Module):
    """Centres the scalars, and divides each channel by its root mean square over the batch.

    Args:
        irreps, layout: Of the input, which is [batch, ..., irreps.dim].
        eps, momentum, affine: As in torch's batch normalisation.
        reduce: "mean" or "max", of the squares over the middle axes.
        instance: Take the statistics of each entry of the batch alone, and keep no running ones.
        include_bias: With `affine`, add a learned bias to the scalars.

    Example:
        >>> layer = equi_export.layers.BatchNorm(cue.Irreps("O3", "0e"), layout="mul_ir", eps=0.0)
        >>> layer(torch.tensor([[0.0], [8.0]])).tolist()
        [[-1.0], [1.0]]
    """

    running_mean: Tensor
    running_var: Tensor

    def __init__(
        self,
        irreps: cue.Irreps,
        *,
        layout: LayoutArgument = None,
        eps: float = 1e-5,
        momentum: float = 0.1,
        affine: bool = True,
        reduce: str = "mean",
        instance: bool = False,
        include_bias: bool = True,
    ) -> None:
        super().__init__()
        if reduce not in ("mean", "max"):
            raise ValueError(f'reduce must be "mean" or "max", got {reduce!r}')
        [self.irreps] = resolve_irreps(irreps)
        self.layout = resolve_layout(layout)
        self.eps, self.momentum, self.reduce = eps, momentum, reduce
        self.affine, self.instance, self.include_bias = affine, instance, include_bias
        self.irs = [(mul, ir.dim, ir.is_scalar()) for mul, ir in self.irreps]
        self.channels_last = self.layout == cue.ir_mul
        scalars, channels = sum(mul for mul, _, scalar in self.irs if scalar), self.irreps.num_irreps
        self.register_buffer("running_mean", None if instance else torch.zeros(scalars))
        self.register_buffer("running_var", None if instance else torch.ones(channels))
        self.weight = torch.nn.Parameter(torch.ones(channels)) if affine else None
        self.bias = torch.nn.Parameter(torch.zeros(scalars)) if affine and include_bias else None

    def forward(self, input: Tensor) -> Tensor:
        sizes = [mul * dim for mul, dim, _ in self.irs]
        if input.ndim < 2 or input.shape[-1] != sum(sizes):
            raise ValueError(f"input must have shape (batch, ..., {sum(sizes)}), got {tuple(input.shape)}")
        outputs = []
        first_scalar = first_channel = 0
        for piece, (mul, dim, scalar) in zip(input[:, None].flatten(1, -2).split(sizes, dim=2), self.irs):
            # [batch, sample, component, channel]
            field = piece.unflatten(2, (dim, mul)) if self.channels_last else piece.unflatten(2, (mul, dim)).mT
            channels, scalars = slice(first_channel, first_channel + mul), slice(first_scalar, first_scalar + mul)
            if scalar:
                field = field - self._statistic(field.mean(1, keepdim=True), self.running_mean, scalars)
            squares = field.square().mean(2, keepdim=True)
            spread = squares.mean(1, keepdim=True) if self.reduce == "mean" else squares.amax(1, keepdim=True)
            field = field * (self._statistic(spread, self.running_var, channels) + self.eps).rsqrt()
            if self.weight is not None:
                field = field * self.weight[channels]
            if scalar and self.bias is not None:
                field = field + self.bias[scalars]
            outputs.append((field if self.channels_last else field.mT).flatten(2))
            first_channel, first_scalar = first_channel + mul, first_scalar + mul * scalar
        return torch.cat(outputs, dim=2).reshape(input.shape)

    def _statistic(self, of_each_entry: Tensor, running: Tensor, part: slice) -> Tensor:
        if self.instance:
            return of_each_entry
        if not self.training:
            return running[part]
        current = of_each_entry.mean((0, 1, 2))
        running[part] = running[part].lerp(current.detach().to(running.dtype), self.momentum)
        return current

    def extra_repr(self) -> str:
        return f"{self.irreps}, layout={self.layout}, eps={self.eps}, momentum={self.momentum}"
