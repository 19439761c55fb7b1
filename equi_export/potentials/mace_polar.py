"""The adapter for `PolarMACE`, whose charges interact at any distance."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.open_electrostatics import use_dense_sums
from equi_export.package.extra_inputs import Input
from equi_export.potentials.eager import Structure
from equi_export.potentials.mace_blocks import TOTAL_CHARGE, has_forward_of, settings_of
from equi_export.potentials.mace_eager import EagerMace, usual_results

_INPUTS = (TOTAL_CHARGE, Input("total_spin", default=1.0, key="spin"), Input("external_field", width=3, default=0.0))
_TOTALS = ("dipole", "interaction_energy", "electrostatic_energy", "electron_energy")
_OF_ATOMS = ("charges", "spins", "density_coefficients", "spin_charge_density", "fukui_functions")
_OPEN, _SLAB, _BULK = (False, False, False), (True, True, False), (True, True, True)
# The periodic directions that each way of summing is right for. "pbc" takes any, as if all were periodic.
_BOUNDARIES = {
    "auto": [_OPEN, _SLAB, _BULK],
    "mixed_periodic": [_OPEN, _SLAB, _BULK],
    "realspace": [_OPEN],
    "molecule_in_box": [_OPEN],
    "slab": [_SLAB],
}


class PolarAdapter(EagerMace):
    reason = "its electrostatic sums take their form and their number of terms from the cell"

    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return has_forward_of(model, "PolarMACE")

    def __init__(self, model: Any, head: str | None) -> None:
        found = [*_TOTALS, *_OF_ATOMS]
        settings = settings_of(model, head)
        super().__init__(model, **settings, inputs=_INPUTS, outputs=found, properties=found, totals=_TOTALS)
        use_dense_sums(model)

    def configure(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        others = dict(settings)
        # As in MACE's calculator, the default replaces the way that the model was saved with.
        self.model.set_electrostatic_pbcs(others.pop("pbc_handling", "auto"))
        return others

    def _given(self, structure: Structure, **options: Any) -> dict[str, Tensor]:
        way, pbc = self.model.pbc_handling, structure.pbc
        if pbc not in _BOUNDARIES.get(way, [pbc]):
            raise ValueError(
                f"with pbc_handling={way!r}, the model cannot sum the electrostatics of a structure with pbc={pbc}. "
                "pbc_handling='pbc' treats all three directions as periodic"
            )
        inputs = {name: rows[:1] for name, rows in structure.inputs.items()}
        return self.call(structure, {**inputs, "fermi_level": structure.vectors.new_zeros(1)}, **options)

    def results(self, structure: Structure, with_virials: bool) -> dict[str, Tensor]:
        given = self._given(structure, compute_stress=True, compute_atomic_stresses=with_virials)
        found = {name: given[name][0] for name in _TOTALS} | {name: given[name] for name in _OF_ATOMS}
        return usual_results(given) | found | ({"virials": given["atomic_virials"]} if with_virials else {})

    def polarizability(self, structure: Structure, method: str) -> Tensor:
        if any(structure.pbc):
            raise ValueError("a periodic structure has no well-defined dipole, and so no polarizability")
        options = {"compute_force": False, "compute_polarizability": True, "polarizability_method": method}
        return self._given(structure, **options)["polarizability"][0]
