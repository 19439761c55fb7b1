"""The drop-in for any cuEquivariance polynomial."""

from collections.abc import Sequence
from typing import Any

import cuequivariance as cue
import torch
from torch import Tensor

from equi_export.nn.arguments import MathDtype, resolve_math_dtype, resolve_method
from equi_export.nn.cuet_checkpoints import absorb_coefficient_keys
from equi_export.nn.evaluator import Evaluator
from equi_export.polynomial.paths import PathSum


class SegmentedPolynomial(torch.nn.Module):
    """Evaluates any `cuequivariance.SegmentedPolynomial`, with optional gathers of its inputs and sums of its outputs.

    Args:
        polynomial: Such as a descriptor's `polynomial`.
        method, math_dtype: As for :class:`Linear`.
        output_dtype_map: For each output, the input whose type it has, or -1 for `math_dtype`. By default input 0.
        name, options: Accepted for cuEquivariance's callers, with no effect.

    Example:
        >>> descriptor = cue.descriptors.linear(cue.Irreps("O3", "4x0e"), cue.Irreps("O3", "1x0e"))
        >>> equi_export.SegmentedPolynomial(descriptor.polynomial)([torch.ones(1, 4), torch.ones(1, 4)])
        [tensor([[2.]])]
    """

    def __init__(
        self,
        polynomial: cue.SegmentedPolynomial,
        method: str = "",
        math_dtype: MathDtype = None,
        output_dtype_map: Sequence[int] | None = None,
        name: str = "segmented_polynomial",
        options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(polynomial, cue.SegmentedPolynomial):
            raise ValueError(
                f"expected a cue.SegmentedPolynomial, got {type(polynomial).__name__}. "
                "If this is a descriptor, pass its `.polynomial`."
            )
        self.polynomial = polynomial
        self.num_inputs, self.num_outputs = polynomial.num_inputs, polynomial.num_outputs
        self.method = resolve_method(method, None, "uniform_1d")
        self.math_dtype = resolve_math_dtype(math_dtype)
        self.options = options or {}
        if output_dtype_map is None:
            output_dtype_map = [0 if self.num_inputs else -1] * self.num_outputs
        if len(output_dtype_map) != self.num_outputs or not all(-1 <= i < self.num_inputs for i in output_dtype_map):
            raise ValueError(f"output_dtype_map needs an input's number, or -1, for each of {self.num_outputs} outputs")
        self.output_dtype_map = list(output_dtype_map)
        self.m = Evaluator(PathSum.from_descriptor(polynomial))

    def forward(
        self,
        inputs: list[Tensor],
        input_indices: dict[int, Tensor] | None = None,
        output_shapes: dict[int, Tensor] | None = None,
        output_indices: dict[int, Tensor] | None = None,
    ) -> list[Tensor]:
        """Each input is (batch or 1, size). Of `output_shapes`, only the number of rows is read."""
        output_rows: dict[int, int] = {}
        if output_shapes is not None:
            output_rows = {i: like.shape[0] for i, like in output_shapes.items()}
        outputs = self.m(inputs, input_indices, output_rows, output_indices, self.math_dtype)
        for output, source in enumerate(self.output_dtype_map):
            if source >= 0:
                outputs[output] = outputs[output].to(inputs[source].dtype)
            elif self.math_dtype is not None:
                outputs[output] = outputs[output].to(self.math_dtype)
        return outputs

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        absorb_coefficient_keys(state_dict, prefix, self.polynomial, errors=rest[-1])
        super()._load_from_state_dict(state_dict, prefix, *rest)
