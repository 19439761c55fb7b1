"""Drop-in equivariant layers with fused kernels, and their export to one self-contained package."""

from importlib import import_module
from typing import Any

__version__ = "0.2.0"

# Names resolve on first use, so that loading a package imports torch alone.
_HOMES = {
    "ChannelWiseTensorProduct": "nn.tensor_products",
    "FullyConnectedTensorProduct": "nn.tensor_products",
    "Inversion": "nn.rotation",
    "Linear": "nn.linear",
    "Rotation": "nn.rotation",
    "SegmentedPolynomial": "nn.segmented_polynomial",
    "SphericalHarmonics": "nn.spherical_harmonics",
    "SymmetricContraction": "nn.symmetric_contraction",
    "TransposeIrrepsLayout": "nn.transpose",
    "TransposeSegments": "nn.transpose",
    "encode_rotation_angle": "nn.rotation",
    "vector_to_euler_angles": "nn.rotation",
    "Adapter": "potentials.adapter",
    "Input": "package.extra_inputs",
    "backend": "kernels.selection",
    "convert": "conversion.swap",
    "export": "compiler.pipeline",
    "load": "package.loader",
    "ExportError": "package.errors",
    "PackageError": "package.errors",
}
__all__ = [*_HOMES, "layers"]

_CUET_ONLY = {
    "TriMulPrecision",
    "attention_pair_bias",
    "mask_to_kv_lengths",
    "onnx_custom_translation_table",
    "register_tensorrt_plugins",
    "triangle_attention",
    "triangle_multiplicative_update",
}
_CUET_DEPRECATED = {
    "EquivariantTensorProduct",
    "IWeightedSymmetricTensorProduct",
    "SymmetricTensorProduct",
    "TensorProduct",
}


def __getattr__(name: str) -> Any:
    if name == "layers":
        return import_module(f"{__name__}.layers")
    # An ImportError, because `from equi_export import ...` would drop an AttributeError's message.
    if name in _CUET_ONLY:
        raise ImportError(f"{name} is outside the scope of equi_export: import it from cuequivariance_torch")
    if name in _CUET_DEPRECATED:
        raise ImportError(f"cuequivariance_torch has deprecated {name}: use equi_export.SegmentedPolynomial")
    if name not in _HOMES:
        raise AttributeError(f"module 'equi_export' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
