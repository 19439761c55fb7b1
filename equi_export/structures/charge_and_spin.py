"""The many ways in which a structure states its total charge and its spin multiplicity.

A certain statement, such as charge=-1, is used. A doubtful one, such as q=-1, is an error that names its key:
ignoring it could turn an ion into a neutral molecule.
"""

import functools
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from ase import Atoms

from equi_export.package.extra_inputs import Input

# How far from a whole number a sum of rounded per-atom values may be.
_ROUNDING = 0.05
# Keys of the spin whose value is 0 for a singlet.
_COUNTED_FROM_ZERO = ("s", "2s", "radical_electrons")


@dataclass(frozen=True, eq=False)
class Quantity:
    """The charge or the multiplicity. Its patterns are for keys in lower case, with `_` between their words."""

    name: str
    usual: int
    # The keys that have one meaning, each with what is added to its value.
    certain: Mapping[str, int]
    # The last word of a key that may state it, in a convention that we cannot know.
    doubtful: str
    # In free text: after its name, or in a comment such as "-1 2", as a quantum chemistry input has them.
    in_text: str
    # What the atoms' own charges or moments add up to: the key, the value, and whether that is certain.
    of_atoms: Callable[[Atoms], tuple[str, float, bool] | None]

    def stated(
        self, atoms: Atoms, given: Mapping[str, Any], key: str, strictly: bool, default: float | None
    ) -> dict[str, Any]:
        """Return each certain statement of the quantity, by its key. Raises ValueError if all are doubtful.

        Args:
            atoms: The structure.
            given: What `atoms.info` has under the model's own keys, which is always certain.
            key: The key that an error tells the user to set.
            strictly: The user chose `key`, so any other statement is doubtful.
            default: The model's. If it is not the usual value, the model counts in another way, and the same holds.
        """
        if flags := [name for name, value in given.items() if isinstance(value, (bool, np.bool_))]:
            raise ValueError(f"atoms.info[{flags[0]!r}] must be a number")
        trusted = not strictly and default == self.usual
        found = dict(given)
        for name, number in self.under_certain_keys(atoms) if trusted else ():
            found.setdefault(name, number)
        if found:
            return found
        for name, value, certain in self.statements(atoms):
            if certain and trusted:
                return {name: value}
            if value != self.usual:
                raise ValueError(f"its {name} may state the {self.name}: give that as atoms.info[{key!r}], or {key}=")
        return {}

    def under_certain_keys(self, atoms: Atoms) -> Iterator[tuple[str, float]]:
        for key, value in atoms.info.items():
            if (offset := self.certain.get(_spelling(key))) is not None and (number := _number(value)) is not None:
                yield key, number + offset

    def statements(self, atoms: Atoms) -> Iterator[tuple[str, float | None, bool]]:
        """Each place that may state it, its value (None if that is no number), and whether that is certain."""
        for key, value in _flattened(atoms.info):
            number, spelling = _number(value), _spelling(key)
            if spelling in self.certain:
                yield f"{key}={value}", None if number is None else number + self.certain[spelling], False
            elif number is not None and number.is_integer() and re.search(rf"(^|_)({self.doubtful})$", spelling):
                yield f"{key}={value}", self.usual + number if spelling in _COUNTED_FROM_ZERO else number, False
            elif isinstance(value, str) and (match := re.search(self.in_text, value, re.IGNORECASE)):
                yield f"{key} {value!r}", float(match[1] or match[2]), False
        if of_atoms := self.of_atoms(atoms):
            yield of_atoms

    def is_unusual(self, atoms: Atoms) -> bool:
        """Whether a key that has one meaning makes this an ion, or not a singlet."""
        return any(value not in (0, self.usual) for _, value in self.under_certain_keys(atoms))


def _charge_of_atoms(atoms: Atoms) -> tuple[str, float, bool] | None:
    """ASE's calculators take the sum of `initial_charges` for the charge. `charges` may be populations."""
    for key in ("initial_charges", "charges"):
        if (total := _sum(atoms.arrays.get(key))) and abs(total) > (_ROUNDING if key == "initial_charges" else 0.5):
            certain = key == "initial_charges" and abs(total - round(total)) <= _ROUNDING
            return f"{key}, whose sum is {total:g},", round(total) if certain else total, certain
    return None


def _multiplicity_of_atoms(atoms: Atoms) -> tuple[str, float, bool] | None:
    """A molecule's moments count its unpaired electrons. A crystal's do not, nor do those of another charge state."""
    if atoms.pbc.any():
        return None
    labels = {**atoms.arrays, **atoms.info}
    key = next((key for key in ("magmom", "magmoms", "initial_magmoms") if key in labels), None)
    if key is None or not (total := _sum(labels[key])) or abs(total - round(total)) > _ROUNDING:
        return None
    charges = [value for _, value in CHARGE.under_certain_keys(atoms)] or [_sum(atoms.get_initial_charges())]
    unpaired = abs(round(total))
    return None if (atoms.numbers.sum() - np.rint(charges[0]) - unpaired) % 2 else (key, unpaired + 1, True)


CHARGE = Quantity(
    "total charge",
    0,
    dict.fromkeys(("charge", "total_charge", "tot_charge", "net_charge", "formal_charge", "molecular_charge"), 0),
    "charge|chrg|chg|^q",
    r"\b(?:charge|chrg)[\s:=]+([-+]?\d+)|^([-+]?\d)[\s,]+[1-9]$",
    _charge_of_atoms,
)
SPIN = Quantity(
    "spin multiplicity",
    1,
    dict.fromkeys(("spin", "total_spin", "multiplicity", "spin_multiplicity", "molecular_multiplicity", "mult"), 0)
    | dict.fromkeys(("uhf", "unpaired", "unpaired_electrons", "n_unpaired", "num_unpaired_electrons"), 1),
    "spin|multiplicity|mult|^2?s|radical_electrons",
    r"\b(?:spin|multiplicity|mult)[\s:=]+(\d+)|^[-+]?\d[\s,]+([1-9])$",
    _multiplicity_of_atoms,
)


def quantity_of(extra: Input) -> Quantity | None:
    """Which of the two a model's input is, if either."""
    if extra.per_atom or extra.width:
        return None
    names = {extra.name, extra.key}
    return CHARGE if names & {"charge", "total_charge"} else SPIN if names & {"spin", "total_spin"} else None


@functools.lru_cache(maxsize=1024)
def _spelling(key: Any) -> str:
    return re.sub(r"[\W_]+", "_", str(key).lower()).strip("_")


def _flattened(labels: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in labels.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        elif value is not None:
            yield f"{prefix}{key}", value


def _number(value: Any) -> float | None:
    try:
        return None if isinstance(value, (bool, np.bool_)) or np.ndim(value) else float(value)
    except (TypeError, ValueError):
        return None


def _sum(values: Any) -> float:
    """0 unless these are plain finite numbers."""
    array = np.asarray(values)
    return float(array.sum()) if array.ndim < 2 and array.dtype.kind in "fi" and np.isfinite(array).all() else 0.0
