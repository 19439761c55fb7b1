"""Real spherical harmonics."""

from collections.abc import Sequence

import cuequivariance as cue
import torch
from torch import Tensor
from torch.types import Device

from equi_export.nn.arguments import MathDtype, resolve_method
from equi_export.nn.segmented_polynomial import SegmentedPolynomial


class SphericalHarmonics(torch.nn.Module):
    """The real spherical harmonics of vectors, in e3nn's basis and its "component" normalisation.

    Args:
        ls: The degrees, in increasing order.
        normalize: Scale each vector to length 1 first. The other keywords are as for :class:`Linear`.

    Example:
        >>> equi_export.SphericalHarmonics([0, 1])(torch.tensor([[0.0, 2.0, 0.0]]))
        tensor([[1.0000, 0.0000, 1.7321, 0.0000]])
    """

    def __init__(
        self,
        ls: Sequence[int] | int,
        normalize: bool = True,
        device: Device = None,
        math_dtype: MathDtype = None,
        use_fallback: bool | None = None,
        method: str | None = None,
    ) -> None:
        super().__init__()
        self.ls = [ls] if isinstance(ls, int) else list(ls)
        if not self.ls or self.ls != sorted(set(self.ls)) or self.ls[0] < 0:
            raise ValueError(f"ls must be degrees from 0 up, in increasing order and without repeats, got {ls}")
        self.normalize = normalize
        self.method = resolve_method(method, use_fallback, "uniform_1d")
        descriptor = cue.descriptors.spherical_harmonics(cue.SO3(1), self.ls)
        self.f = SegmentedPolynomial(descriptor.polynomial, self.method, math_dtype).to(device)

    def forward(self, vectors: Tensor) -> Tensor:
        if vectors.ndim != 2 or (not torch.jit.is_tracing() and vectors.shape[1] != 3):
            raise ValueError(f"vectors must have shape (batch, 3), got {list(vectors.shape)}")
        if self.normalize:
            vectors = torch.nn.functional.normalize(vectors, dim=1)
        return self.f([vectors])[0]
