"""Chemical symbols and atomic numbers."""

import operator
from collections.abc import Iterable

SYMBOLS = """X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W
Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg
Cn Nh Fl Mc Lv Ts Og""".split()  # noqa: SIM905


def atomic_number(element: int | str) -> int:
    if not isinstance(element, str):
        return operator.index(element)
    if element.strip().isdigit():
        return int(element)
    if (symbol := element.strip().capitalize()) not in SYMBOLS:
        raise ValueError(f"{element!r} is not a chemical symbol")
    return SYMBOLS.index(symbol)


def symbols_of(numbers: Iterable[int]) -> str:
    return " ".join(SYMBOLS[number] if 0 <= number < len(SYMBOLS) else f"element {number}" for number in numbers)
