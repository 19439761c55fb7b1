"""The equivariant linear layer."""

import cuequivariance as cue
import torch
from torch import Tensor
from torch.types import Device

from equi_export.nn.arguments import LayoutArgument, MathDtype, WeightedLayer, resolve_irreps, resolve_method
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.nn.transpose import from_ir_mul, to_ir_mul


class Linear(WeightedLayer):
    """Mixes the copies of each irrep: ``y[v] = sum(w[u, v] * x[u] for u) / sqrt(copies)``.

    All layers have cuEquivariance's arguments. The keywords that they share are described here.

    Args:
        irreps_in, irreps_out: Of the input and of the output, which are [rows, irreps.dim].
        layout: "mul_ir", as in e3nn, or "ir_mul". `layout_in` and `layout_out` set it for one side.
        shared_weights: Whether all rows use the same weights. Otherwise `forward` takes [rows, weight_numel].
        internal_weights: Whether the weights are the layer's own parameter. By default they are if they are shared.
        weight_classes: The number of sets of weights. With several, `weight_indices` picks one for each row.
        device, dtype: Of the weights.
        math_dtype: The narrowest type to compute in. Arithmetic is never narrower than the inputs.
        method, use_fallback: Kept for cuEquivariance's callers. The device, or :func:`backend`, chooses the kernels.

    Example:
        >>> layer = equi_export.Linear(cue.Irreps("O3", "8x0e + 4x1o"), cue.Irreps("O3", "2x1o"), layout="mul_ir")
        >>> layer(torch.randn(5, 20)).shape
        torch.Size([5, 6])
    """

    def __init__(
        self,
        irreps_in: cue.Irreps,
        irreps_out: cue.Irreps,
        *,
        layout: LayoutArgument = None,
        layout_in: LayoutArgument = None,
        layout_out: LayoutArgument = None,
        shared_weights: bool = True,
        internal_weights: bool | None = None,
        weight_classes: int = 1,
        device: Device = None,
        dtype: torch.dtype | None = None,
        math_dtype: MathDtype = None,
        use_fallback: bool | None = None,
        method: str | None = None,
    ) -> None:
        super().__init__()
        self.irreps_in, self.irreps_out = resolve_irreps(irreps_in, irreps_out)
        if weight_classes > 1 and not shared_weights:
            raise ValueError("weight classes need shared_weights=True")
        self.weight_classes = weight_classes
        descriptor = cue.descriptors.linear(self.irreps_in, self.irreps_out)
        self._init_weights(descriptor.inputs[0].dim, shared_weights, internal_weights, device, dtype, weight_classes)
        self.transpose_in = to_ir_mul(self.irreps_in, layout_in or layout)
        self.transpose_out = from_ir_mul(self.irreps_out, layout_out or layout)
        self.method = resolve_method(method, use_fallback, "naive", fast="fused_tp")
        self.f = SegmentedPolynomial(descriptor.polynomial, self.method, math_dtype).to(device)

    def forward(self, x: Tensor, weight: Tensor | None = None, weight_indices: Tensor | None = None) -> Tensor:
        indices: dict[int, Tensor] = {}
        if self.weight_classes > 1:
            if weight_indices is None:
                raise ValueError(f"this layer has {self.weight_classes} weight classes, so it needs weight_indices")
            indices[0] = weight_indices
        return self.transpose_out(self.f([self._weight(weight), self.transpose_in(x)], indices)[0])
