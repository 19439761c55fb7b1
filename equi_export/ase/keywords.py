"""The keywords of MACE's and SevenNet's calculators. Each is honoured, refused, or said to have no effect."""

import os
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from equi_export.ase import dispersion
from equi_export.dispersion.parameters import DEFAULTS
from equi_export.potentials.choices import check_flags
from equi_export.potentials.sources import keys_of_charges

_OF_ASE = ("restart", "ignore_bad_restart_file", "label", "atoms", "directory")
_SOURCES = ("model_paths", "model_path", "models", "model")
# These choose how the source computes, and not what.
_IDLE_FLAGS = ("enable_cueq", "enable_oeq", "enable_flash", "fullgraph")
_WITHOUT_EFFECT = (*_IDLE_FLAGS, "compile_mode", "pad_num_atoms", "pad_num_edges", "sevennet_config")
# Any other value of these asks for physics that a package lacks.
_ONLY_VALUES = {
    "energy_units_to_eV": 1.0,
    "length_units_to_A": 1.0,
    "compute_bec": False,
    "external_field": None,
    "eps_infty": None,
}
# What the model must predict, for each of MACE's values of `model_type`.
_MODEL_TYPES = {
    "MACE": ["energy"],
    "DipoleMACE": ["dipole"],
    "EnergyDipoleMACE": ["energy", "dipole"],
    "DipolePolarizabilityMACE": ["dipole", "charges"],
    "PolarMACE": ["energy", "dipole", "fukui_functions"],
}


class Keywords(NamedTuple):
    source: Any
    head: str | None
    keys: dict[str, str]  # the place of each extra input in an Atoms's info or arrays
    dispersion: dict[str, Any]
    with_stress: bool
    of_ase: dict[str, Any]
    settings: dict[str, Any]  # of the model
    model_type: str | None

    def check_model_type(self, properties: Sequence[str]) -> None:
        """The model itself says what it predicts, so `model_type` can only agree with it or not."""
        if self.model_type and (lacking := [one for one in _MODEL_TYPES[self.model_type] if one not in properties]):
            raise ValueError(f"model_type={self.model_type!r} does not fit: the model gives no {' or '.join(lacking)}")


def _either(given: dict[str, Any], name: str, alias: str) -> None:
    """Move the value of `alias` to `name`."""
    if (value := given.pop(alias, None)) is not None:
        if given.get(name) not in (None, value):
            raise TypeError(f"{alias} is another name for {name}, and they differ: {value!r} and {given[name]!r}")
        given[name] = value


def _sort_sevennets(given: dict[str, Any], source: Any, with_dispersion: bool) -> None:
    """Take SevenNet's own keywords out of `given`, and put in ours for them."""
    is_file = isinstance(source, str | os.PathLike)
    kind = str(given.pop("file_type", "checkpoint")).lower()
    if kind not in ("checkpoint", "model_instance") or (kind == "model_instance" and is_file):
        raise ValueError(f"file_type={kind!r} does not fit: give a checkpoint, a name or a model, and leave it out")
    check_flags(compute_atomic_virial=given.get("compute_atomic_virial", False))
    if given.pop("compute_atomic_virial", False):
        raise ValueError(
            "use compute_atomic_stresses=True in the place of compute_atomic_virial. Its `stresses` are in eV/Å³ and "
            "in ASE's order, and its `virials` are in eV. SevenNet's `stresses` are virials, in another order"
        )
    for theirs, ours in dispersion.OF_SEVENNET.items():
        if theirs in given:
            if not with_dispersion:
                raise TypeError(f"{theirs} is a setting of D3: add dispersion=True")
            given[theirs] = dispersion.translated(theirs, given[theirs])
            _either(given, ours, theirs)


def sort_keywords(package: Any, head: str | None, given: dict[str, Any], with_dispersion: bool) -> Keywords:
    given = {**given, "head": head}
    check_flags(**{name: given[name] for name in (*_IDLE_FLAGS, "compute_stress", "compute_bec") if name in given})
    _either(given, "head", "modal")
    _either(given, "dispersion_damping", "damping")
    head = given.pop("head")
    sources = [one for one in (package, *(given.pop(name, None) for name in _SOURCES)) if one is not None]
    if len(sources) != 1:
        raise TypeError(f"Calculator needs one package, model, file or name, or one list of them; got {len(sources)}")
    for name, only in _ONLY_VALUES.items():
        if (value := given.pop(name, only)) is not only and (only is None or value != only):
            raise ValueError(f"Calculator supports only {name}={only!r}, got {value!r}")
    keys = {**(given.pop("info_keys", None) or {}), **(given.pop("arrays_keys", None) or {})}
    keys |= keys_of_charges(given.pop("charges_key")) if "charges_key" in given else {}
    keys |= {"magmom": given.pop("magmom_key")} if "magmom_key" in given else {}
    if (model_type := given.pop("model_type", None)) not in (None, *_MODEL_TYPES):
        raise ValueError(f"model_type must be one of {', '.join(_MODEL_TYPES)}, got {model_type!r}")
    of_model = {"pbc_handling": given.pop("pbc_handling")} if "pbc_handling" in given else {}
    _sort_sevennets(given, sources[0], with_dispersion)
    settings = {name: given.pop(name) for name in DEFAULTS if name in given}
    if settings and not with_dispersion:
        warnings.warn(f"without dispersion=True, {', '.join(settings)} has no effect", stacklevel=3)
    if idle := [name for name in _WITHOUT_EFFECT if given.pop(name, None)]:
        warnings.warn(f"{', '.join(idle)} has no effect: a package is compiled, with its own kernels", stacklevel=3)
    with_stress = given.pop("compute_stress", True)
    of_ase = {name: given.pop(name) for name in _OF_ASE if name in given}
    if given:
        raise TypeError(f"Calculator has no keyword {', '.join(given)}")
    return Keywords(sources[0], head, keys, settings, with_stress, of_ase, of_model, model_type)
