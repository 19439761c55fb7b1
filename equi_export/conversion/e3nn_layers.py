"""Stand-ins for e3nn's modules: the same arguments, parameters and layout, without TorchScript.

Each is built from the module that it replaces and takes its coefficients from there, since e3nn
releases differ in the signs of their Clebsch-Gordan tables.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import cuequivariance as cue
import numpy as np
import torch
from torch import Tensor

from equi_export.conversion.errors import NotConvertible
from equi_export.nn.evaluator import Evaluator
from equi_export.nn.transpose import TransposeSegments
from equi_export.polynomial.paths import PathSum, Segment

# For each connection mode, the einsum subscripts of the weights and of the three operands. The two with "<" first
# gather their inputs' channels in pairs, and are then the same as "uuu" and "uuw".
_MODES = {
    "uvw": ("uvw", "u", "v", "w"),
    "uvu": ("uv", "u", "v", "u"),
    "uvv": ("uv", "u", "v", "v"),
    "uvuv": ("uv", "u", "v", "uv"),
    "uuu": ("u", "u", "u", "u"),
    "uuw": ("uw", "u", "u", "w"),
    "uvu<v": ("u", "u", "u", "u"),
    "u<vw": ("uw", "u", "u", "w"),
}


def _starts(irreps: Any) -> list[int]:
    return [part.start for part in irreps.slices()]


def _as_rows(tensors: Sequence[Tensor]) -> tuple[list[Tensor], tuple[int, ...]]:
    """Flatten e3nn's broadcast leading axes into one. Also returns those axes."""
    batched = [x.shape[:-1] for x in tensors if x.ndim > 1]
    batch = tuple(torch.broadcast_shapes(*batched)) if batched else ()
    return [x[None] if x.ndim == 1 else x.expand(*batch, x.shape[-1]).flatten(0, -2) for x in tensors], batch


class _StandIn(torch.nn.Module):
    def _adopt(self, source: torch.nn.Module, *names: str) -> None:
        """Share these attributes with `source`; `convert` then copies the result as a whole."""
        buffers = dict(source.named_buffers(recurse=False, remove_duplicate=False))
        for name in names:
            if name in buffers:
                self.register_buffer(name, buffers[name])
            else:
                setattr(self, name, getattr(source, name))

    def _own_or_given(self, name: str, given: Tensor | None, numel: int) -> Tensor:
        if given is None and numel and not self.internal_weights:
            raise ValueError(f"this layer has no internal weights, so `{name}` is required")
        values = getattr(self, name) if given is None else given
        return values.reshape(numel) if self.shared_weights else values


class Linear(_StandIn):
    """`e3nn.o3.Linear`"""

    weight_numel: int
    bias_numel: int
    irreps_in: Any
    irreps_out: Any

    def __init__(self, source: Any) -> None:
        super().__init__()
        if source.weight.ndim > 1:
            raise NotConvertible("its f_in and f_out axes are not supported")
        self._adopt(source, "irreps_in", "irreps_out", "instructions", "weight_numel", "bias_numel")
        self._adopt(source, "shared_weights", "internal_weights", "weight", "bias", "output_mask")
        reads, writes = _starts(source.irreps_in), _starts(source.irreps_out)
        paths = []
        weight_offset = bias_offset = 0
        for step in source.instructions:
            mul, ir = source.irreps_out[step.i_out]
            if step.i_in == -1:
                factors = [Segment(2, bias_offset, "v", (mul,))]
                bias_offset += mul
            else:
                weight = Segment(1, weight_offset, "uv", tuple(step.path_shape))
                factors = [Segment(0, reads[step.i_in], "ui", (weight.shape[0], ir.dim)), weight]
                weight_offset += weight.size
            paths.append(("", step.path_weight, factors, Segment(0, writes[step.i_out], "vi", (mul, ir.dim))))
        sizes = (source.irreps_in.dim, self.weight_numel, self.bias_numel)
        self.f = Evaluator(PathSum.build(sizes, [source.irreps_out.dim], paths), dense=True)

    def forward(self, features: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
        if not self.weight_numel and not self.bias_numel:
            # With no path, e3nn's layer takes an input of any width. MACE's readout of dipoles relies on that.
            return features.new_zeros(*features.shape[:-1], self.irreps_out.dim)
        parameters = [
            self._own_or_given(name, given, numel) if numel else features.new_zeros(0)
            for name, given, numel in (("weight", weight, self.weight_numel), ("bias", bias, self.bias_numel))
        ]
        inputs, batch = _as_rows([features, *parameters])
        [output] = self.f(inputs)
        return output.reshape(*batch, output.shape[1])

    def extra_repr(self) -> str:
        return f"{self.irreps_in} -> {self.irreps_out}"


class TensorProduct(_StandIn):
    """`e3nn.o3.TensorProduct` and its subclasses"""

    weight_numel: int
    irreps_in1: Any
    irreps_in2: Any
    instructions: Any
    pairs1: Tensor
    pairs2: Tensor

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._adopt(source, "irreps_in1", "irreps_in2", "irreps_out", "instructions", "weight_numel")
        self._adopt(source, "shared_weights", "internal_weights", "weight", "output_mask")
        path_sum, pairs = _product_paths(source, channels_last=False)
        # Kernels want channels last; matrix products take e3nn's layout as it is.
        channels_last = not path_sum.is_dense
        if channels_last:
            path_sum, pairs = _product_paths(source, channels_last=True)
        self.f = Evaluator(path_sum)
        for name, columns in zip(("pairs1", "pairs2"), pairs):
            self.register_buffer(name, torch.tensor(columns, dtype=torch.int64), persistent=False)
        self.transpose_in1, self.transpose_in2 = (
            TransposeSegments([(mul, ir.dim) if channels_last else (mul * ir.dim, 1) for mul, ir in irreps])
            for irreps in (source.irreps_in1, source.irreps_in2)
        )
        self.transpose_out = TransposeSegments(
            [(ir.dim, mul) if channels_last else (mul * ir.dim, 1) for mul, ir in source.irreps_out]
        )

    def forward(self, x: Tensor, y: Tensor, weight: Tensor | None = None) -> Tensor:
        inputs, batch = _as_rows(self._inputs(x, y, weight))
        output = self.transpose_out(self.f(inputs)[0])
        return output.reshape(*batch, output.shape[1])

    def convolve(
        self,
        x: Tensor,
        y: Tensor,
        weight: Tensor,
        senders: Tensor,
        receivers: Tensor,
        weight_rows: Tensor | None = None,
    ) -> Tensor:
        """The sum over each node's incoming edges of `forward(x[senders], y, weight[weight_rows])`, in one kernel."""
        inputs = [torch.atleast_2d(one) for one in self._inputs(x, y, weight)]
        gathers = {0: senders} if weight_rows is None else {0: senders, 2: weight_rows}
        return self.transpose_out(self.f(inputs, gathers, {0: x.shape[0]}, {0: receivers})[0])

    def _inputs(self, x: Tensor, y: Tensor, weight: Tensor | None) -> list[Tensor]:
        weight = self._own_or_given("weight", weight, self.weight_numel) if self.weight_numel else x.new_zeros(0)
        first, second = self.transpose_in1(x), self.transpose_in2(y)
        if self.pairs1.numel():
            first = torch.cat([first, x.index_select(-1, self.pairs1)], dim=-1)
            second = torch.cat([second, y.index_select(-1, self.pairs2)], dim=-1)
        return [first, second, weight]

    def extra_repr(self) -> str:
        return f"{self.irreps_in1} x {self.irreps_in2} -> {self.irreps_out}"


class TensorSquare(TensorProduct):
    """`e3nn.o3.TensorSquare`"""

    def __init__(self, source: Any) -> None:
        super().__init__(source)
        self.irreps_in = source.irreps_in

    def forward(self, x: Tensor, weight: Tensor | None = None) -> Tensor:  # type: ignore[override]
        return super().forward(x, x, weight)


def _product_paths(source: Any, channels_last: bool) -> tuple[PathSum, tuple[list[int], list[int]]]:
    """The product's paths, and the columns to append to each input for the modes that pair channels."""
    irreps = (source.irreps_in1, source.irreps_in2, source.irreps_out)
    starts = [_starts(one) for one in irreps]
    pairs: tuple[list[int], list[int]] = ([], [])
    paths = []
    weight_offset = 0
    for step in source.instructions:
        positions = (step.i_in1, step.i_in2, step.i_out)
        muls, irs = zip(*(one[i] for one, i in zip(irreps, positions)))
        offsets = [start[i] for start, i in zip(starts, positions)]
        extents = dict(zip("uvw", muls))
        if "<" in step.connection_mode:
            for side, channels in enumerate(np.triu_indices(muls[0], 1)):
                columns = offsets[side] + channels[:, None] * irs[side].dim + np.arange(irs[side].dim)
                offsets[side] = irreps[side].dim + len(pairs[side])
                pairs[side].extend((columns.T if channels_last else columns).ravel().tolist())
                extents["u"] = len(channels)
        # Without its modes of extent 1, a "uvu" path over single harmonics is seen to be channel-wise.
        weight_modes, *operand_modes = (
            "".join(m for m in one if extents[m] != 1) for one in _MODES[step.connection_mode]
        )
        extents.update(zip("ijk", (ir.dim for ir in irs)))
        segments = []
        for operand, offset, modes, component in zip((0, 1, 0), offsets, operand_modes, "ijk"):
            modes = component + modes if channels_last else modes + component
            segments.append(Segment(operand, offset, modes, tuple(extents[m] for m in modes)))
        factors = segments[:2]
        if step.has_weight:
            factors.append(Segment(2, weight_offset, weight_modes, tuple(extents[m] for m in weight_modes)))
            weight_offset += factors[-1].size
        paths.append(("ijk", step.path_weight * _wigner_3j(source, *(ir.l for ir in irs)), factors, segments[2]))
    sizes = (irreps[0].dim + len(pairs[0]), irreps[1].dim + len(pairs[1]), source.weight_numel)
    return PathSum.build(sizes, [irreps[2].dim], paths), pairs


def _wigner_3j(source: Any, *degrees: int) -> np.ndarray:
    table = getattr(source._compiled_main_left_right, "_w3j_{}_{}_{}".format(*degrees), None)
    if table is None:  # e3nn writes the simplest paths out and stores no table for them
        from e3nn import o3

        table = o3.wigner_3j(*degrees, dtype=torch.float64)
    return table.detach().to("cpu", torch.float64).numpy()


class SphericalHarmonics(_StandIn):
    """`e3nn.o3.SphericalHarmonics`"""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self._adopt(source, "irreps_in", "irreps_out", "normalize", "normalization", "_lmax")
        paths = list(harmonic_paths(source._ls_list, source.normalization))
        self.f = Evaluator(PathSum.build([3], [source.irreps_out.dim], paths))

    def forward(self, x: Tensor) -> Tensor:
        [vectors], batch = _as_rows([torch.nn.functional.normalize(x, dim=-1) if self.normalize else x])
        [output] = self.f([vectors])
        return output.reshape(*batch, output.shape[1])


def harmonic_paths(degrees: Sequence[int], normalization: str) -> Iterator[Any]:
    offset = 0
    for degree in degrees:
        scale = {"component": 1, "norm": 2 * degree + 1, "integral": 4 * math.pi}[normalization] ** -0.5
        one = PathSum.from_descriptor(cue.descriptors.spherical_harmonics(cue.SO3(1), [degree]).polynomial)
        for path, value in zip(one.paths, one.coefficients, strict=True):
            yield "", scale * value, path.factors, path.output._replace(offset=offset + path.output.offset)
        offset += 2 * degree + 1


class Extract(_StandIn):
    """`e3nn.nn.Extract`, with which `Gate` takes its input apart"""

    def __init__(self, source: Any, single: bool) -> None:
        super().__init__()
        self._adopt(source, "irreps_in", "irreps_outs", "instructions")
        self.sizes = [mul * ir.dim for mul, ir in source.irreps_in]
        self.selections = [list(selection) for selection in source.instructions]
        self.single = single

    def forward(self, x: Tensor) -> Tensor | tuple[Tensor, ...]:
        pieces = x.split(self.sizes, dim=-1) if self.sizes else ()
        outputs = tuple(torch.cat([pieces[i] for i in one], -1) if one else x[..., :0] for one in self.selections)
        return outputs[0] if self.single else outputs
