"""Comparing a package's outputs with those of the model that it came from."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.compiler.subject import Subject
from equi_export.package.errors import ExportError
from equi_export.package.inputs import named_outputs
from equi_export.package.manifest import Verification

# Of an output's largest value.
TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}

Outputs = dict[str, Any]


class Disagreement(ExportError):
    """A package's numbers are not those that they should be."""

    def __init__(self, finding: str) -> None:
        super().__init__(f"verification failed: {finding}. No file was written.")
        self.finding = finding

    def __reduce__(self) -> tuple[Any, ...]:
        return Disagreement, (self.finding,)


class Case(NamedTuple):
    description: str
    inputs: list[Tensor]
    expected: Outputs


class Comparison:
    def __init__(self, precision: torch.dtype) -> None:
        self.precision = precision
        self.record: Verification = {"errors": {}, "shapes": []}
        self.typical: dict[str, float] = {}

    def add(self, case: Case, actual: Outputs, floors: Mapping[str, float], noise: Mapping[str, Tensor]) -> None:
        """Raise unless the outputs agree. `floors` has least scales, and `noise` errors that the source itself has."""
        shapes = [list(x.shape) for x in case.inputs]
        where = f"{case.description}, with input shapes {shapes}"
        if actual.keys() != case.expected.keys():
            raise ExportError(f"the package returns {list(actual)}, but the model returns {list(case.expected)}")
        for name, expected in case.expected.items():
            error, largest = _difference(name, actual[name], expected, noise.get(name, 0.0), where)
            # A small case can have outputs near zero, whose rounding errors are still of the usual size.
            scale = max(largest, self.typical.setdefault(name, largest), floors.get(name, 0.0))
            tolerance = _tolerance(expected, self.precision)
            if not error <= tolerance * scale:
                raise Disagreement(
                    f"`{name}` differs from the source model's by {error:.3g}, where its largest value is "
                    f"{scale:.3g} and {tolerance:g} of that is allowed ({where})"
                )
            self.record["errors"][name] = max(self.record["errors"].get(name, 0.0), error / scale if scale else 0.0)
        self.record["shapes"].append(shapes)


def case_of(subject: Subject, description: str, inputs: list[Tensor]) -> Case:
    args, kwargs = subject.signature.call_with(inputs)
    try:
        expected = named_outputs(subject.reference(*args, **kwargs))
        for name, y in expected.items():
            if isinstance(y, Tensor | float) and torch.as_tensor(y).isnan().any():
                raise FloatingPointError(f"its `{name}` holds NaN")
    except Exception as failure:
        raise ExportError(f"the source model fails {description}, so it cannot be verified: {failure}") from failure
    return Case(description, inputs, expected)


def _tolerance(expected: Any, precision: torch.dtype) -> float:
    if not isinstance(expected, Tensor):
        return TOLERANCES[precision] if isinstance(expected, float) else 0.0
    return max(TOLERANCES[expected.dtype], TOLERANCES[precision]) if expected.dtype in TOLERANCES else 0.0


def largest_finite(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())


def _difference(name: str, actual: Any, expected: Any, noise: Tensor | float, where: str) -> tuple[float, float]:
    """Return the largest error beyond `noise`, and the largest finite value of `expected`."""
    if actual is None or expected is None or isinstance(expected, str):
        return 0.0 if actual == expected else float("inf"), 0.0
    ours, theirs = (torch.as_tensor(x).detach().to("cpu", torch.float64) for x in (actual, expected))
    if ours.shape != theirs.shape:
        raise ExportError(
            f"verification failed: `{name}` has shape {list(ours.shape)}, and the source model's has "
            f"{list(theirs.shape)} ({where}). No file was written."
        )
    if theirs.numel() == 0:
        return 0.0, 0.0
    errors = torch.where(ours == theirs, 0, ((ours - theirs).abs() - noise).clamp(min=0))
    return errors.max().item(), largest_finite(theirs)
