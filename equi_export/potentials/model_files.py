"""Opening the files in which models are published."""

from __future__ import annotations

import warnings
from pathlib import Path

import torch


def load_model(path: Path) -> torch.nn.Module:
    """The model in a file, on the CPU. Unpickling runs code, so the file must be trusted."""
    with path.open("rb") as file, torch.serialization.safe_globals([slice]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
        try:
            # e3nn 0.4.4, which this may import, loads its constants only if `slice` is allowed.
            model = torch.load(file, map_location="cpu", weights_only=False)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{path} needs the package `{error.name}`, which is not installed") from error
        except Exception as error:
            raise ValueError(f"{path} is damaged, or is not a model saved with torch.save ({error})") from error
    if not isinstance(model, torch.nn.Module):
        raise ValueError(
            f"{path} holds a {type(model).__name__}, such as a training checkpoint, and not a whole model. "
            "Use the file that torch.save(model) wrote; MACE calls it NAME.model."
        )
    return model
