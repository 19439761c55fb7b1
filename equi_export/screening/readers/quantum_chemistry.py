"""The charge and the multiplicity in the files of electronic structure programs, which ASE's readers pass over."""

import re
from collections.abc import Iterable
from typing import Any

from equi_export.screening.readers.values import number_or_text

# In a Gaussian input they follow the route, the title and a blank line after each.
_GAUSSIAN_SECTIONS = r"\A\s*(?:.+\n)+\n+(?:.+\n)+\n+"
# For each of ASE's formats, what comes just before each number.
_BEFORE = {
    "gaussian-in": {"charge": _GAUSSIAN_SECTIONS, "multiplicity": rf"{_GAUSSIAN_SECTIONS}[-+]?\d+[ \t,]+"},
    "gaussian-out": {
        "charge": r"^Charge =(?=[-\d ]+Multiplicity =[\d ]+$)",
        "multiplicity": r"Multiplicity =(?=[\d ]+$)",
    },
    "orca-output": {"charge": r"^Total Charge +Charge +\.+", "multiplicity": r"^Multiplicity +Mult +\.+"},
    "nwchem-in": {"charge": r"^charge ", "multiplicity": r"^mult ", "unpaired_electrons": r"^nopen "},
    "nwchem-out": {
        "charge": r"^Charge +[:=]",
        "multiplicity": r"^Spin multiplicity *:",
        "unpaired_electrons": r"^open shells +=",
    },
    "gamess-us-out": {"charge": r"^CHARGE OF MOLECULE +=", "multiplicity": r"^SPIN MULTIPLICITY +="},
    "cp2k-restart": {"charge": r"^CHARGE ", "multiplicity": r"^MULTIPLICITY (?! *0)"},
    "espresso-in": {
        "charge": r"^[^!\n]*\btot_charge *=",
        "unpaired_electrons": r"^[^!\n]*\btot_magnetization *=(?! *-)",
    },
    "turbomole": {"charge": r"^\$(?:eht.*charge=|chrg)", "unpaired_electrons": r"^\$(?:eht.*unpaired=|spin)"},
    "cjson": {"charge": r'"totalCharge" *:', "multiplicity": r'"totalSpinMultiplicity" *:'},
}


def stated_charge_and_spin(kind: str, lines: Iterable[str]) -> dict[str, Any]:
    """Labels for the file's frames. Where its jobs differ, a label lists the values, which no model takes."""
    text = "\n".join(map(str.strip, lines)) if kind in _BEFORE else ""
    labels = {}
    for key, before in _BEFORE.get(kind, {}).items():
        found = re.findall(rf"{before} *([-+]?\d+\.?\d*)", text, re.MULTILINE | re.IGNORECASE)
        if values := list(dict.fromkeys(number_or_text(key, number) for number in found)):
            labels[key] = values[0] if len(values) == 1 else values
    return labels
