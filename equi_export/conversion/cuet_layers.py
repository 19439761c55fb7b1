"""Our drop-ins, built from cuEquivariance's modules. Parameters and buffers are shared with the source."""

import operator
from typing import Any

import cuequivariance as cue
import torch

from equi_export.conversion.errors import NotConvertible
from equi_export.nn.linear import Linear
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.nn.spherical_harmonics import SphericalHarmonics
from equi_export.nn.symmetric_contraction import SymmetricContraction
from equi_export.nn.tensor_products import ChannelWiseTensorProduct, FullyConnectedTensorProduct
from equi_export.nn.transpose import TransposeIrrepsLayout, TransposeSegments


def segmented_polynomial(source: Any) -> SegmentedPolynomial:
    if not hasattr(source, "_polynomial_orig"):
        raise NotConvertible("its cuEquivariance release does not keep the descriptor")
    return SegmentedPolynomial(
        source._polynomial_orig, source.method, source._math_dtype_orig, source._output_dtype_map_orig
    )


def _filled(layer: Any, source: Any) -> torch.nn.Module:
    # The source's own descriptor: one derived anew may follow another e3nn's signs.
    layer.f = segmented_polynomial(source.f)
    for name in ("weight", "projection", "method"):
        if hasattr(source, name):
            setattr(layer, name, getattr(source, name))
    return layer


def _layouts(source: Any) -> dict[str, Any]:
    layouts = {"layout_out": source.transpose_out.target}
    for side in ("in", "in1", "in2"):
        if hasattr(source, f"transpose_{side}"):
            layouts[f"layout_{side}"] = getattr(source, f"transpose_{side}").source
    return layouts


def _options(source: Any) -> dict[str, Any]:
    return {"shared_weights": source.shared_weights, "internal_weights": source.internal_weights, **_layouts(source)}


def linear(source: Any) -> torch.nn.Module:
    layer = Linear(source.irreps_in, source.irreps_out, weight_classes=source.weight_classes, **_options(source))
    return _filled(layer, source)


def channel_wise(source: Any) -> torch.nn.Module:
    kept = [ir for _, ir in source.irreps_out]
    return _filled(ChannelWiseTensorProduct(source.irreps_in1, source.irreps_in2, kept, **_options(source)), source)


def fully_connected(source: Any) -> torch.nn.Module:
    irreps = (source.irreps_in1, source.irreps_in2, source.irreps_out)
    return _filled(FullyConnectedTensorProduct(*irreps, **_options(source)), source)


def symmetric_contraction(source: Any) -> torch.nn.Module:
    shape = (source.irreps_in, source.irreps_out, source.contraction_degree, source.num_elements)
    layer = SymmetricContraction(*shape, original_mace=source.projection is not None, **_layouts(source))
    return _filled(layer, source)


def spherical_harmonics(source: Any) -> torch.nn.Module:
    return _filled(SphericalHarmonics(source.ls, source.normalize), source)


def transpose_segments(source: Any) -> torch.nn.Module:
    """cuEquivariance keeps the segments only in a table for its CUDA op, or in a generated graph."""
    if isinstance(source.f, torch.nn.Identity):
        return torch.nn.Identity()
    if hasattr(source.f, "_info"):
        return TransposeSegments([(u, v) for _, u, v, _ in source.f._info.tolist()])
    tails = [node.args[1] for node in source.f.graph.nodes if node.target is operator.add]
    return TransposeSegments([tail for tail in tails if len(tail) == 2])


def transpose_layout(source: Any) -> torch.nn.Module:
    layer = TransposeIrrepsLayout(cue.Irreps("O3", "0e"), source=source.source, target=source.target)
    layer.f = torch.nn.Identity() if isinstance(source.f, torch.nn.Identity) else transpose_segments(source.f)
    return layer
