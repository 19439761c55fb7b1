"""A potential's extra inputs, from the `info` and `arrays` of an ASE structure."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from ase import Atoms

from equi_export.package.extra_inputs import Input, extra_inputs_of
from equi_export.package.manifest import Manifest
from equi_export.structures.charge_and_spin import quantity_of


def extras_of(atoms: Atoms, manifest: Manifest, keys: Mapping[str, str]) -> list[np.ndarray]:
    """Return checked values with a row for each atom. `keys` names the inputs that are not in their usual places."""
    return [_values(atoms, one, keys.get(one.name)).astype(manifest["dtype"]) for one in extra_inputs_of(manifest)]


def _values(atoms: Atoms, extra: Input, key: str | None) -> np.ndarray:
    if extra.is_geometry:
        periodic_vectors = (atoms.cell.array * atoms.pbc[:, None]).ravel()
        return atoms.positions if extra.per_atom else np.broadcast_to(periodic_vectors, (len(atoms), 9))
    place, store = ("arrays", atoms.arrays) if extra.per_atom else ("info", atoms.info)
    names = [key] if key else list(filter(None, [extra.key, extra.name]))
    shape = (len(atoms), *extra.row_shape)
    given: dict[str, Any] = {name: store[name] for name in names if store.get(name) is not None}
    if (quantity := quantity_of(extra)) and not (key and given):
        given = quantity.stated(atoms, given, names[0], strictly=bool(key), default=extra.default)
    found = {}
    for name, value in given.items():
        try:
            found[name] = np.asarray(value, dtype=np.float64).reshape(shape if extra.per_atom else shape[1:])
        except (TypeError, ValueError):
            wanted = f"{extra.width} numbers" if extra.width else "a number"
            raise ValueError(f"atoms.{place}[{name!r}] must be {wanted}" + " for each atom" * extra.per_atom) from None
    if not found and extra.default is None:
        raise ValueError(f"the model needs {extra.name}, and atoms.{place} has no {' or '.join(map(repr, names))}")
    values, *others = found.values() or [np.array(extra.default)]
    extra.check(torch.tensor(values, device="cpu"))
    if not all(np.array_equal(values, other) for other in others):
        raise ValueError(f"atoms.{place} has both {' and '.join(map(repr, found))}, and they differ")
    return np.broadcast_to(values, shape)
