"""The flags of an export, and its `head`, `elements` and `outputs`."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from equi_export.package.elements import atomic_number, symbols_of


def check_flags(**flags: Any) -> None:
    """Refuse a flag that is no bool. Python would take "False", as a config file gives it, to be true."""
    for name, value in flags.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(f"{name} must be True or False, got {value!r}")


def choose_head(heads: Sequence[str], head: str | None) -> str | None:
    if head is None and len(heads) < 2:
        return heads[0] if heads else None
    head = head or next((name for name in heads if name.lower() == "default"), None)  # as MACE's calculator does
    if not heads:
        raise ValueError(f"the model has no heads, so it has none called {head!r}")
    if head not in heads:
        problem = "the model has several heads" if head is None else f"the model has no head {head!r}"
        raise ValueError(f"{problem}: choose one of {', '.join(heads)} with `head`")
    return head


def choose_elements(known: Sequence[int], elements: Iterable[int | str] | None) -> list[int]:
    if elements is None:
        return sorted(known)
    chosen = by_atomic_number(elements)
    if missing := [str(element) for number, element in chosen.items() if number not in known]:
        raise ValueError(f"the model lacks {', '.join(missing)}; it has {symbols_of(known)}")
    return sorted(chosen)


def by_atomic_number(elements: Iterable[int | str]) -> dict[int, int | str]:
    if isinstance(elements, str):
        raise TypeError(f"elements must be a list such as ['H', 'O'], got the string {elements!r}")
    if not (chosen := {atomic_number(element): element for element in elements}):
        raise ValueError("elements is empty: pass None to keep them all")
    return chosen


def output_names(outputs: Iterable[str]) -> list[str]:
    if isinstance(outputs, str):
        raise TypeError(f"outputs must be a list such as ['descriptors'], got the string {outputs!r}")
    return list(dict.fromkeys(outputs))


def choose_outputs(known: Sequence[str], outputs: Iterable[str]) -> list[str]:
    chosen = output_names(outputs)
    if missing := [name for name in chosen if name not in known]:
        raise ValueError(
            f"the model has no output {', '.join(missing)}; its extra ones are: {', '.join(known) or 'none'}"
        )
    return chosen
