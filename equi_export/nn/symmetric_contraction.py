"""MACE's product basis."""

import cuequivariance as cue
import torch
from cuequivariance.group_theory.experimental.mace.symmetric_contractions import symmetric_contraction
from torch import Tensor
from torch.types import Device

from equi_export.nn.arguments import LayoutArgument, MathDtype, resolve_irreps, resolve_method
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.nn.transpose import from_ir_mul, to_ir_mul


class SymmetricContraction(torch.nn.Module):
    """MACE's product basis: in each channel, a sum of the symmetric powers of `x`, with weights for each element.

    Args:
        irreps_in, irreps_out: All with the same multiplicity. The other keywords are as for :class:`Linear`.
        contraction_degree: The highest power, which MACE calls `correlation`.
        num_elements: The number of sets of weights.
        original_mace: Keep the weights in the redundant basis of MACE's own implementation.

    Example:
        >>> irreps = cue.Irreps("O3", "4x0e + 4x1o")
        >>> layer = equi_export.SymmetricContraction(irreps, irreps, 2, num_elements=2, layout="ir_mul")
        >>> layer(torch.randn(3, 16), torch.tensor([0, 1, 1])).shape
        torch.Size([3, 16])
    """

    def __init__(
        self,
        irreps_in: cue.Irreps,
        irreps_out: cue.Irreps,
        contraction_degree: int,
        num_elements: int,
        *,
        layout: LayoutArgument = None,
        layout_in: LayoutArgument = None,
        layout_out: LayoutArgument = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        math_dtype: MathDtype = None,
        original_mace: bool = False,
        use_fallback: bool | None = None,
        method: str | None = None,
    ) -> None:
        super().__init__()
        self.irreps_in, self.irreps_out = resolve_irreps(irreps_in, irreps_out)
        muls = {*self.irreps_in.muls, *self.irreps_out.muls}
        if len(muls) != 1:
            raise ValueError(f"all irreps need the same multiplicity, got {irreps_in} and {irreps_out}")
        [mul] = muls
        self.contraction_degree, self.num_elements = contraction_degree, num_elements
        degrees = tuple(range(1, contraction_degree + 1))
        self.etp, projection = symmetric_contraction(self.irreps_in, self.irreps_out, degrees)
        self.weight_shape = (projection.shape[0] if original_mace else self.etp.inputs[0].dim // mul, mul)
        self.weight = torch.nn.Parameter(torch.randn(num_elements, *self.weight_shape, device=device, dtype=dtype))
        self.projection: Tensor | None
        self.register_buffer(
            "projection", torch.tensor(projection, dtype=dtype, device=device) if original_mace else None
        )
        self.transpose_in = to_ir_mul(self.irreps_in, layout_in or layout)
        self.transpose_out = from_ir_mul(self.irreps_out, layout_out or layout)
        self.method = resolve_method(method, use_fallback, "uniform_1d")
        self.f = SegmentedPolynomial(self.etp.polynomial, self.method, math_dtype).to(device)

    def forward(self, x: Tensor, indices: Tensor) -> Tensor:
        """`indices` holds each row's element, from 0 to `num_elements - 1`."""
        weight: Tensor = self.weight
        if self.projection is not None:
            weight = self.projection.to(weight.dtype).T @ weight
        return self.transpose_out(self.f([weight.flatten(1), self.transpose_in(x)], {0: indices})[0])

    def extra_repr(self) -> str:
        return f"contraction_degree={self.contraction_degree}, weight_shape={self.weight_shape}"
