"""Weighted tensor products of two inputs."""

from collections.abc import Sequence

import cuequivariance as cue
import torch
from torch import Tensor
from torch.types import Device

from equi_export.nn.arguments import LayoutArgument, MathDtype, WeightedLayer, resolve_irreps, resolve_method
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.nn.transpose import from_ir_mul, to_ir_mul


class _TensorProduct(WeightedLayer):
    def _init_product(
        self,
        descriptor: cue.EquivariantPolynomial,
        layouts: Sequence[LayoutArgument],
        method: str,
        math_dtype: MathDtype,
        device: Device,
    ) -> None:
        self.irreps_in1, self.irreps_in2, self.irreps_out = (rep.irreps for rep in descriptor.operands[1:])
        self.transpose_in1 = to_ir_mul(self.irreps_in1, layouts[0])
        self.transpose_in2 = to_ir_mul(self.irreps_in2, layouts[1])
        self.transpose_out = from_ir_mul(self.irreps_out, layouts[2])
        self.method = method
        self.f = SegmentedPolynomial(descriptor.polynomial, method, math_dtype).to(device)

    def _inputs(self, x1: Tensor, x2: Tensor, weight: Tensor | None) -> list[Tensor]:
        return [self._weight(weight), self.transpose_in1(x1), self.transpose_in2(x2)]


class ChannelWiseTensorProduct(_TensorProduct):
    """The product of a convolution: ``y[path, u, v] = w[path, u, v] * couple(x1[u], x2[v])``, for channels u and v.

    Args:
        irreps_in1, irreps_in2: Of the two inputs. The keywords are as for :class:`Linear`.
        filter_irreps_out: The irreps that a path may give. None: all.

    Example:
        >>> features, harmonics = cue.Irreps("O3", "8x0e"), cue.Irreps("O3", "0e + 1o")
        >>> layer = equi_export.ChannelWiseTensorProduct(features, harmonics, layout="ir_mul")
        >>> senders, receivers = torch.tensor([[0, 1, 2], [1, 0, 0]])
        >>> layer(torch.randn(4, 8), torch.randn(3, 4), indices_1=senders, indices_out=receivers, size_out=4).shape
        torch.Size([4, 32])
    """

    def __init__(
        self,
        irreps_in1: cue.Irreps,
        irreps_in2: cue.Irreps,
        filter_irreps_out: Sequence[cue.Irrep] | None = None,
        *,
        layout: LayoutArgument = None,
        layout_in1: LayoutArgument = None,
        layout_in2: LayoutArgument = None,
        layout_out: LayoutArgument = None,
        shared_weights: bool = True,
        internal_weights: bool | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        math_dtype: MathDtype = None,
        use_fallback: bool | None = None,
        method: str | None = None,
    ) -> None:
        super().__init__()
        irreps = resolve_irreps(irreps_in1, irreps_in2)
        descriptor = cue.descriptors.channelwise_tensor_product(*irreps, filter_irreps_out)
        self._init_weights(descriptor.inputs[0].dim, shared_weights, internal_weights, device, dtype)
        muls = [set(one.muls) for one in irreps]
        uniform = {1} in muls and len(muls[0]) == len(muls[1]) == 1
        method = resolve_method(method, use_fallback, "uniform_1d" if uniform else "naive")
        layouts = [layout_in1 or layout, layout_in2 or layout, layout_out or layout]
        self._init_product(descriptor, layouts, method, math_dtype, device)

    def forward(
        self,
        x1: Tensor,
        x2: Tensor,
        weight: Tensor | None = None,
        indices_1: Tensor | None = None,
        indices_2: Tensor | None = None,
        indices_out: Tensor | None = None,
        size_out: int | None = None,
    ) -> Tensor:
        """Read the rows `indices_1` and `indices_2`, and sum into `size_out` rows by `indices_out`, in one kernel."""
        gathers: dict[int, Tensor] = {}
        shapes: dict[int, Tensor] = {}
        scatters: dict[int, Tensor] = {}
        if indices_1 is not None:
            gathers[1] = indices_1
        if indices_2 is not None:
            gathers[2] = indices_2
        if indices_out is not None:
            if size_out is None:
                raise ValueError("indices_out needs size_out, the number of output rows")
            shapes[0], scatters[0] = x1.new_empty(size_out, 0), indices_out
        return self.transpose_out(self.f(self._inputs(x1, x2, weight), gathers, shapes, scatters)[0])


class FullyConnectedTensorProduct(_TensorProduct):
    """The product with a weight for all channels: ``y[t] = sum(w[path, u, v, t] * couple(x1[u], x2[v]))``, normalised.

    Args:
        irreps_in1, irreps_in2, irreps_out: Of the two inputs and the output. The keywords are as for :class:`Linear`.

    Example:
        >>> irreps = cue.Irreps("O3", "2x0e + 2x1o")
        >>> layer = equi_export.FullyConnectedTensorProduct(irreps, irreps, irreps, layout="mul_ir")
        >>> layer(torch.randn(5, 8), torch.randn(5, 8)).shape
        torch.Size([5, 8])
    """

    def __init__(
        self,
        irreps_in1: cue.Irreps,
        irreps_in2: cue.Irreps,
        irreps_out: cue.Irreps,
        *,
        layout: LayoutArgument = None,
        layout_in1: LayoutArgument = None,
        layout_in2: LayoutArgument = None,
        layout_out: LayoutArgument = None,
        shared_weights: bool = True,
        internal_weights: bool | None = None,
        device: Device = None,
        dtype: torch.dtype | None = None,
        math_dtype: MathDtype = None,
        use_fallback: bool | None = None,
        method: str | None = None,
    ) -> None:
        super().__init__()
        irreps = resolve_irreps(irreps_in1, irreps_in2, irreps_out)
        descriptor = cue.descriptors.fully_connected_tensor_product(*irreps)
        self._init_weights(descriptor.inputs[0].dim, shared_weights, internal_weights, device, dtype)
        layouts = [layout_in1 or layout, layout_in2 or layout, layout_out or layout]
        self._init_product(descriptor, layouts, resolve_method(method, use_fallback, "fused_tp"), math_dtype, device)

    def forward(self, x1: Tensor, x2: Tensor, weight: Tensor | None = None) -> Tensor:
        return self.transpose_out(self.f(self._inputs(x1, x2, weight))[0])
