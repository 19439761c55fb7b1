"""A small structure and its results, kept in a potential's manifest, which show that the package still works here."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from equi_export.package.errors import ExportError
from equi_export.package.manifest import KnownAnswer, Manifest

# Relative to an output's largest value. Another CPU, thread count or torch rounds in other ways.
_TOLERANCES = {"float64": 1e-9, "float32": 5e-5}


def record_answer(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor], precision: torch.dtype) -> KnownAnswer:
    if broken := [name for name, y in outputs.items() if not y.isfinite().all()]:
        raise ExportError(f"the package's `{broken[0]}` is not finite for a small molecule. No file was written.")
    return {
        "inputs": {name: x.tolist() for name, x in inputs.items()},
        "outputs": {name: y.tolist() for name, y in outputs.items()},
        "precision": "float64" if precision == torch.float64 else "float32",
    }


def known_inputs(manifest: Manifest, device: torch.device) -> list[Tensor]:
    given = manifest["known_answer"]["inputs"]
    return [
        torch.tensor(given[one["name"]], dtype=getattr(torch, one["dtype"]), device=device)
        for one in manifest["inputs"]
    ]


def wrong_output(manifest: Manifest, outputs: Sequence[Tensor]) -> str | None:
    """Say which of the flat `outputs` for the known inputs is not as it was at export. None: they all are."""
    tolerance = _TOLERANCES[manifest["known_answer"]["precision"]]
    for description, actual in zip(manifest["outputs"], outputs, strict=True):
        name = description["name"]
        expected = torch.tensor(manifest["known_answer"]["outputs"][name], dtype=torch.float64, device="cpu")
        if not expected.isfinite().all():
            return f"gave no finite {name} at export"
        if actual.shape != expected.shape:
            return f"gives {name} of another shape than it did at export"
        if not (error := (actual.to(expected) - expected).abs().max()) <= tolerance * expected.abs().max():
            return f"gives other {name} than it did at export, by {error:.3g}"
    return None
