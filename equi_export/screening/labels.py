"""What a frame carries besides its atoms: identifiers, earlier labels, and where it came from."""

import functools
import itertools
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms
from ase.constraints import dict2constraint
from ase.outputs import all_outputs
from ase.spacegroup import Spacegroup

from equi_export.screening.readers.text import check_decoded

RESULTS_PER_ATOM = ("energies", "forces", "charges")
_SPREADS = ("energy_var", "stress_var")
# Names that this run's results, a frame's origin or an output format take for themselves.
_TAKEN = frozenset(
    (
        *("energy", "free_energy", "stress", "energies", "forces", "calculator", "calculator_parameters"),
        *("source_file", "source_index", "source_row", "source_unique_id", "written_by"),
        *(*_SPREADS, "forces_var", "relax_steps", "relax_converged", "relax_error"),
        *("Lattice", "Properties", "pbc", "species", "pos"),
    )
)
_PER_ATOM = {name for name, output in all_outputs.items() if getattr(output, "shapespec", ())[:1] == ("natoms",)}
# Lists the per-atom arrays that a format has no place for, and that are therefore kept among the other labels.
PER_ATOM_KEYS = "per_atom_keys"
# Holds the constraints that extended XYZ has no column for.
CONSTRAINTS = "ase_constraints"


class Labelled(NamedTuple):
    atoms: Atoms
    results: dict[str, Any]


def labelled(atoms: Atoms, results: dict[str, Any], outputs: Mapping[str, bool], **labels: Any) -> Labelled:
    """Make labels of variances and of extra outputs, since ASE's formats hold only the results that ASE knows.

    `outputs` says of each extra output whether it has a row for each atom.
    """
    has_rows = {**dict.fromkeys(_SPREADS, False), "forces_var": True, **outputs}
    has_rows |= {"dipole_var": outputs["dipole"]} if "dipole" in outputs else {}
    further = {name: results[name] for name in has_rows if name in results}
    _make_room(atoms, further.keys() - _TAKEN)
    shapes = {"dipole": (False, (3,)), "charges": (True, (len(atoms),))}
    further = {name: x for name, x in further.items() if shapes.get(name) != (has_rows[name], np.shape(x))}
    labels |= {name: _plain(x) for name, x in further.items() if not has_rows[name]}
    atoms.info = {**labels, **atoms.info}  # `holds_only_results` expects the frame's origin to come last
    atoms.arrays.update({name: x for name, x in further.items() if has_rows[name]})
    return Labelled(atoms, {name: x for name, x in results.items() if name in all_outputs and name not in further})


def _make_room(atoms: Atoms, names: Collection[str]) -> None:
    """Rename the labels that these results would overwrite. That has to wait until the model has read its inputs."""
    if clashing := [name for name in names if name in atoms.info or name in atoms.arrays]:
        present = {*atoms.info, *atoms.arrays}
        prefixes = list(itertools.islice(_prefixes(), len(present) + 1))
        # The labels of an earlier run get the prefix that its origin has just got.
        latest = max((n for n, prefix in enumerate(prefixes) if f"{prefix}source_file" in present), default=0)
        new = {name: next(one + name for one in prefixes[latest:] if one + name not in present) for name in clashing}
        atoms.info, atoms.arrays = ({new.get(k, k): x for k, x in old.items()} for old in (atoms.info, atoms.arrays))


def _prefixes() -> Iterator[str]:
    return (f"input{n if n > 1 else ''}_" for n in itertools.count(1))


def keep_labels(atoms: Atoms, origin: Mapping[str, Any]) -> None:
    """Move earlier results into `info` and `arrays`, out of the way of new ones, and add `origin`.

    The first labels that a frame had become `input_energy` and so on, the next `input2_energy`.
    """
    for name in atoms.info.pop(PER_ATOM_KEYS, ()):
        if name in atoms.info and len(atoms.info[name]) == len(atoms):
            atoms.arrays[name] = np.asarray(atoms.info.pop(name))
    if CONSTRAINTS in atoms.info:
        atoms.constraints += map(dict2constraint, atoms.info.pop(CONSTRAINTS))
    for name, value in getattr(atoms.calc, "results", {}).items():
        store = atoms.arrays if name in _PER_ATOM else atoms.info
        store[f"calculator_{name}" if name in store else name] = value
    atoms.calc = None
    new_names = _new_names((*atoms.info, *atoms.arrays))
    atoms.arrays = {new_names[name]: array for name, array in atoms.arrays.items()}
    atoms.info = {**{new_names[name]: _plain(value) for name, value in atoms.info.items()}, **origin}


def labels_with_arrays(atoms: Atoms, arrays: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """`atoms.info` with these per-atom arrays in it, listed so that a later run makes them arrays again."""
    if not arrays:
        return atoms.info
    moved = {f"{name}_per_atom" if name in atoms.info else name: _plain(array) for name, array in arrays.items()}
    return {**atoms.info, **moved, PER_ATOM_KEYS: list(moved)}


def arrays_except(atoms: Atoms, names: Collection[str]) -> dict[str, np.ndarray]:
    return {name: array for name, array in atoms.arrays.items() if name not in names}


@functools.lru_cache(maxsize=64)
def _new_names(names: tuple[Any, ...]) -> dict[Any, str]:
    check_decoded(" ".join(map(str, names)))
    prefix = next(prefix for prefix in _prefixes() if not any(prefix + name in names for name in _TAKEN))
    return {name: prefix + name if name in _TAKEN else str(name) for name in names}


def _plain(value: Any) -> Any:
    """The value as numbers, text, numeric arrays, lists and dicts, which every output format can hold."""
    if isinstance(value, str):
        check_decoded(value)
        return str(value)
    if isinstance(value, np.generic):
        return _plain(value.item())
    if value is None or isinstance(value, (int, float)):
        return value
    if isinstance(value, np.ndarray):
        return value if value.ndim and value.dtype.kind in "fiub" else _plain(value.tolist())
    if isinstance(value, Mapping):
        return {str(key): _plain(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_plain(item) for item in value]
    if isinstance(value, Spacegroup):
        return value.symbol
    return _plain(value.todict()) if hasattr(value, "todict") else str(value)
