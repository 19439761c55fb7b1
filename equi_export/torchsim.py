"""A torch-sim model for the package of a potential."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

try:
    from ase import Atoms
    from torch_sim.io import atoms_to_state
    from torch_sim.models.interface import ModelInterface
    from torch_sim.neighbors import torchsim_nl
    from torch_sim.state import SimState
except ModuleNotFoundError as error:
    needs = "equi_export.torchsim needs torch-sim, which needs Python 3.12 or later: pip install torch-sim-atomistic"
    raise ModuleNotFoundError(needs) from error

from equi_export.package import fields
from equi_export.package.extra_inputs import Input, extra_inputs_of
from equi_export.package.inputs import check_values
from equi_export.package.loader import Package, load_potential
from equi_export.package.manifest import is_local
from equi_export.potentials.choices import check_flags
from equi_export.structures.extras import extras_of
from equi_export.structures.limits import checked_box

__all__ = ["Model"]


class Model(ModelInterface):
    """The energy, per-atom energies, forces and stress of each system in a batch, in eV and Å.

    Args:
        package: A package from `export` or `load`, or its path.
        device: Where a package given by its path runs. None: the kind it was built for.
        dtype: That of the simulation's state and of the results. The package keeps its own precision. A float32 energy
            of a large system cannot show a small change, so the default is float64 for any package.
        neighbor_list_fn: One of torch-sim's neighbour lists.
        use_defaults: Give an input that the state lacks, such as the charge, its default. Otherwise that is an error.

    Example:
        >>> import torch_sim as ts
        >>> model = Model("model.pt2")  # doctest: +SKIP
        >>> model(model.state_of(structures))["energy"]  # doctest: +SKIP
        >>> relaxed = ts.optimize(model.state_of(structures), model, optimizer=ts.Optimizer.lbfgs)  # doctest: +SKIP
    """

    def __init__(
        self,
        package: Package | str | os.PathLike[str],
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float64,
        neighbor_list_fn: Callable[..., tuple[Tensor, Tensor, Tensor]] = torchsim_nl,
        *,
        use_defaults: bool = False,
    ) -> None:
        super().__init__()
        check_flags(use_defaults=use_defaults)
        self.use_defaults = use_defaults
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
        self.package, self.neighbor_list_fn = load_potential(package, device), neighbor_list_fn
        self._device, self._dtype = self.package.device, dtype
        self._compute_forces = self._compute_stress = True

    def state_of(self, structures: Atoms | Sequence[Atoms]) -> SimState:
        """Return a state that has each structure's charge, spin and other inputs, read as the ASE calculator does.

        Args:
            structures: One `ase.Atoms` or several. torch-sim's own conversion would drop their `info` and `arrays`.
        """
        batch = [structures] if isinstance(structures, Atoms) else list(structures)
        state = atoms_to_state(batch, self._device, self._dtype)
        for extra, *rows in zip(
            extra_inputs_of(self.package.manifest), *(extras_of(atoms, self.package.manifest, {}) for atoms in batch)
        ):
            entries = state.atom_extras if extra.per_atom else state.system_extras
            values = np.concatenate(rows if extra.per_atom else [one[:1] for one in rows])
            entries[extra.name] = torch.tensor(values, device=self._device, dtype=self._dtype)
        return state

    def forward(self, state: SimState, **kwargs: Any) -> dict[str, Tensor]:
        """Return `energy` and `stress` for each system, and `energies` and `forces` for each atom.

        Args:
            state: The batch. A system whose cell has no volume gets a stress of zero, as torch-sim's interface asks.
            **kwargs: torch-sim's interface has them, and this model refuses any.
        """
        if kwargs:
            raise TypeError(f"the model takes no argument {', '.join(kwargs)}")
        if state.n_systems > 1 and not is_local(self.package.manifest):
            # In one graph, this model's systems would affect each other.
            parts = [self.forward(system) for system in state.split()]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        cells = state.row_vector_cell.detach().double()
        edge_index, vectors = self._edges(state, cells)
        extras = [self._extra_input(state, one).to(vectors.dtype) for one in extra_inputs_of(self.package.manifest)]
        inputs = fields.inputs_from(
            *extras, atomic_numbers=state.atomic_numbers.long(), edge_index=edge_index, edge_vectors=vectors
        )
        if self._device.type == "cuda":  # there the package's own check is an assertion, which ends the CUDA context
            check_values(self.package.manifest, inputs)
        outputs = self.package(*inputs)

        def per_system(per_atom: Tensor) -> Tensor:
            return cells.new_zeros(len(cells), *per_atom.shape[1:]).index_add_(0, state.system_idx, per_atom.double())

        virials, volumes = per_system(outputs["virials"]), torch.linalg.det(cells).abs()[:, None, None]
        results = {
            "energy": per_system(outputs["energies"]),
            "energies": outputs["energies"],
            "forces": outputs["forces"],
            "stress": torch.where(volumes > 0, (virials + virials.mT) / (-2 * volumes), 0),
        }
        return {name: value.to(self._dtype) for name, value in results.items()}

    def _edges(self, state: SimState, cells: Tensor) -> tuple[Tensor, Tensor]:
        manifest, positions = self.package.manifest, state.positions.detach().double()
        periodic = state.pbc.expand(len(cells), 3)
        counts = state.n_atoms_per_system.tolist()
        for system, (atoms, cell, flags) in enumerate(
            zip(positions.cpu().split(counts), cells.cpu(), periodic.tolist())
        ):
            try:
                checked_box(atoms.numpy(), cell.numpy(), flags)
            except ValueError as error:
                raise ValueError(f"in system {system}, {error}") from None
        edge_index, systems, images = self.neighbor_list_fn(
            positions, cells, periodic, manifest["cutoff"], state.system_idx
        )
        shifts = torch.einsum("ei,eij->ej", images.double(), cells[systems])
        vectors = positions[edge_index[1]] - positions[edge_index[0]] + shifts
        return edge_index, vectors.to(getattr(torch, manifest["dtype"]))

    def _extra_input(self, state: SimState, extra: Input) -> Tensor:
        """Return the state's entry of the input's name, or of its key such as `charge`, with a row for each atom."""
        entries = state.atom_extras if extra.per_atom else state.system_extras
        if found := {name: entries[name] for name in (extra.key, extra.name) if name in entries}:
            values, *others = found.values()
            if not all(torch.equal(values, other) for other in others):
                raise ValueError(f"the state has both {' and '.join(map(repr, found))}, and they differ")
            return values if extra.per_atom else values[state.system_idx]
        if extra.default is not None and self.use_defaults:
            return state.positions.new_full((state.n_atoms, *extra.row_shape), extra.default)
        # Taking the default unasked would turn an ion into a neutral molecule.
        default = "" if extra.default is None else f" Model(..., use_defaults=True) takes it to be {extra.default:g}."
        raise ValueError(
            f"the model needs {extra.name}, which the state lacks: torch-sim drops what an ase.Atoms holds in `info` "
            f"and `arrays`. Give it `model.state_of(structures)` in the place of the structures.{default}"
        )
