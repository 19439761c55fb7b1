"""The coefficients in cuEquivariance's state dicts, whose keys depend on the machine that built them."""

import re

import cuequivariance as cue
import torch
from torch import Tensor

from equi_export.nn.evaluator import same_coefficients

_NAIVE_KEY = re.compile(r"m\.graphs\.(\d+)\.graph\.c(\d+)")
_FUSED_KEY = re.compile(r"m\.tps\.(\d+)\..*")


def is_coefficient_key(key: str) -> bool:
    return bool(_NAIVE_KEY.search(key) or _FUSED_KEY.search(key))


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
    names = [key[len(prefix) :] for key in state_dict if key.startswith(prefix)]
    names = [name for name in names if _NAIVE_KEY.fullmatch(name) or _FUSED_KEY.fullmatch(name)]
    expected = naive_coefficients(polynomial) if names else {}
    for name in names:
        given = state_dict.pop(prefix + name)
        if fused := _FUSED_KEY.fullmatch(name):
            agrees = not name.endswith("cg_values") or _same_values(given, expected, f"m.graphs.{fused[1]}.")
        else:
            agrees = name in expected and same_coefficients(given, expected[name])
        if not agrees:
            errors.append(
                f"{prefix}{name} differs from this layer's descriptor: the checkpoint comes from other "
                "irreps or another Clebsch-Gordan convention."
            )


def _same_values(given: Tensor, expected: dict[str, Tensor], operation: str) -> bool:
    """The "fused_tp" method keeps an operation's coefficients in an order of its own, as bits in integers."""
    given = given.view({torch.int32: torch.float32, torch.int64: torch.float64}.get(given.dtype, given.dtype))
    exact = torch.cat(
        [torch.zeros(0, dtype=torch.float64), *(c.flatten() for k, c in expected.items() if k.startswith(operation))]
    )
    distances = (given.cpu().unique()[:, None] - torch.cat([exact, exact.new_zeros(1)]).unique()).abs()
    return bool((distances.amin(1) < 1e-6).all())
