"""The keywords for D3 of MACE's and SevenNet's calculators. Stored pickles look for `Dispersion` in this module."""

from typing import Any

from ase import units

from equi_export.dispersion.correction import Dispersion
from equi_export.structures.limits import check_distance

__all__ = ["OF_SEVENNET", "Dispersion", "translated"]

# Our name for each keyword of `SevenNetD3Calculator`.
OF_SEVENNET = {
    "damping_type": "dispersion_damping",
    "functional_name": "dispersion_xc",
    "vdw_cutoff": "dispersion_cutoff",
    "cn_cutoff": "dispersion_coord_cutoff",
}


def translated(name: str, value: Any) -> Any:
    """Return the value of one of SevenNet's keywords as ours takes it."""
    if name.endswith("cutoff"):
        check_distance(name, value)
        return value**0.5 * units.Bohr  # SevenNet's are squares, in Bohr²
    return str(value).lower().removeprefix("damp_")
