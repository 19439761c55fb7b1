"""Opening the files in which models are published."""

import contextlib
import importlib.util
import io
import os
import tempfile
import textwrap
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch

from equi_export.potentials.global_state import as_nequip_needs, default_dtype, keeping_random_state
from equi_export.torch_private.modules import loading_to_cpu

# e3nn scripts its layers whenever they are built, loaded or copied, and torch warns of each. No user can act on that.
_SCRIPT_WARNINGS = (
    "The TorchScript type system doesn't support instance-level",
    r"`torch\.jit\.\w+` is deprecated",
    ".*TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD",
)


@contextlib.contextmanager
def without_script_warnings() -> Iterator[None]:
    with warnings.catch_warnings():
        for message in _SCRIPT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        yield


@without_script_warnings()
@keeping_random_state()
def load_model(path: Path, content: bytes | None = None) -> torch.nn.Module:
    """The model in a file, or one by its published name. Unpickling runs code: the file must be trusted.

    If the caller has already read the file, `content` is used in its place, even if the file has changed since.
    """
    if content is None and is_name(path):
        return _load_published(str(path))
    content = path.read_bytes() if content is None else content
    if path.name.endswith((".nequip.zip", ".ckpt")):
        return _load_copy(_load_nequip, path, content)
    with _letting_e3nn_import(), loading_to_cpu():
        try:
            model = torch.load(io.BytesIO(content), map_location="cpu", weights_only=False)
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"{path} needs the package `{error.name}`, which is not installed") from error
        except AttributeError as error:
            raise ValueError(f"{path} was saved with another release of its library than this one: {error}") from error
        except Exception as error:
            cause = textwrap.shorten(str(error), 300)
            raise ValueError(f"{path} is damaged, or is not a model saved with torch.save ({cause})") from error
    if isinstance(model, dict) and {"model_state_dict", "config"} <= model.keys():
        return _load_copy(_load_sevennet, path, content)
    if type(model).__name__ == "LAMMPS_MLIAP_MACE" or isinstance(model, torch.jit.ScriptModule):
        raise ValueError(f"{path} was made for LAMMPS or TorchScript. Use the model that it was made from, NAME.model.")
    if not isinstance(model, torch.nn.Module):
        raise ValueError(
            f"{path} holds a {type(model).__name__}, such as a training checkpoint, and not a whole model. "
            "Use the file that torch.save(model) wrote; MACE calls it NAME.model."
        )
    return model


def _load_copy(load: Callable[[str], torch.nn.Module], path: Path, content: bytes) -> torch.nn.Module:
    """NequIP's and SevenNet's loaders take only a path, and open it more than once, so they get a private copy."""
    with tempfile.TemporaryDirectory(prefix="equi_export-") as folder:
        Path(folder, path.name).write_bytes(content)
        return load(os.path.join(folder, path.name))


def is_name(path: Path) -> bool:
    """Whether `path` is the name of a published model. It is not if there is a file of that name."""
    return not path.is_file() and (str(path).startswith("nequip.net:") or not set(str(path)) & {".", os.sep})


def _letting_e3nn_import() -> contextlib.AbstractContextManager[object]:
    """e3nn 0.4.4 loads a file with a `slice` in it as it is imported, and torch refuses that by default."""
    # torch removes these at the end of the block, so one that the user has already allowed must not be among them.
    return torch.serialization.safe_globals([] if slice in torch.serialization.get_safe_globals() else [slice])


def _load_published(name: str) -> torch.nn.Module:
    if name.lower().startswith(("7net", "sevennet")):
        return _load_sevennet(name)
    if name.startswith("nequip.net:"):
        return _load_nequip(name)
    if not importlib.util.find_spec("mace"):
        raise FileNotFoundError(f"there is no file {name}. If it is the name of a MACE, install mace-torch")
    with _letting_e3nn_import(), loading_to_cpu():
        from mace.calculators import foundations_models as published

        loaders: dict[str, Any] = {one: (published.mace_mp, one) for one in published.mace_mp_names if one}
        loaders |= {f"off-{size}": (published.mace_off, size) for size in ("small", "medium", "large")}
        loaders["omol"] = (published.mace_omol, "extra_large")
        loaders |= {one: (published.mace_polar, one) for one in published.polar_model_names}
        loaders["mdp"] = (published.mace_mdp, None)
        if name not in loaders:
            raise FileNotFoundError(f"there is no file {name}, and MACE's published names are {', '.join(loaders)}")
        load, own_name = loaders[name]
        try:
            return load(own_name, device="cpu", return_raw_model=True)
        except RuntimeError as error:
            raise OSError(f"mace-torch could not fetch or open {name}: {error.__cause__ or error}") from error


def _load_nequip(source: str) -> torch.nn.Module:
    from nequip.model.saved_models.load_utils import load_saved_model

    with as_nequip_needs():
        return load_saved_model(source)


def _load_sevennet(source: str) -> torch.nn.Module:
    from sevenn.util import load_checkpoint

    with default_dtype(torch.float32):  # SevenNet's loader fails under any other
        return load_checkpoint(source).build_model()
