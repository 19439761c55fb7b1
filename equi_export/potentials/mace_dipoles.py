"""The adapter for the MACEs that predict a dipole, and with it an energy, or charges and a polarizability."""

from typing import Any

import torch
from scipy import constants
from torch import Tensor

from equi_export.package.extra_inputs import Input
from equi_export.potentials.global_state import default_dtype
from equi_export.potentials.mace_blocks import TOTAL_CHARGE, MaceBlocks, has_forward_of, known_forward, settings_of

_KINDS = _DIPOLES, _WITH_ENERGY, _DIELECTRIC = "AtomicDipolesMACE", "EnergyDipolesMACE", "AtomicDielectricMACE"
_DEBYE_PER_E_ANGSTROM = constants.e * constants.c * 1e11
# Only the dipole depends on these two, so a simulator that wants forces alone can leave them at their defaults.
_POSITIONS = Input("positions", width=3, per_atom=True, default=0.0)
_FIXED_CHARGES = Input("fixed_charges", per_atom=True, default=0.0, key="Qs")


class DipoleAdapter(MaceBlocks):
    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return has_forward_of(model, *_KINDS)

    def __init__(self, model: Any, head: str | None) -> None:
        kind = known_forward(model, *_KINDS)
        is_dielectric = kind == _DIELECTRIC
        totals = ["dipole", *["polarizability", "polarizability_sh"] * (is_dielectric and model.use_polarizability)]
        properties = [*totals, *["charges"] * is_dielectric]
        super().__init__(
            model,
            **settings_of(model, head),
            inputs=[_POSITIONS, TOTAL_CHARGE if is_dielectric else _FIXED_CHARGES],
            outputs=[*properties, "atomic_dipoles"],
            properties=properties,
            totals=totals,
            has_energy=kind == _WITH_ENERGY,
        )
        self.is_dielectric, self.local = is_dielectric, not is_dielectric  # its charges must add up to the total

    def forward(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        graph = self.graph(species, centres, neighbours, vectors, inside)
        features = self.features(graph, self.model.node_embedding(graph.node_attrs))
        read: Any = sum(readout(x) for readout, x in zip(self.model.readouts, features, strict=True))
        if self.is_dielectric:
            results = self._dielectric(read, inputs["total_charge"])
            charges = results["charges"]  # this kind's dipole is in e Å, and the others' in Debye
        else:
            results = {"atomic_dipoles": read[:, -3:], **({"energies": read[:, 0]} if self.has_energy else {})}
            charges = inputs["fixed_charges"] * _DEBYE_PER_E_ANGSTROM
        return {**results, "dipole": results["atomic_dipoles"] + charges[:, None] * inputs["positions"]}

    def _dielectric(self, read: Tensor, total_charge: Tensor) -> dict[str, Tensor]:
        """The columns are a charge, the isotropic part of the polarizability, a dipole, and the other five parts."""
        charges = read[:, 0] + (total_charge - read[:, 0].sum()) / torch.ones_like(total_charge).sum()
        if "polarizability" not in self.totals:
            return {"charges": charges, "atomic_dipoles": read[:, 1:4]}
        spherical = torch.cat([read[:, 1:2], read[:, 5:]], dim=1)
        cartesian = (spherical @ self.model.change_of_basis.to(read).flatten(1)).unflatten(1, (3, 3))
        return {
            "charges": charges,
            "atomic_dipoles": read[:, 2:5],
            "polarizability": cartesian,
            "polarizability_sh": spherical,
        }

    def source_energies(
        self, source: Any, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        batch = self.batch(species, centres, neighbours, vectors, inputs["positions"])
        with default_dtype(vectors.dtype):
            if self.is_dielectric:  # one graph gives the charges, and with those a graph for each atom gives its shares
                whole = {"batch": torch.zeros_like(species), "ptr": batch["ptr"][[0, -1]]}
                batch["total_charge"] = source(batch | whole | {"total_charge": inputs["total_charge"][:1]})["charges"]
            else:
                batch["charges"] = inputs["fixed_charges"]
            results = source(batch, compute_force=False)
        found = {name: results[name] for name in self.extra_outputs}
        return {**found, "energies": results["energy"]} if self.has_energy else found
