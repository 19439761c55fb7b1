"""From what a user gives to the calculator, to a package for each model in it."""

import glob
import os
from pathlib import Path
from typing import Any

from equi_export.ase.cache import Options, Progress, cached_package
from equi_export.package.loader import Package, load_potential
from equi_export.package.manifest import extra_outputs_of
from equi_export.potentials.sources import contents_of


def open_packages(source: Any, options: Options, progress: Progress) -> tuple[list[Package], dict[str, str]]:
    """Also returns the places of the extra inputs, if `source` is another library's calculator that names them."""
    keys: dict[str, str] = {}
    if (contents := contents_of(source, options.head)) is not None:
        source, keys, options = contents.models, contents.keys, options._replace(head=contents.head)
    if isinstance(source, str) and glob.escape(source) != source and not os.path.exists(source):
        pattern, source = source, sorted(glob.glob(os.path.expanduser(source)))
        if not source:
            raise FileNotFoundError(f"no file matches {pattern}")
    members = list(source) if isinstance(source, list | tuple) else [source]
    if not members:
        raise ValueError("the list of models is empty")
    return [_package(member, options, progress) for member in members], keys


def _package(source: Any, options: Options, progress: Progress) -> Package:
    if isinstance(source, str | os.PathLike):
        source = Path(source).expanduser()
    if not isinstance(source, Package) and not (isinstance(source, Path) and source.suffix == ".pt2"):
        return cached_package(source, options, progress)
    package = load_potential(source, options.device)
    manifest = package.manifest
    built = {"head": manifest["head"], "dtype": manifest["dtype"], "tabulate": bool(manifest["tables"])}
    for name, value in built.items():
        if (wanted := getattr(options, name)) not in (None, value):
            raise ValueError(
                f"{package.path} was exported with {name}={value!r}, not {wanted!r}. Give the model itself"
            )
    has_elements = set(options.elements or ()) <= set(manifest["elements"])
    if not has_elements or not set(options.outputs) <= set(extra_outputs_of(manifest)):
        raise ValueError(
            f"{package.path} was exported without some of these elements or outputs. Give the model itself"
        )
    return package
