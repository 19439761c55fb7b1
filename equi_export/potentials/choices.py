"""The `head` and `elements` arguments of an export."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence

SYMBOLS = """X H He Li Be B C N O F Ne Na Mg Al Si P S Cl Ar K Ca Sc Ti V Cr Mn Fe Co Ni Cu Zn Ga Ge As Se Br Kr
Rb Sr Y Zr Nb Mo Tc Ru Rh Pd Ag Cd In Sn Sb Te I Xe Cs Ba La Ce Pr Nd Pm Sm Eu Gd Tb Dy Ho Er Tm Yb Lu Hf Ta W
Re Os Ir Pt Au Hg Tl Pb Bi Po At Rn Fr Ra Ac Th Pa U Np Pu Am Cm Bk Cf Es Fm Md No Lr Rf Db Sg Bh Hs Mt Ds Rg
Cn Nh Fl Mc Lv Ts Og""".split()  # noqa: SIM905


def choose_head(heads: Sequence[str], head: str | None) -> str | None:
    if head is None and len(heads) < 2:
        return heads[0] if heads else None
    if not heads:
        raise ValueError(f"the model has no heads, so it has none called {head!r}")
    if head not in heads:
        problem = "the model has several heads" if head is None else f"the model has no head {head!r}"
        raise ValueError(f"{problem}: choose one of {', '.join(heads)} with `head`")
    return head


def atomic_number(element: int | str) -> int:
    if not isinstance(element, str):
        return operator.index(element)
    if element.strip().isdigit():
        return int(element)
    if (symbol := element.strip().capitalize()) not in SYMBOLS:
        raise ValueError(f"{element!r} is not a chemical symbol")
    return SYMBOLS.index(symbol)


def choose_elements(known: Sequence[int], elements: Iterable[int | str] | None) -> list[int]:
    if elements is None:
        return sorted(known)
    if isinstance(elements, str):
        raise TypeError(f"elements must be a list such as ['H', 'O'], got the string {elements!r}")
    chosen = {atomic_number(element): element for element in elements}
    if not chosen:
        raise ValueError("elements is empty: pass None to keep them all")
    if missing := [str(element) for number, element in chosen.items() if number not in known]:
        raise ValueError(f"the model lacks {', '.join(missing)}; it has {' '.join(SYMBOLS[z] for z in known)}")
    return sorted(chosen)
