"""The coefficients in cuEquivariance's state dicts, whose keys depend on the machine that built them."""

from __future__ import annotations

import re

import cuequivariance as cue
import torch
from torch import Tensor

from equi_export.nn.evaluator import same_coefficients

_NAIVE_KEY = re.compile(r"m\.graphs\.(\d+)\.graph\.c(\d+)")


def naive_coefficients(polynomial: cue.SegmentedPolynomial) -> dict[str, Tensor]:
    """The buffers of cuEquivariance's "naive" method, by key."""
    return {
        f"m.graphs.{i}.graph.c{j}": torch.tensor(path.coefficients, dtype=torch.float64)
        for i, (_, product) in enumerate(polynomial.operations)
        for j, path in enumerate(product.remove_zero_paths().remove_empty_segments().paths)
    }


def absorb_coefficient_keys(
    state_dict: dict[str, Tensor], prefix: str, polynomial: cue.SegmentedPolynomial, errors: list[str]
) -> None:
    """Take cuEquivariance's coefficient keys out of `state_dict`, and report those that disagree."""
    keys = [key for key in state_dict if key.startswith(prefix) and _NAIVE_KEY.fullmatch(key[len(prefix) :])]
    expected = naive_coefficients(polynomial) if keys else {}
    for key in keys:
        given, exact = state_dict.pop(key), expected.get(key[len(prefix) :])
        if exact is None or not same_coefficients(given, exact):
            errors.append(
                f"{key} differs from this layer's descriptor: the checkpoint comes from other irreps "
                "or another Clebsch-Gordan convention."
            )
