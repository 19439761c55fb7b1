"""Drop-in equivariant layers with fused kernels, and their export to one self-contained package."""

from importlib import import_module
from typing import Any

__version__ = "0.1.0"

# Names resolve on first use, so that loading a package imports torch alone.
_HOMES = {
    "ChannelWiseTensorProduct": "nn.tensor_products",
    "FullyConnectedTensorProduct": "nn.tensor_products",
    "Linear": "nn.linear",
    "SegmentedPolynomial": "nn.segmented_polynomial",
    "SphericalHarmonics": "nn.spherical_harmonics",
    "SymmetricContraction": "nn.symmetric_contraction",
    "TransposeIrrepsLayout": "nn.transpose",
    "backend": "kernels.selection",
    "convert": "conversion.swap",
    "export": "aoti.pipeline",
    "load": "package.loader",
    "ExportError": "package.errors",
    "PackageError": "package.errors",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'equi_export' has no attribute {name!r}")
    globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
