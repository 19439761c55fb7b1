"""Changes of layout."""

import itertools
from collections.abc import Sequence

import cuequivariance as cue
import torch
from torch import Tensor
from torch.types import Device

from equi_export.nn.arguments import LayoutArgument, resolve_irreps, resolve_layout


class TransposeSegments(torch.nn.Module):
    """Transposes each of the matrices that lie side by side in the last axis.

    Args:
        segments: The shape (u, v) of each. `device` and `use_fallback` have no effect.

    Example:
        >>> equi_export.TransposeSegments([(2, 3)])(torch.arange(6))
        tensor([0, 3, 1, 4, 2, 5])
    """

    def __init__(
        self, segments: Sequence[tuple[int, int]], device: Device = None, use_fallback: bool | None = None
    ) -> None:
        super().__init__()
        self.runs = [(len(list(run)), *shape) for shape, run in itertools.groupby(map(tuple, segments))]
        self.sizes = [count * u * v for count, u, v in self.runs]
        self.trivial = all(u <= 1 or v <= 1 for _, u, v in self.runs)

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 0 or (not torch.jit.is_tracing() and x.shape[-1] != sum(self.sizes)):
            raise ValueError(f"expected a last axis of size {sum(self.sizes)}, got shape {list(x.shape)}")
        if self.trivial:
            return x
        pieces = x.split(self.sizes, dim=-1)
        return torch.cat([piece.unflatten(-1, run).mT.flatten(-3) for piece, run in zip(pieces, self.runs)], dim=-1)


class TransposeIrrepsLayout(torch.nn.Module):
    """Changes the layout of features.

    Args:
        irreps: Of the features. `device` and `use_fallback` have no effect.
        source, target: "mul_ir" or "ir_mul".

    Example:
        >>> layer = equi_export.TransposeIrrepsLayout(cue.Irreps("O3", "2x1o"), source="mul_ir", target="ir_mul")
        >>> layer(torch.arange(6))
        tensor([0, 3, 1, 4, 2, 5])
    """

    def __init__(
        self,
        irreps: cue.Irreps,
        *,
        source: LayoutArgument,
        target: LayoutArgument,
        device: Device = None,
        use_fallback: bool | None = None,
    ) -> None:
        super().__init__()
        [irreps] = resolve_irreps(irreps)
        self.source, self.target = resolve_layout(source), resolve_layout(target)
        if self.source == self.target:
            segments = [(1, irreps.dim)]
        else:
            segments = [(mul, ir.dim) if self.source == cue.mul_ir else (ir.dim, mul) for mul, ir in irreps]
        self.f: torch.nn.Module = TransposeSegments(segments)

    def forward(self, x: Tensor) -> Tensor:
        return self.f(x)

    def __repr__(self) -> str:
        return f"TransposeIrrepsLayout({self.source} -> {self.target})"


def to_ir_mul(irreps: cue.Irreps, layout: LayoutArgument) -> TransposeIrrepsLayout:
    return TransposeIrrepsLayout(irreps, source=layout, target=cue.ir_mul)


def from_ir_mul(irreps: cue.Irreps, layout: LayoutArgument) -> TransposeIrrepsLayout:
    return TransposeIrrepsLayout(irreps, source=cue.ir_mul, target=layout)
