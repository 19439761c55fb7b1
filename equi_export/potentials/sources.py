"""The things that users have in the place of a model: a file, a published name, or a calculator."""

import os
from pathlib import Path
from typing import Any, NamedTuple

from equi_export.potentials.model_files import load_model


class Contents(NamedTuple):
    """What decides the results of another library's ASE calculator."""

    models: list[Any]
    head: str | None
    keys: dict[str, str]  # where each extra input is among an Atoms's info or arrays
    settings: dict[str, Any]  # of the model, such as how it sums its electrostatics


def keys_of_charges(key: str) -> dict[str, str]:
    """Return the inputs that MACE's `charges_key` is the place of: an embedding's, and those of a dipole model."""
    return {"charges": key, "fixed_charges": key}


def contents_of(calculator: Any, head: str | None) -> Contents | None:
    """Return None if `calculator` is not an ASE calculator. `head` is the one that the user has named, if any."""
    if not hasattr(calculator, "get_potential_energy"):
        return None
    kind = type(calculator)
    owner = next(one for one in kind.__mro__ if "calculate" in vars(one)).__name__
    if owner in ("MACECalculator", "MagneticMACECalculator"):
        if (calculator.energy_units_to_eV, calculator.length_units_to_A) != (1, 1):
            raise ValueError("this calculator converts its model's units, and a package works in eV and Å alone")
        if getattr(calculator, "external_field", None) is not None or getattr(calculator, "compute_bec", False):
            raise ValueError("this calculator has external_field or compute_bec, and equi_export has neither")
        keys = {**calculator.info_keys, **calculator.arrays_keys}
        keys |= keys_of_charges(calculator.charges_key) if calculator.charges_key != "Qs" else {}
        keys |= {"magmom": calculator.magmom_key} if hasattr(calculator, "magmom_key") else {}
        way = getattr(calculator.models[0], "pbc_handling", None)
        found = Contents(calculator.models, calculator.head, keys, {"pbc_handling": way} if way else {})
    elif owner == "SevenNetCalculator":
        found = Contents([calculator.model], calculator.modal, {}, {})
    else:
        raise TypeError(
            f"only the model of a MACECalculator or a SevenNetCalculator can be exported, not that of a "
            f"{kind.__name__}. For D3, give the model and dispersion=True to equi_export.ase.Calculator."
        )
    if head is not None and head != found.head:
        raise ValueError(f"the calculator uses the head {found.head!r}, and `head` is {head!r}")
    return found


def model_of(source: Any, head: str | None) -> tuple[Any, str | None]:
    """Return the one model that `source` stands for, and its head."""
    if isinstance(source, str | os.PathLike):
        return load_model(Path(source).expanduser()), head
    if (contents := contents_of(source, head)) is None:
        return source, head
    if len(contents.models) > 1:
        raise ValueError("a package holds one model: export each of the committee's, or give it to Calculator")
    return contents.models[0], contents.head
