"""A contraction as one kernel for each component of its output.

Triton's compile time grows much faster than a kernel, and the second derivative of a whole
contraction with vector outputs has thousands of terms.
"""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.mace_layers import SymmetricContraction
from equi_export.nn.evaluator import Evaluator


def split_contractions(model: torch.nn.Module) -> None:
    layer: Any
    for layer in [one for one in model.modules() if isinstance(one, SymmetricContraction)]:
        layer.f = _Pieces(layer.f, channels=layer.irreps_in[0].mul)


class _Pieces(torch.nn.Module):
    """Called as the contraction calls its `Evaluator`."""

    def __init__(self, whole: Evaluator, channels: int) -> None:
        super().__init__()
        self.pieces = torch.nn.ModuleList()
        for offset in range(0, whole.path_sum.output_sizes[0], channels):
            own = (path for path in whole.path_sum.paths if path.output.offset == offset)
            paths = tuple(path._replace(output=path.output._replace(offset=0)) for path in own)
            piece = dataclasses.replace(whole.path_sum, output_sizes=(channels,), paths=paths)
            self.pieces.append(Evaluator(piece, device=whole.coefficients.device))

    def forward(self, inputs: list[Tensor], input_indices: dict[int, Tensor]) -> list[Tensor]:
        return [torch.cat([piece(inputs, input_indices)[0] for piece in self.pieces], dim=1)]
