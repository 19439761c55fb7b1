"""A torch-sim model for a potential."""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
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

from equi_export.dispersion.correction import Dispersion
from equi_export.dispersion.layout import System, checked_system
from equi_export.opening.cache import Progress
from equi_export.opening.committee import WITH_SPREADS
from equi_export.opening.model import export_options, open_model
from equi_export.package import fields
from equi_export.package.extra_inputs import Input, extra_inputs_of
from equi_export.package.inputs import check_values
from equi_export.package.loader import Package
from equi_export.package.manifest import is_local
from equi_export.potentials.choices import check_flags
from equi_export.structures.extras import extras_of

__all__ = ["Model"]


class Model(ModelInterface):
    """The energy, per-atom energies, forces and stress of each system in a batch, in eV and Å.

    Args:
        package: A package, a model, a model file, a published name or a committee, as for the ASE calculator.
        device: Where it runs. None: the kind that a package was built for, that of a model, or the CPU for a file.
        dtype: That of the simulation's state and of the results. The package keeps its own precision. A float32 energy
            of a large system cannot show a small change, so the default is float64 for any package.
        neighbor_list_fn: One of torch-sim's neighbour lists.
        use_defaults: Give an input that the state lacks, such as the charge, its default. Otherwise that is an error.
        default_dtype, head, elements, tabulate, progress, dispersion: As for the ASE calculator.
        **settings: Those of D3, such as `dispersion_xc`, as for the ASE calculator.

    Example:
        >>> import torch_sim as ts
        >>> model = Model("model.pt2")  # doctest: +SKIP
        >>> model(model.state_of(structures))["energy"]  # doctest: +SKIP
        >>> relaxed = ts.optimize(model.state_of(structures), model, optimizer=ts.Optimizer.lbfgs)  # doctest: +SKIP
    """

    # A model that was pickled with an earlier release has one package, and none of these.
    _others: Sequence[Package] = ()
    _keys: Mapping[str, str] = MappingProxyType({})
    _dispersion: Dispersion | None = None

    def __init__(
        self,
        package: Any,
        device: torch.device | str | None = None,
        dtype: torch.dtype = torch.float64,
        neighbor_list_fn: Callable[..., tuple[Tensor, Tensor, Tensor]] = torchsim_nl,
        *,
        use_defaults: bool = False,
        default_dtype: torch.dtype | str | None = None,
        head: str | None = None,
        elements: Sequence[int | str] | None = None,
        tabulate: bool | None = None,
        progress: Progress = True,
        dispersion: bool = False,
        **settings: Any,
    ) -> None:
        super().__init__()
        check_flags(use_defaults=use_defaults, dispersion=dispersion)
        if settings and not dispersion:
            raise TypeError(f"without dispersion=True, the model takes no argument {', '.join(settings)}")
        self.use_defaults = use_defaults
        if dtype not in (torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
        options = export_options(device, default_dtype, head, elements, tabulate=tabulate)
        model = open_model(package, options, settings if dispersion else None, progress)
        model.check_has_energy("torch-sim")
        packages = [one for one in model.packages if isinstance(one, Package)]
        if len(packages) < len(model.packages):
            raise ValueError("torch-sim needs a package, and this model has none: use equi_export.ase.Calculator")
        if len({one.device for one in model.packages}) > 1:
            raise ValueError("the packages of a committee must be on one device")
        self.package, self._others = packages[0], packages[1:]
        self._keys, self._dispersion, self.neighbor_list_fn = model.keys, model.dispersion, neighbor_list_fn
        self._device, self._dtype = self.package.device, dtype
        self._compute_forces = self._compute_stress = True

    def state_of(self, structures: Atoms | Sequence[Atoms]) -> SimState:
        """Return a state that has each structure's charge, spin and other inputs, read as the ASE calculator does.

        Args:
            structures: One `ase.Atoms` or several. torch-sim's own conversion would drop their `info` and `arrays`.
        """
        batch = [structures] if isinstance(structures, Atoms) else list(structures)
        state = atoms_to_state(batch, self._device, self._dtype)
        for manifest in (one.manifest for one in (self.package, *self._others)):
            for extra, *rows in zip(extra_inputs_of(manifest), *(extras_of(x, manifest, self._keys) for x in batch)):
                if extra.is_geometry:
                    continue
                entries = state.atom_extras if extra.per_atom else state.system_extras
                values = np.concatenate(rows if extra.per_atom else [one[:1] for one in rows])
                entries[extra.name] = torch.tensor(values, device=self._device, dtype=self._dtype)
        return state

    def forward(self, state: SimState, **kwargs: Any) -> dict[str, Tensor]:
        """Return `energy` and `stress` for each system, and `energies` and `forces` for each atom.

        A committee gives the means, and the variances `energy_var`, `forces_var` and `stress_var`.

        Args:
            state: The batch. A system whose cell has no volume gets a stress of zero, as torch-sim's interface asks.
            **kwargs: torch-sim's interface has them, and this model refuses any.
        """
        if kwargs:
            raise TypeError(f"the model takes no argument {', '.join(kwargs)}")
        packages = [self.package, *self._others]
        if state.n_systems > 1 and not all(is_local(one.manifest) for one in packages):
            # In one graph, this model's systems would affect each other.
            parts = [self.forward(system) for system in state.split()]
            return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

        cells = state.row_vector_cell.detach().double()
        systems = _checked_systems(state, cells)
        edges = {cutoff: self._edges(state, cells, cutoff) for cutoff in {one.manifest["cutoff"] for one in packages}}
        added = self._dispersion.outputs(systems) if self._dispersion else {}
        members = [self._results(one, state, cells, *edges[one.manifest["cutoff"]], added) for one in packages]
        results = members[0]
        if self._others:
            stacked = {name: torch.stack([one[name].double() for one in members]) for name in results}
            results = {name: values.mean(0) for name, values in stacked.items()}
            results |= {f"{name}_var": stacked[name].var(0, correction=0) for name in WITH_SPREADS}
        return {name: value.to(self._dtype) for name, value in results.items()}

    def _results(
        self,
        package: Package,
        state: SimState,
        cells: Tensor,
        edge_index: Tensor,
        vectors: Tensor,
        added: dict[str, Tensor],
    ) -> dict[str, Tensor]:
        vectors = vectors.to(getattr(torch, package.manifest["dtype"]))
        extras = [self._extra_input(state, one).to(vectors.dtype) for one in extra_inputs_of(package.manifest)]
        inputs = fields.inputs_from(
            *extras, atomic_numbers=state.atomic_numbers.long(), edge_index=edge_index, edge_vectors=vectors
        )
        if self._device.type == "cuda":  # there the package's own check is an assertion, which ends the CUDA context
            check_values(package.manifest, inputs)
        outputs = package(*inputs)
        outputs |= {name: outputs[name] + value for name, value in added.items()}

        def per_system(per_atom: Tensor) -> Tensor:
            return cells.new_zeros(len(cells), *per_atom.shape[1:]).index_add_(0, state.system_idx, per_atom.double())

        virials, volumes = per_system(outputs["virials"]), torch.linalg.det(cells).abs()[:, None, None]
        return {
            "energy": per_system(outputs["energies"]),
            "energies": outputs["energies"],
            "forces": outputs["forces"],
            "stress": torch.where(volumes > 0, (virials + virials.mT) / (-2 * volumes), 0),
        }

    def _edges(self, state: SimState, cells: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:
        positions, periodic = state.positions.detach().double(), state.pbc.expand(len(cells), 3)
        edge_index, systems, images = self.neighbor_list_fn(positions, cells, periodic, cutoff, state.system_idx)
        shifts = torch.einsum("ei,eij->ej", images.double(), cells[systems])
        return edge_index, positions[edge_index[1]] - positions[edge_index[0]] + shifts

    def _extra_input(self, state: SimState, extra: Input) -> Tensor:
        """Return the state's entry of the input's name, or of its key such as `charge`, with a row for each atom."""
        if extra.is_geometry:
            periodic_vectors = (state.row_vector_cell * state.pbc[..., None]).flatten(1)
            return (state.positions if extra.per_atom else periodic_vectors[state.system_idx]).detach()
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


def _checked_systems(state: SimState, cells: Tensor) -> list[System]:
    ends, periodic = state.n_atoms_per_system.cumsum(0).tolist()[:-1], state.pbc.expand(len(cells), 3).tolist()
    per_atom = (np.split(x.cpu().numpy(), ends) for x in (state.atomic_numbers, state.positions.detach().double()))
    systems: list[System] = []
    for parts in zip(*per_atom, cells.cpu().numpy(), periodic):
        try:
            systems.append(checked_system(*parts))
        except ValueError as error:
            raise ValueError(f"in system {len(systems)}, {error}") from None
    return systems
