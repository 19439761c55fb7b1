"""An atom's element from its name, where CA is a carbon of an amino acid, or a calcium ion."""

import itertools
import re
from collections.abc import Sequence

import numpy as np
from ase import Atoms
from ase.data import atomic_masses, atomic_names, atomic_numbers
from ase.geometry import find_mic

DEUTERIUM_MASS = 2.014
_SYMBOLS = {symbol for symbol, number in atomic_numbers.items() if 0 < number <= 98}
_SPELLED_OUT = {name.upper(): symbol for name, symbol in zip(atomic_names, atomic_numbers) if name}
_CHARMM_IONS = {"LIT": "Li", "SOD": "Na", "POT": "K", "RUB": "Rb", "CES": "Cs", "CAL": "Ca", "BAR": "Ba", "CAD": "Cd"}
# The elements after whose symbol a force field puts more letters, as in OW and HB2.
_ORGANIC = "HCNOSPF"
# Amino acids with their protonation states and end forms, their caps, and nucleotides.
_ORGANIC_RESIDUE = re.compile(
    "[NC]?(ALA|ARG|AS[NPH]|CY[SXM]|GL[NUYH]|HI[SDEP]|HS[DEP]|ILE|LEU|LY[SN]|MET|PHE|PRO|SER|THR|TRP|TYR|VAL)[ABDEH12]?"
    "|ACE|NME|NH2|[DR]?[ACGTU][35N]?|ADE|CYT|GUA|THY|URA|A[MDT]P|G[DT]P"
)
_WATER = re.compile("HOH|SOL|WAT|TIP[345]P?|SPCE?")
# In Å. No element with a symbol of two letters, other than chlorine and bromine, has a bond as short as this.
_SHORT_BOND = 1.42
# Up to here, a single bond between two carbons is as likely as any bond of such an element.
_CARBON_BOND = 1.6


def set_elements(
    atoms: Atoms, names: Sequence[str], stated: Sequence[str] = (), likely: Sequence[str] = (), advice: str = ""
) -> None:
    """Give `atoms` their elements, or raise ValueError with the first atom that leaves a doubt, and `advice`.

    `stated` has the symbol that the file gives each atom, and `likely` the one that the name's place suggests.
    Either may be "" for an atom. The arrays `residuenames` and `residuenumbers` are used if they are there.
    """
    residues = atoms.arrays.get("residuenames", np.full(len(atoms), "")).tolist()
    runs = itertools.groupby(zip(residues, atoms.arrays.get("residuenumbers", np.zeros(len(atoms))).tolist()))
    sizes = [len(list(run)) for _, run in runs]
    symbols = []
    for i, (name, residue, size) in enumerate(zip(names, residues, np.repeat(sizes, sizes))):
        given = stated[i].capitalize() if stated else ""
        choices = [given] if given else _choices(name, residue.upper(), is_alone=size == 1)
        if len(choices) == 2:
            if (nearest := _nearest_distance(atoms, i)) < _SHORT_BOND:
                choices = choices[:1]
            elif nearest > _CARBON_BOND and likely and likely[i] == choices[1]:
                choices = choices[1:]
        if len(choices) != 1 or choices[0] not in (*atomic_numbers, "D"):
            where = f"atom {i + 1}" + f" in the residue {residue}" * bool(residue)
            if len(choices) == 2:
                raise ValueError(f"{name!r} ({where}) may be {' or '.join(choices)}: {advice}")
            raise ValueError(f"{given or name!r} is not an element ({where})")
        symbols.append(choices[0])
    atoms.numbers = [atomic_numbers.get(symbol, 1) for symbol in symbols]
    if "D" in symbols:
        atoms.set_masses(np.where(np.array(symbols) == "D", DEUTERIUM_MASS, atomic_masses[atoms.numbers]))


def _choices(name: str, residue: str, is_alone: bool) -> list[str]:
    """The elements that the name may stand for, the one with the shorter symbol first."""
    letters = match[1] if (match := re.match(r"\d*([A-Za-z]+)", name)) else "?"
    upper, one, two = letters.upper(), letters[0].upper(), letters[:2].capitalize()
    if letters in _SYMBOLS or upper == "D":
        return [letters.capitalize()]
    if upper in _SPELLED_OUT:
        return [_SPELLED_OUT[upper]]
    if upper in _CHARMM_IONS and (residue in ("", "ION", upper)):
        return [_CHARMM_IONS[upper]]
    if two in ("Cl", "Br", "Si") or name.upper() in ("FE", "SE"):
        return [two]
    if _ORGANIC_RESIDUE.fullmatch(residue) or (one in "OH" and _WATER.fullmatch(residue)):
        return [one] if one in _ORGANIC else []
    is_ion = is_alone and (residue == "ION" or residue.startswith(upper))
    if upper.capitalize() in _SYMBOLS and (is_ion or one not in _SYMBOLS or len(letters) == 1):
        return [upper.capitalize()]
    if two in _SYMBOLS:
        return [one, two] if one in _SYMBOLS else []
    return [one] if one in _ORGANIC else []


def _nearest_distance(atoms: Atoms, index: int) -> float:
    vectors = np.delete(atoms.positions, index, 0) - atoms.positions[index]
    nearest = np.linalg.norm(vectors, axis=1).min(initial=np.inf)
    if nearest >= _SHORT_BOND and atoms.pbc.any() and len(vectors):  # the bond may cross the cell's boundary
        return find_mic(vectors, atoms.cell, atoms.pbc)[1].min()
    return nearest
