"""From a package, a model, a file, a name or a committee of those, to packages and their D3."""

import glob
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from equi_export.dispersion.correction import Dispersion
from equi_export.dispersion.parameters import check_settings, family_defaults
from equi_export.opening.cache import Options, Progress, cached_package
from equi_export.package.loader import Package, load_potential
from equi_export.package.manifest import Manifest, extra_outputs_of, has_energy
from equi_export.potentials.choices import by_atomic_number, check_flags, output_names
from equi_export.potentials.sources import contents_of
from equi_export.structures.eager import EagerModel, Runner


class OpenModel(NamedTuple):
    packages: list[Runner]
    sources: list[Any]  # what each package was opened or exported from
    keys: dict[str, str]  # the places of the extra inputs, if the source is a calculator that names them
    dispersion: Dispersion | None
    # What `run` writes of the extra outputs that all members have, and whether each has a row for each atom.
    outputs: dict[str, bool]

    def check_has_energy(self, user: str) -> None:
        if not all(has_energy(one.manifest) for one in self.packages):
            raise ValueError(f"{user} needs forces, and this model has no energy: it predicts other properties alone")

    def identity(self) -> str:
        """Return what decides the results. A model that is exported again, as on another machine, is still the same."""
        return " ".join(
            one.manifest["checksum"]
            if _is_package(source)
            else f"{one.manifest['source']['sha256']} {one.manifest['head']} {one.manifest['dtype']}"
            for one, source in zip(self.packages, self.sources)
        )


def export_options(
    device: torch.device | str | None = None,
    dtype: torch.dtype | str | None = None,
    head: str | None = None,
    elements: Iterable[int | str] | None = None,
    outputs: Iterable[str] = (),
    tabulate: bool | None = None,
) -> Options:
    """Check the options, and give each one spelling, so that every front finds the same package in the cache."""
    check_flags(tabulate=False if tabulate is None else tabulate)
    name = str(dtype).removeprefix("torch.") if dtype else None
    if name not in (None, "float32", "float64"):
        raise ValueError(f"default_dtype must be float32 or float64, got {dtype!r}")
    try:
        device = device if device == "auto" else torch.device(device) if device else None
    except RuntimeError:
        raise ValueError(f"the device must be cpu, cuda, cuda:N or auto, got {device!r}") from None
    numbers = None if elements is None else sorted(by_atomic_number(elements))
    return Options(device, name, head, numbers, output_names(outputs), None if tabulate is None else bool(tabulate))


def open_model(
    source: Any,
    options: Options,
    dispersion: Mapping[str, Any] | None,
    progress: Progress,
    settings: Mapping[str, Any] | None = None,
) -> OpenModel:
    """`dispersion` has those settings of D3 that the user gave, or is None without it. `settings` are the model's."""
    check_flags(progress=progress is None or callable(progress) or progress)
    if dispersion is not None:
        check_settings(dispersion)
    keys: dict[str, str] = {}
    if (contents := contents_of(source, options.head)) is not None:
        source, keys, options = contents.models, contents.keys, options._replace(head=contents.head)
        settings = {**contents.settings, **(settings or {})}
    given = source if isinstance(source, list | tuple) else [source]
    if not (sources := [member for one in given for member in _members(one)]):
        raise ValueError("the list of models is empty")
    packages = [_package(one, options, progress) for one in sources]
    for one in packages:
        if unused := one.adapter.configure(settings or {}) if isinstance(one, EagerModel) else settings:
            raise ValueError(f"this model has no setting {', '.join(unused)}")
    model = OpenModel(packages, sources, keys, None, _outputs([one.manifest for one in packages], options.outputs))
    if len({has_energy(one.manifest) for one in packages}) > 1:
        model.check_has_energy("a committee with a potential in it")
    if dispersion is None:
        return model
    model.check_has_energy("D3")
    of_d3 = {**family_defaults([one.manifest for one in packages]), **dispersion}
    dtype = getattr(torch, max(one.manifest["dtype"] for one in packages))
    return model._replace(dispersion=Dispersion(of_d3, packages[0].device, dtype))


def _outputs(manifests: Sequence[Manifest], asked: Sequence[str]) -> dict[str, bool]:
    """Descriptors must be asked for, since the cache puts them in every package that can have them."""
    shared = [name for name in extra_outputs_of(manifests[0]) if all(name in extra_outputs_of(x) for x in manifests)]
    return {
        name: name not in manifests[0].get("totals", ()) for name in shared if name != "descriptors" or name in asked
    }


def _members(source: Any) -> list[Any]:
    if isinstance(source, str) and glob.escape(source) != source and not os.path.exists(source):
        if not (names := sorted(glob.glob(os.path.expanduser(source)))):
            raise FileNotFoundError(f"no file matches {source}")
        return list(map(Path, names))
    return [Path(source).expanduser() if isinstance(source, str | os.PathLike) else source]


def _is_package(source: Any) -> bool:
    return isinstance(source, Package) or (isinstance(source, Path) and source.suffix == ".pt2")


def _package(source: Any, options: Options, progress: Progress) -> Runner:
    if options.device == "auto":  # a package runs only on the kind of device that it was built for
        options = options._replace(device="cuda" if torch.cuda.is_available() and not _is_package(source) else None)
    if not _is_package(source):
        return cached_package(source, options, progress)
    package = load_potential(source, options.device)
    manifest = package.manifest
    built = {"head": manifest["head"], "dtype": manifest["dtype"], "tabulate": bool(manifest["tables"])}
    for name, value in built.items():
        if (wanted := getattr(options, name)) not in (None, value):
            raise ValueError(
                f"{package.path} was exported with {name}={value!r}, not {wanted!r}. Give the model itself"
            )
    if options.heat_flux and not manifest.get("heat_flux"):
        raise ValueError(f"{package.path} has no heat flux: export it with heat_flux=True, or give the model itself")
    has_elements = set(options.elements or ()) <= set(manifest["elements"])
    if not has_elements or not set(options.outputs) <= set(extra_outputs_of(manifest)):
        raise ValueError(
            f"{package.path} was exported without some of these elements or outputs. Give the model itself"
        )
    return package
