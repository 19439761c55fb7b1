"""Names for polynomials, since a torch op can take a string but not an object.

A derivative's name is its parent's plus the step taken. A graph that torch cached in another
process therefore finds its backward kernels as soon as the layer itself has been built.
"""

from collections.abc import Sequence

from equi_export.polynomial.form import Polynomial

_POLYNOMIALS: dict[str, Polynomial] = {}


def register(polynomial: Polynomial) -> str:
    _POLYNOMIALS.setdefault(polynomial.digest, polynomial)
    return polynomial.digest


def backward_name(name: str, wanted: Sequence[int], given: Sequence[int]) -> str:
    return f"{name}/backward:{_join(wanted)}:{_join(given)}"


def tangent_name(name: str, given: Sequence[int]) -> str:
    return f"{name}/tangent:{_join(given)}"


def restricted_name(name: str, kept: Sequence[int]) -> str:
    return f"{name}/restricted:{_join(kept)}"


def lookup(name: str) -> Polynomial:
    if name not in _POLYNOMIALS:
        parent, _, step = name.rpartition("/")
        if not parent:
            raise KeyError(f"kernel {name} is unknown in this process: build or load its layer first")
        kind, *lists = step.split(":")
        derive = getattr(lookup(parent), kind)
        _POLYNOMIALS[name] = derive(*([int(i) for i in text.split(",") if i] for text in lists))
    return _POLYNOMIALS[name]


def _join(numbers: Sequence[int]) -> str:
    return ",".join(map(str, numbers))
