"""Constructor arguments that the drop-ins share with cuEquivariance."""

import warnings
from typing import Any, TypeAlias

import cuequivariance as cue
import torch
from cuequivariance.group_theory.irreps_array.misc_ui import assert_same_group, default_irreps, default_layout
from torch import Tensor
from torch.types import Device

LayoutArgument: TypeAlias = cue.IrrepsLayout | str | None
MathDtype = torch.dtype | str | None

_METHODS = ("naive", "uniform_1d", "fused_tp", "indexed_linear")


def resolve_irreps(*given: Any) -> list[cue.Irreps]:
    irreps = list(default_irreps(*given))
    assert_same_group(*irreps)
    return irreps


def resolve_layout(layout: LayoutArgument) -> cue.IrrepsLayout:
    if isinstance(layout, str) and layout not in ("mul_ir", "ir_mul"):
        raise ValueError(f'a layout is "mul_ir" or "ir_mul", got {layout!r}')
    return default_layout(layout)


def resolve_method(method: str | None, use_fallback: bool | None, default: str, fast: str | None = None) -> str:
    """The name that cuEquivariance would report. Callers read it; the backend does not depend on it."""
    if not method and use_fallback is not None:
        warnings.warn("`use_fallback` is deprecated: use `method`", DeprecationWarning, stacklevel=3)
        return "naive" if use_fallback else fast or default
    if method and method not in _METHODS:
        raise ValueError(f"unknown method {method!r}: choose from {', '.join(_METHODS)}")
    return method or default


def resolve_math_dtype(math_dtype: MathDtype) -> torch.dtype | None:
    dtype: Any = math_dtype
    if isinstance(math_dtype, str):
        if math_dtype == "tensor_float32" or math_dtype.startswith("CUBLAS_COMPUTE_"):
            return torch.float64 if "64F" in math_dtype else torch.float32
        dtype = getattr(torch, math_dtype, math_dtype)
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise ValueError(f"math_dtype must be a floating-point type or its name, got {math_dtype!r}")
    return dtype


class WeightedLayer(torch.nn.Module):
    """A layer whose flat weights are its own parameter or an argument of `forward`."""

    def _init_weights(
        self, numel: int, shared: bool, internal: bool | None, device: Device, dtype: torch.dtype | None, rows: int = 1
    ) -> None:
        self.weight_numel = numel
        self.shared_weights = shared
        self.internal_weights = shared if internal is None else internal
        if self.internal_weights and not shared:
            raise ValueError("internal weights must be shared: set shared_weights=True or internal_weights=False")
        self.weight: torch.nn.Parameter | None = None
        if self.internal_weights:
            self.weight = torch.nn.Parameter(torch.randn(rows, numel, device=device, dtype=dtype))

    def _weight(self, given: Tensor | None) -> Tensor:
        if self.weight is not None:
            if given is not None:
                raise ValueError("this layer has internal weights, so `weight` must be None")
            return self.weight
        if given is None:
            raise ValueError("this layer has no internal weights, so `weight` is required")
        return given

    def extra_repr(self) -> str:
        return (
            f"shared_weights={self.shared_weights}, internal_weights={self.internal_weights}, "
            f"weight_numel={self.weight_numel}"
        )
