"""Made-up inputs for a single layer."""

import itertools
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion import allegro_layers, e3nn_layers, mace_layers
from equi_export.nn.batch_norm import BatchNorm
from equi_export.nn.linear import Linear
from equi_export.nn.rotation import Inversion, Rotation
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.nn.spherical_harmonics import SphericalHarmonics
from equi_export.nn.symmetric_contraction import SymmetricContraction
from equi_export.nn.tensor_products import ChannelWiseTensorProduct, FullyConnectedTensorProduct
from equi_export.nn.transpose import TransposeIrrepsLayout, TransposeSegments


def placement(module: torch.nn.Module) -> tuple[torch.device, torch.dtype | None]:
    """A module's device, and its float type if it has one. Coefficients, always float64, do not count."""
    named = list(itertools.chain(module.named_parameters(), module.named_buffers()))
    floats = [x.dtype for name, x in named if x.is_floating_point() and not _is_coefficient(name)]
    return named[0][1].device if named else torch.device("cpu"), floats[0] if floats else None


def _is_coefficient(name: str) -> bool:
    return name.rpartition(".")[2] == "coefficients" or ".graphs." in name


def example_arguments(layer: Any, rows: int, dtype: torch.dtype, device: torch.device) -> dict[str, Any] | None:
    """Arguments of `layer.forward` in its order, or None if `layer` is not one of our layers."""
    generator = torch.Generator().manual_seed(rows)

    def floats(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu").to(device, dtype)

    def choices(bound: int) -> Tensor:
        return torch.randint(bound, (rows,), generator=generator, device="cpu").to(device)

    def weights(name: str, numel: int, *shared_shape: int) -> dict[str, Tensor]:
        if layer.internal_weights or not numel:
            return {}
        return {name: floats(*shared_shape, numel) if layer.shared_weights else floats(rows, numel)}

    match layer:
        case Linear():
            given = {
                "x": floats(rows, layer.irreps_in.dim),
                **weights("weight", layer.weight_numel, layer.weight_classes),
            }
            return {**given, "weight_indices": choices(layer.weight_classes)} if layer.weight_classes > 1 else given
        case ChannelWiseTensorProduct() | FullyConnectedTensorProduct():
            given = {"x1": floats(rows, layer.irreps_in1.dim), "x2": floats(rows, layer.irreps_in2.dim)}
            return {**given, **weights("weight", layer.weight_numel, 1)}
        case SymmetricContraction():
            return {"x": floats(rows, layer.irreps_in.dim), "indices": choices(layer.num_elements)}
        case SphericalHarmonics():
            return {"vectors": floats(rows, 3)}
        case Rotation():
            return {**dict(zip(("gamma", "beta", "alpha"), floats(3, rows))), "x": floats(rows, layer.irreps.dim)}
        case Inversion():
            return {"x": floats(rows, layer.irreps.dim)}
        case BatchNorm():
            return {"input": floats(rows, layer.irreps.dim)}
        case SegmentedPolynomial():
            return {"inputs": [floats(rows, size) for size in layer.m.input_sizes]}
        case TransposeIrrepsLayout(f=TransposeSegments() as segments):
            return {"x": floats(rows, sum(segments.sizes))}
        case TransposeSegments() | e3nn_layers.Extract():
            return {"x": floats(rows, sum(layer.sizes))}
        case e3nn_layers.Linear():
            given = {"features": floats(rows, layer.irreps_in.dim), **weights("weight", layer.weight_numel)}
            return {**given, **weights("bias", layer.bias_numel)}
        case e3nn_layers.TensorSquare():
            return {"x": floats(rows, layer.irreps_in.dim), **weights("weight", layer.weight_numel)}
        case e3nn_layers.TensorProduct():
            given = {"x": floats(rows, layer.irreps_in1.dim), "y": floats(rows, layer.irreps_in2.dim)}
            return {**given, **weights("weight", layer.weight_numel)}
        case e3nn_layers.SphericalHarmonics():
            return {"x": floats(rows, 3)}
        case allegro_layers.Contracter():
            first, second = (floats(rows, layer.mul, components) for components in layer.components[:2])
            return {"x1": first, "x2": second, "idxs": choices(rows)}
        case allegro_layers.WeightedChannels():
            return {"edge_attr": floats(rows, layer.components), "weights": floats(rows, layer.weight_numel)}
        case mace_layers.SolidHarmonics():
            return {"xyz": floats(rows, 3)}
        case mace_layers.ChebyshevBasis():
            return {"x": floats(rows, 1)}
        case mace_layers.SymmetricContraction():
            channels = layer.irreps_in[0].mul
            one_hot = torch.nn.functional.one_hot(choices(layer.num_elements), layer.num_elements).to(dtype)
            return {"x": floats(rows, channels, layer.irreps_in.dim // channels), "y": one_hot}
    return None
