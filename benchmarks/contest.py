"""Checking some implementations of one thing, and then timing them side by side."""

from __future__ import annotations

import importlib.util
import statistics
import traceback
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from benchmarks.timing import Step, interleaved_turns, peak_bytes

Row = dict[str, Any]
# Of the largest value. It catches a wrong result; the tests hold the precise figures.
TOLERANCE = 1e-3


class Absent(Exception):
    """Why a contender takes no part."""


class Contender(NamedTuple):
    step: Step
    error: Callable[[], float]  # against an independent result


def require_package(name: str) -> None:
    if importlib.util.find_spec(name) is None:
        raise Absent(f"{name} is not installed")


def require_cuet_kernels() -> None:
    """If its CUDA kernels do not load, cuEquivariance runs plain torch, which must not be timed under its name."""
    require_package("cuequivariance_ops_torch")
    importlib.import_module("cuequivariance_ops_torch")


def relative_error(actual: Sequence[Any], expected: Sequence[Any]) -> float:
    pairs = (
        [torch.as_tensor(x).detach().to("cpu", torch.float64) for x in pair]
        for pair in zip(actual, expected, strict=True)
    )
    return torch.stack([(ours - theirs).abs().max() / theirs.abs().max() for ours, theirs in pairs]).max().item()


def contest(
    case: Row,
    builders: Mapping[str, Callable[[], Contender]],
    device: torch.device,
    rounds: int,
    least_seconds: float = 0,
) -> list[Row]:
    """A row for each contender. `least_seconds` is what the machine's ceilings allow."""
    rows, steps = {name: {**case, "contender": name} for name in builders}, {}
    for name, build in builders.items():
        try:
            step, error = build()
            # On a GPU compilation allocates too, so the measure waits for it. A CPU package keeps its memory.
            if device.type == "cuda" or case["part"] == "layers":
                step()
            rows[name]["peak_bytes"] = peak_bytes(step, device)
            rows[name]["error"] = error()
            if not rows[name]["error"] <= TOLERANCE:
                raise ValueError(f"its result is off by {rows[name]['error']:.1e}")
            steps[name] = step
        except Absent as reason:
            rows[name]["absent"] = str(reason)
        except Exception as failure:
            traceback.print_exc()
            rows[name]["failed"] = f"{type(failure).__name__}: {str(failure).strip()}".splitlines()[0][:140]
    for name, turns in interleaved_turns(steps, device, rounds).items():
        rows[name]["seconds"], rows[name]["spread"] = statistics.median(turns), [min(turns), max(turns)]
        if least_seconds:
            rows[name]["share_of_ceiling"] = least_seconds / rows[name]["seconds"]
    return list(rows.values())
