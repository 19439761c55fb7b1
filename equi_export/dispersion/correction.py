"""D3's energies, forces and virials, from three sums over pairs."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ase import Atoms
from torch import Tensor

from equi_export.dispersion import aten, cpp, parameters, terms, triton
from equi_export.dispersion.layout import Layout, System, checked_system, lay_out
from equi_export.dispersion.parameters import BOHR, HARTREE, HEAVIEST
from equi_export.kernels.cpp.compiler import missing_compiler
from equi_export.kernels.triton.source import missing_triton
from equi_export.package.elements import symbols_of
from equi_export.structures.evaluation import results_of

# In Bohr. In a larger cell, the rounding of positions to float32 would show in the forces.
_LARGEST_FLOAT32_CELL = 256


class Dispersion:
    """D3 without its three-body term. `settings` has the keys of `parameters.DEFAULTS`."""

    def __init__(self, settings: Mapping[str, Any], device: torch.device, dtype: torch.dtype) -> None:
        self.settings, self.device, self.dtype = {**parameters.DEFAULTS, **settings}, device, dtype

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle of an earlier release has the device and the type inside a calculator of torch-dftd."""
        holder = state.get("calculator") or SimpleNamespace(**state)
        self.settings, self.device, self.dtype = state["settings"], holder.device, holder.dtype

    @torch.inference_mode()  # for a small structure, the bookkeeping of torch's ops takes a good part of the time
    def results(self, batch: Sequence[Atoms]) -> list[dict[str, Any]]:
        """Return ASE's results for each structure, and each atom's `virials`."""
        systems = [checked_system(x.numbers, x.positions, x.cell.array, x.pbc.tolist()) for x in batch]
        ends = np.cumsum([len(atoms) for atoms in batch])[:-1]
        found = (np.split(y.numpy(), ends) for y in _apart(self._per_atom(systems).cpu()).values())
        return [
            results_of(atoms, energies, forces, virials.sum(0)) | {"virials": virials}
            for atoms, energies, forces, virials in zip(batch, *found)
        ]

    def forces(self, batch: Sequence[Atoms]) -> np.ndarray:
        return np.array([one["forces"] for one in self.results(batch)])

    def outputs(self, batch: Sequence[System]) -> dict[str, Tensor]:
        """Return each atom's `energies`, `forces` and `virials` on the device, in float64."""
        return _apart(self._per_atom(batch))

    def _per_atom(self, batch: Sequence[System]) -> Tensor:
        if not (batch := [one for one in batch if len(one.numbers)]):
            return torch.zeros(0, 13, dtype=torch.float64, device=self.device)
        numbers = np.concatenate([one.numbers for one in batch]).astype(np.int64)
        if unknown := set(numbers[(numbers < 1) | (numbers > HEAVIEST)].tolist()):
            raise ValueError(f"D3 has parameters for H to Pu, and none for {symbols_of(sorted(unknown))}")
        layout, rotations = lay_out(batch, self.settings["dispersion_cutoff"], self.settings["dispersion_coord_cutoff"])
        energies, pulls = self._sums(layout, numbers)

        turn = self._send(rotations[layout.systems])
        forces, (xx, yy, zz, yz, xz, xy) = (pulls[:, None, :3] @ turn)[:, 0], pulls[:, 3:].T
        virials = turn.mT @ torch.stack([xx, xy, xz, xy, yy, yz, xz, yz, zz], 1).view(-1, 3, 3) @ turn
        return HARTREE * torch.cat([energies, forces / BOHR, virials.flatten(1) / -2], 1)

    def _sums(self, layout: Layout, numbers: np.ndarray) -> tuple[Tensor, Tensor]:
        """Return each atom's energy, and its sums of force and virial, in the layout's frame and units."""
        damping, xc, *_ = self.settings.values()
        tables = parameters.tables(damping, xc, self.device)
        dtype = self.dtype if np.abs(layout.bricks).max() < _LARGEST_FLOAT32_CELL else torch.float64
        sent = Layout(*(self._send(x, dtype) for x in layout))  # type: ignore[arg-type]
        elements, kinds, centres = map(self._send, (numbers, *_kinds(numbers, layout.systems)))
        sum_pairs, one_kind = _backend(self.device.type), torch.zeros_like(kinds)

        def over_bonds(which: terms.Terms, *values: Tensor) -> Tensor:
            own = torch.stack(values, 1).to(dtype)
            return sum_pairs(which, sent, own, own.T[None], one_kind)

        radii = tables.covalent_radii[elements]
        gaps = tables.coordinations[elements] - over_bonds(terms.COORDINATION, radii)
        weights = (-4 * gaps.square()).softmax(1)
        weights = weights * (weights > 1e-20)  # a CPU is many times slower on the subnormal floats that they would be
        c6 = (tables.c6[centres, elements] * weights[:, None]).sum(3)
        other = torch.cat([c6, tables.of_pairs[centres, elements]], 2).to(dtype).mT.contiguous()
        sums = sum_pairs(terms.pair_terms(damping), sent, weights.to(dtype), other, kinds)
        twice = (weights * sums[:, :5]).sum(1, keepdim=True)  # the energy is minus half of it
        slopes = -8 * (weights * gaps * (sums[:, :5] - twice)).sum(1)
        return twice / -2, sums[:, 5:] + over_bonds(terms.THROUGH_COORDINATION, radii, -16 * slopes)

    def _send(self, x: np.ndarray, dtype: torch.dtype = torch.float64) -> Tensor:
        sent = torch.from_numpy(np.ascontiguousarray(x))
        return (sent.to(dtype) if sent.is_floating_point() else sent).to(self.device, non_blocking=True)


@functools.cache
def _backend(device_type: str) -> Callable[..., Tensor]:
    if complaint := missing_triton(device_type) if device_type == "cuda" else missing_compiler():
        warnings.warn(
            f"D3 is running without its kernels, many times slower: {complaint}.", RuntimeWarning, stacklevel=2
        )
        return aten.sum_pairs
    return triton.sum_pairs if device_type == "cuda" else cpp.sum_pairs


def _apart(rows: Tensor) -> dict[str, Tensor]:
    return {"energies": rows[:, 0], "forces": rows[:, 1:4], "virials": rows[:, 4:].unflatten(1, (3, 3))}


def _kinds(numbers: np.ndarray, systems: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Number the elements of each system. Returns each atom's kind, and [kinds, atoms]: that kind's element there."""
    present = np.zeros((systems[-1] + 1, HEAVIEST + 1), bool)
    present[systems, numbers] = True
    elements = np.argsort(~present, axis=1, kind="stable")[:, : present.sum(1).max()]
    return present.cumsum(1)[systems, numbers] - 1, elements[systems].T
