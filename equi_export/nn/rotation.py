"""Rotation and inversion of features."""

import cuequivariance as cue
import torch
from torch import Tensor
from torch.types import Device

from equi_export.nn.arguments import LayoutArgument, MathDtype, resolve_irreps, resolve_method
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.nn.transpose import from_ir_mul, to_ir_mul


class _GroupAction(torch.nn.Module):
    def __init__(
        self,
        irreps: cue.Irreps,
        *,
        layout: LayoutArgument = None,
        layout_in: LayoutArgument = None,
        layout_out: LayoutArgument = None,
        device: Device = None,
        math_dtype: MathDtype = None,
        use_fallback: bool | None = None,
        method: str | None = None,
    ) -> None:
        super().__init__()
        [self.irreps] = resolve_irreps(irreps)
        polynomial = self._descriptor().polynomial
        self.lmax = max((ir.l for _, ir in self.irreps), default=0)
        self.transpose_in = to_ir_mul(self.irreps, layout_in or layout)
        self.transpose_out = from_ir_mul(self.irreps, layout_out or layout)
        self.method = resolve_method(method, use_fallback, "uniform_1d" if len(set(self.irreps.muls)) == 1 else "naive")
        self.f = SegmentedPolynomial(polynomial, self.method, math_dtype).to(device)

    def _descriptor(self) -> cue.EquivariantPolynomial:
        raise NotImplementedError


class Rotation(_GroupAction):
    """Rotates features by `gamma` about y, then by `beta` about x, then by `alpha` about y.

    Args:
        irreps: Of SO3 or O3. The keywords are as for :class:`Linear`.

    Example:
        >>> layer = equi_export.Rotation(cue.Irreps("O3", "1o"), layout="mul_ir")
        >>> layer(0.0, torch.pi / 6, 0.0, torch.tensor([[0.0, 1.0, 0.0]]))
        tensor([[0.0000, 0.8660, 0.5000]])
    """

    def _descriptor(self) -> cue.EquivariantPolynomial:
        if not issubclass(self.irreps.irrep_class, cue.SO3 | cue.O3):
            raise ValueError(f"a rotation needs irreps of SO3 or O3, got {self.irreps.irrep_class.__name__}")
        return cue.descriptors.yxy_rotation(self.irreps)

    def forward(self, gamma: Tensor | float, beta: Tensor | float, alpha: Tensor | float, x: Tensor) -> Tensor:
        """Each angle is one for all rows of `x`, or one for each."""
        inputs = [self._encoded(gamma, x), self._encoded(beta, x), self._encoded(alpha, x), self.transpose_in(x)]
        return self.transpose_out(self.f(inputs)[0])

    def _encoded(self, angle: Tensor | float, x: Tensor) -> Tensor:
        angles = angle.to(x) if isinstance(angle, Tensor) else torch.as_tensor(angle, dtype=x.dtype, device=x.device)
        return encode_rotation_angle(torch.atleast_1d(angles), self.lmax)


class Inversion(_GroupAction):
    """Flips the sign of the odd irreps.

    Args:
        irreps: Of O3. The keywords are as for :class:`Linear`.

    Example:
        >>> equi_export.Inversion(cue.Irreps("O3", "0e + 1o"), layout="mul_ir")(torch.ones(1, 4))
        tensor([[ 1., -1., -1., -1.]])
    """

    def _descriptor(self) -> cue.EquivariantPolynomial:
        if not issubclass(self.irreps.irrep_class, cue.O3):
            raise ValueError(f"an inversion needs irreps of O3, got {self.irreps.irrep_class.__name__}")
        return cue.descriptors.inversion(self.irreps)

    def forward(self, x: Tensor) -> Tensor:
        return self.transpose_out(self.f([self.transpose_in(x)])[0])


def encode_rotation_angle(angle: Tensor | float, ell: int) -> Tensor:
    """Return cos(ell * angle), ..., cos(angle), 1, sin(angle), ..., sin(ell * angle) along a new last axis.

    Example:
        >>> equi_export.encode_rotation_angle(torch.pi / 6, ell=1)
        tensor([0.8660, 1.0000, 0.5000])
    """
    angles = angle if isinstance(angle, Tensor) else torch.as_tensor(angle)
    orders = torch.arange(-ell, ell + 1, device=angles.device)
    phases = angles[..., None] * orders
    return torch.where(orders > 0, phases.sin(), phases.cos())


def vector_to_euler_angles(vector: Tensor) -> tuple[Tensor, Tensor]:
    """Return the angles (beta, alpha) of the :class:`Rotation` that takes the y axis to `vector`, which is [..., 3].

    Example:
        >>> equi_export.vector_to_euler_angles(torch.tensor([0.0, 0.0, 1.0]))
        (tensor(1.5708), tensor(0.))
    """
    if vector.ndim == 0 or vector.shape[-1] != 3:
        raise ValueError(f"vector must have a last axis of size 3, got shape {tuple(vector.shape)}")
    x, y, z = torch.nn.functional.normalize(vector, dim=-1).unbind(-1)
    # The angles are singular along y. Harmless values there keep the gradients finite.
    on_axis, at_pole = (x == 0) & (z == 0), y.abs() == 1
    beta = torch.where(at_pole, (1 - y.detach()) * (torch.pi / 2), y.masked_fill(on_axis | at_pole, 0).acos())
    return beta, torch.atan2(x.masked_fill(on_axis, 0), z.masked_fill(on_axis, 1))
