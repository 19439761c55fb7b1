"""D3's settings, and its tables as torch-dftd ships them. The tables are in Bohr and Hartree."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from ase import units
from torch import Tensor

from equi_export.package.manifest import Manifest
from equi_export.structures.limits import check_distance

DAMPINGS = ("bj", "bjm", "zero", "zerom")
HEAVIEST = 94
# The units of Grimme's program, in Å and eV. They differ from ASE's in the eighth digit.
BOHR, HARTREE = 0.52917726, 27.21138505

# Those of `mace_mp`, in Å.
DEFAULTS: dict[str, Any] = {
    "dispersion_damping": "bj",
    "dispersion_xc": "pbe",
    "dispersion_cutoff": 40 * units.Bohr,
    "dispersion_coord_cutoff": 40 * units.Bohr,
}
# That of `SevenNetD3Calculator`, whose other defaults are the same.
_SEVENNET_CUTOFF = 9000**0.5 * units.Bohr


class Tables(NamedTuple):
    """Their first axis, and the second of those that belong to a pair, is the atomic number."""

    covalent_radii: Tensor
    coordinations: Tensor  # of each element's five reference compounds, or a huge one, of no weight, where it has fewer
    c6: Tensor  # between two elements' reference compounds, times the functional's s6
    of_pairs: Tensor  # the weight of the term in r⁻⁸ against that in r⁻⁶, and then the damping's values


def family_defaults(manifests: list[Manifest]) -> dict[str, Any]:
    is_sevennet = all(one.get("source", {"name": ""})["name"].startswith("sevenn.") for one in manifests)
    return DEFAULTS | ({"dispersion_cutoff": _SEVENNET_CUTOFF} if is_sevennet else {})


def check_settings(settings: Mapping[str, Any]) -> None:
    """Refuse bad settings before a model is exported. Those that are absent have good defaults."""
    if unknown := settings.keys() - DEFAULTS.keys():
        raise TypeError(f"there is no keyword {', '.join(sorted(unknown))}")
    for name in settings.keys() & {"dispersion_cutoff", "dispersion_coord_cutoff"}:
        check_distance(name, settings[name])
    damping, xc, *_ = {**DEFAULTS, **settings}.values()
    functional(damping, xc)


def functional(damping: str, xc: str) -> dict[str, float]:
    """Return the parameters that were fitted to a functional, under the names of Grimme's program."""
    try:
        from torch_dftd.dftd3_xc_params import get_dftd3_default_params
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("D3 takes its parameters from torch-dftd: pip install torch-dftd") from error
    if damping not in DAMPINGS:
        raise ValueError(f"D3's damping must be one of {', '.join(DAMPINGS)}, got {damping!r}")
    try:
        return get_dftd3_default_params(damping, xc)
    except ValueError:
        raise ValueError(
            f"torch-dftd has no D3 parameters for the functional {xc!r} with the damping {damping!r}. "
            "Its names are in lower case, such as pbe, pbe0, b3-lyp and r2scan"
        ) from None


@functools.cache
def tables(damping: str, xc: str, device: torch.device) -> Tables:
    from torch_dftd.nn.dftd3_module import DFTD3Module

    fitted = functional(damping, xc)
    s6, s8, first, second = (fitted[name] for name in ("s6", "s18", "rs6", "rs18"))
    shipped: Any = DFTD3Module(fitted, dtype=torch.float64).to(device)
    c8_over_c6, radii = 3 * torch.outer(shipped.r2r4, shipped.r2r4), shipped.r0ab
    if damping.startswith("bj"):
        of_damping = [(first * c8_over_c6.sqrt() + second) ** power for power in (6, 8)]
    elif damping == "zerom":
        of_damping = [1 / (first * radii), 1 / radii, second * radii]
    else:
        of_damping = [1 / (first * radii), 1 / (second * radii), 0 * radii]
    of_pairs = torch.stack([s8 / s6 * c8_over_c6, *of_damping], 2)
    # The table repeats an element's coordinations for each partner, so a pair's weights are products of two atoms'.
    coordinations = shipped.c6ab[:, 1, :, 0, 1]
    coordinations = coordinations.masked_fill(coordinations < 0, 1e100)
    return Tables(shipped.rcov, coordinations, s6 * shipped.c6ab[..., 0].clamp(min=0), of_pairs)
