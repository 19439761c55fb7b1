"""The calculator itself: its keywords, its properties and its methods."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms
from ase.calculators import calculator
from ase.outputs import Properties, all_outputs
from ase.stress import full_3x3_to_voigt_6_stress

from equi_export.ase import hessian
from equi_export.ase.element_table import ElementTable
from equi_export.ase.flux import FLUXES, PROPERTIES, FluxOpener, fluxes
from equi_export.ase.keywords import sort_keywords
from equi_export.ase.member import Member
from equi_export.opening import committee
from equi_export.opening.cache import Progress
from equi_export.opening.model import export_options, open_model
from equi_export.package.fields import CENTROID_VIRIALS
from equi_export.package.loader import Package
from equi_export.package.manifest import extra_outputs_of, has_energy
from equi_export.potentials.choices import check_flags
from equi_export.structures.eager import EagerModel, Runner
from equi_export.structures.extras import extras_of
from equi_export.structures.limits import check_distance

_TOTALS = ["energy", "free_energy", "forces", "stress"]
_STRESSES = ["stresses", "virials"]


class Calculator(calculator.Calculator):
    """Energy, forces and stress, also for each atom, in eV and Å. It takes MACE's and SevenNet's keywords too.

    Args:
        package: A package or its path. Or a model, a model file, a published name or a MACE or SevenNet calculator,
            which is exported once and then cached. A list, or a pattern with `*`, is a committee.
        skin: The neighbour list reaches this far past the cutoff, in Å, and is kept until an atom
            has moved by half of it. It changes the speed, never the result.
        device: None: the kind that a package was built for, that of a model, or the CPU for a file.
            "auto": a model runs on a GPU if there is one.
        default_dtype, head, elements, outputs, tabulate, progress: As for `export`. A package must agree with them.
        dispersion: Add D3, with the defaults of the model's own family.
        compute_atomic_stresses: Put `stresses` and `virials` in every result, and not only when they are asked for.
        compute_heat_flux: Prepare `heat_flux` together with the forces, which is quicker if every step asks for it.

    Example:
        >>> atoms.calc = Calculator("mace.model")  # doctest: +SKIP
        >>> forces = atoms.get_forces()  # doctest: +SKIP
    """

    implemented_properties = [*_TOTALS, "energies"]  # noqa: RUF012
    _open_flux_models = FluxOpener()  # for a calculator that an earlier release pickled

    def __init__(
        self,
        package: Any = None,
        skin: float = 0.5,
        device: torch.device | str | None = None,
        *,
        default_dtype: torch.dtype | str | None = None,
        head: str | None = None,
        elements: Sequence[int | str] | None = None,
        outputs: Sequence[str] = (),
        tabulate: bool | None = None,
        dispersion: bool = False,
        compute_atomic_stresses: bool = False,
        compute_heat_flux: bool = False,
        progress: Progress = True,
        **kwargs: Any,
    ) -> None:
        check_flags(dispersion=dispersion, compute_atomic_stresses=compute_atomic_stresses)
        check_flags(compute_heat_flux=compute_heat_flux)
        check_distance("skin", skin)
        keywords = sort_keywords(package, head, kwargs, dispersion)
        options = export_options(device, default_dtype, keywords.head, elements, outputs, tabulate)
        options = options._replace(heat_flux=bool(compute_heat_flux))
        d3 = keywords.dispersion if dispersion else None
        model = open_model(keywords.source, options, d3, progress, keywords.settings)
        self.packages, self.package, self._dispersion = model.packages, model.packages[0], model.dispersion
        self._members = [Member(one, skin, model.keys | keywords.keys) for one in self.packages]
        self._open_flux_models = FluxOpener(model.sources, options, progress)
        flags = {"virials": compute_atomic_stresses, CENTROID_VIRIALS: compute_heat_flux}
        predicted = [name for name in self.package.manifest.get("properties", ()) if name in model.outputs]
        self._always = [*predicted, *options.outputs, *(name for name, flag in flags.items() if flag)]
        self._extras: list[np.ndarray] = []  # of the last structure

        names = _properties(self.packages)
        keywords.check_model_type(names)
        if compute_atomic_stresses and "virials" not in names:
            model.check_has_energy("compute_atomic_stresses")
            raise ValueError("the model gives no stresses of atoms")
        self.implemented_properties = [name for name in names if keywords.with_stress or "stress" not in name]
        super().__init__(**keywords.of_ase)
        self.parameters.update(self._description())

    @property
    def r_max(self) -> float:
        """The cutoff in Å, which SevenNet calls `cutoff`. Of a committee, the longest."""
        return max(one.manifest["cutoff"] for one in self.packages)

    @property
    def z_table(self) -> ElementTable:
        """The atomic numbers that the calculator takes, in `z_table.zs`."""
        return ElementTable(sorted(set.intersection(*(set(one.manifest["elements"]) for one in self.packages))))

    @property
    def head(self) -> str | None:
        """The head in use, which SevenNet calls `modal`."""
        return self.package.manifest["head"]

    @property
    def available_heads(self) -> list[str]:
        """The heads of the model. An older package names only its own."""
        return list(self.package.manifest.get("heads") or filter(None, [self.head]))

    @property
    def num_models(self) -> int:
        """The size of the committee, or 1."""
        return len(self.packages)

    cutoff, modal = r_max, head

    def export_properties(self) -> Properties:
        """Return the results for `atoms.get_properties`, which takes only the names that ASE knows."""
        return Properties({name: value for name, value in self.results.items() if name in all_outputs})

    def _get_name(self) -> str:
        return "equi_export"

    def _description(self) -> dict[str, Any]:
        """Return what an ASE database or trajectory records of the models."""
        models = [
            {
                **one.manifest.get("source", {}),
                "tabulated": bool(one.manifest["tables"]),
                "package": one.path and str(one.path),
            }
            | {field: one.manifest.get(field) for field in ("head", "dtype", "checksum")}
            for one in self.packages
        ]
        return {"models": models, **(self._dispersion.settings if self._dispersion else {})}

    def set(self, **kwargs: Any) -> dict[str, Any]:
        """Refuse any change of a parameter, since a package is already compiled."""
        if kwargs:
            raise TypeError(f"{', '.join(kwargs)} cannot be set on a Calculator: make a new one")
        return {}

    def check_state(self, atoms: Atoms, tol: float = 1e-15) -> list[str]:
        """Return what has changed since the last calculation. "info" stands for an extra input, such as a charge."""
        # ASE's comparison within `tol` is slow, so it gets neither the positions nor what is exactly equal.
        settled = {} if self.atoms is None else _settled_changes(self.atoms, atoms, tol)
        found = calculator.compare_atoms(self.atoms, atoms, tol, {*settled, *self.ignored_changes})
        found += [name for name, differs in settled.items() if differs and name not in self.ignored_changes]
        changes = [name for name in calculator.all_changes if name in found]
        return changes or ["info"] * (not all(map(np.array_equal, self._extras, self._extras_of(atoms))))

    def _extras_of(self, atoms: Atoms) -> list[np.ndarray]:
        return [x for member in self._members for x in extras_of(atoms, member.package.manifest, member.keys)]

    def calculate(
        self,
        atoms: Atoms | None = None,
        properties: Sequence[str] | None = None,
        system_changes: Sequence[str] = calculator.all_changes,
    ) -> None:
        """Fill `results`. ASE calls this, as for `atoms.get_forces()`."""
        super().calculate(atoms, properties, system_changes)
        self.results = {}  # or a failure would leave the last structure's results as this one's
        atoms = self._given_or_last(None)
        if not has_energy(self.package.manifest) and {*_TOTALS, "energies"}.intersection(properties or ()):
            raise calculator.PropertyNotImplementedError("the model has no energy: it predicts other properties alone")
        asked = {"virials" if name == "stresses" else name for name in properties or ()}
        asked |= {CENTROID_VIRIALS} if asked.intersection(FLUXES) else set()
        on_request = ["virials", CENTROID_VIRIALS, *extra_outputs_of(self.package.manifest)]
        extras = {*self._always, *asked.intersection(on_request)}
        if CENTROID_VIRIALS in extras:
            self._prepare_flux()
        self._extras = self._extras_of(atoms)
        members = [member.results(atoms, sorted(extras)) for member in self._members]
        results = committee.combined(members, self._dispersion.results([atoms])[0] if self._dispersion else {})
        if "node_energy" in self.implemented_properties:
            manifest = self.package.manifest
            species = np.searchsorted(manifest["elements"], atoms.numbers)
            results["node_energy"] = results["energies"] - np.take(manifest["reference_energies"], species)
        if "virials" in results and "stress" in results:
            results["stresses"] = full_3x3_to_voigt_6_stress(results["virials"]) / -atoms.get_volume()
        if asked.intersection(FLUXES):
            results |= fluxes(atoms, results["energies"], results[CENTROID_VIRIALS])
        self.results = {name: results[name] for name in self.implemented_properties if name in results}
        if any("stress" in name and name not in results for name in properties or ()):
            raise calculator.PropertyNotImplementedError("stress needs a cell with three lattice vectors")

    def _prepare_flux(self) -> None:
        if self._dispersion:
            raise ValueError("the heat flux of D3 is not known, so a calculator with dispersion=True gives none")
        if self._members[0].flux_model is None:
            packages = [one for one in self.packages if isinstance(one, Package)]
            if len(packages) < len(self.packages):
                raise ValueError("the heat flux needs a package of a local model, and this model runs in eager mode")
            for member, flux_model in zip(self._members, self._open_flux_models(packages)):
                member.flux_model = flux_model
            self.implemented_properties = list(dict.fromkeys([*self.implemented_properties, *PROPERTIES]))

    def get_property(self, name: str, atoms: Atoms | None = None, allow_calculation: bool = True) -> Any:
        """Return one result. A heat flux follows the momenta, whose change needs no new calculation."""
        if name in PROPERTIES and allow_calculation:
            self._prepare_flux()
        if name not in FLUXES:
            return super().get_property(name, atoms, allow_calculation)
        if (virials := super().get_property(CENTROID_VIRIALS, atoms, allow_calculation)) is None:
            return None
        return fluxes(self._given_or_last(atoms), self.results["energies"], virials)[name]

    def get_hessian(self, atoms: Atoms | None = None) -> Any:
        """Return the energy's second derivatives, as [3 * atoms, atoms, 3] in eV/Å². A committee gives a list.

        Args:
            atoms: None: the last structure.

        Example:
            >>> matrix = calculator.get_hessian(atoms).reshape(3 * len(atoms), -1)  # doctest: +SKIP
        """
        if not has_energy(self.package.manifest):
            raise ValueError("the model has no energy, and so no Hessian")
        if any(isinstance(one, EagerModel) and not one.adapter.has_hessian for one in self.packages):
            raise NotImplementedError("this model's forces are not smooth enough to give a Hessian")
        atoms, steps = self._given_or_last(atoms), [hessian.step_for(one.manifest) for one in self.packages]
        added = hessian.hessian(self._dispersion.forces, atoms, steps[0]) if self._dispersion else 0.0
        found = [hessian.hessian(member.forces, atoms, step) + added for member, step in zip(self._members, steps)]
        return found if len(found) > 1 else found[0]

    def get_dielectric_derivatives(self, atoms: Atoms | None = None) -> Any:
        """Return the dipole's derivatives by the positions, as [3, atoms, 3], for an infrared spectrum.

        If the model predicts a polarizability, return a pair, with that one's derivatives for a Raman spectrum as
        [9, atoms, 3]. A committee gives a list in the place of each array.

        Args:
            atoms: None: the last structure.

        Example:
            >>> of_dipole, of_polarizability = calculator.get_dielectric_derivatives(atoms)  # doctest: +SKIP
        """
        totals = set.intersection(*(set(one.manifest.get("totals", ())) for one in self.packages))
        if "dipole" not in totals:
            raise NotImplementedError("the model gives no dipole")
        atoms, sizes = (
            self._given_or_last(atoms),
            {"dipole": 3} | ({"polarizability": 9} if "polarizability" in totals else {}),
        )
        found = []
        for member in self._members:
            values_of, step = functools.partial(member.totals, list(sizes)), hessian.step_for(member.package.manifest)
            slopes = hessian.slopes(values_of, atoms, step, (sum(sizes.values()),))
            found.append(np.split(slopes.T.reshape(slopes.shape[1], len(atoms), 3), [3])[: len(sizes)])
        each = [list(arrays) if len(arrays) > 1 else arrays[0] for arrays in zip(*found)]
        return tuple(each) if len(each) > 1 else each[0]

    def get_polarizability(self, atoms: Atoms | None = None, method: str = "dipole") -> Any:
        """Return a PolarMACE's polarizability [3, 3] at `atoms.info["external_field"]`. A committee gives a list.

        Args:
            atoms: A structure that is not periodic. None: the last one.
            method: "dipole" differentiates the dipole by the field, and "energy" the energy twice.

        Example:
            >>> isotropic = calculator.get_polarizability(atoms).trace() / 3  # doctest: +SKIP
        """
        found = [member.polarizability(self._given_or_last(atoms), method) for member in self._members]
        return found if len(found) > 1 else found[0]

    def get_descriptors(self, atoms: Atoms | None = None, invariants_only: bool = True, num_layers: int = -1) -> Any:
        """Return each atom's features in a MACE or SevenNet, with its layers side by side. A committee gives a list.

        Args:
            atoms: None: the last structure.
            invariants_only: Keep only the scalars.
            num_layers: Keep only this many layers, from the first. -1: all.

        Example:
            >>> of_first_layer = calculator.get_descriptors(atoms, num_layers=1)  # doctest: +SKIP
        """
        check_flags(invariants_only=invariants_only)
        found = [one.descriptors(self._given_or_last(atoms), invariants_only, num_layers) for one in self._members]
        return found if len(found) > 1 else found[0]

    def _given_or_last(self, atoms: Atoms | None) -> Atoms:
        if atoms is None and self.atoms is None:
            raise ValueError("the calculator has no atoms yet")
        return self.atoms if atoms is None else atoms


def _properties(packages: Sequence[Runner]) -> list[str]:
    """Return the names of the results that all of a committee's members give."""
    manifests, is_committee = [one.manifest for one in packages], len(packages) > 1
    shared = sorted(set.intersection(*(set(extra_outputs_of(one)) for one in manifests)))
    shared += ["dipole_comm", "dipole_var"] * (is_committee and "dipole" in shared)
    if not has_energy(manifests[0]):
        return shared
    with_virials = all(one.adapter.has_atomic_virials for one in packages if isinstance(one, EagerModel))
    per_atom = ["energies", *_STRESSES * with_virials, *["node_energy"] * ("reference_energies" in manifests[0])]
    flux = PROPERTIES * all(one.get("heat_flux", False) for one in manifests)
    return [*_TOTALS, *per_atom, *committee.SPREADS * is_committee, *shared, *flux]


def _settled_changes(first: Atoms, second: Atoms, tol: float) -> dict[str, bool]:
    """Say whether each property has changed, for those of which a glance tells."""
    ours, theirs = ({"cell": atoms.cell.array, "pbc": atoms.pbc, **atoms.arrays} for atoms in (first, second))
    shared = [name for name in calculator.all_changes if name in ours and name in theirs]
    settled = {name: False for name in shared if np.array_equal(ours[name], theirs[name])}
    if "positions" not in settled and len(first) == len(second):
        settled["positions"] = not np.abs(first.positions - second.positions).max() <= tol
    return settled
