"""Stand-ins for graph_longrange's sums over all pairs of one open structure, as products with a dense matrix.

The library lists every pair, and gathers and scatters along that list. That takes longer than all converted layers.
"""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.comparison import compare
from equi_export.conversion.errors import NotConvertible
from equi_export.conversion.examples import placement

# In Å. The library adds this to each distance that it divides by.
_SOFTENING = 1e-6


def use_dense_sums(model: Any) -> None:
    """Swap the sums of a converted `PolarMACE` whose every call has one structure, and a new tensor of positions."""
    device, dtype = placement(model)
    places = (model.electric_potential_descriptor, "realspace_features"), (model.coulomb_energy, "realspace_energy")
    for (owner, name), kind in zip(places, (_Features, _Energy)):
        source, generator = getattr(owner, name), torch.Generator().manual_seed(0)
        widths = ((source.density_max_l + 1) ** 2, 3)
        floats = (torch.randn(4, width, generator=generator, device="cpu").to(device, dtype) for width in widths)
        if fault := _fault(ours := kind(source), source, *floats):
            warnings.warn(f"equi_export left {name} as it is, and it is slow: {fault}", stacklevel=2)
        else:
            setattr(owner, name, ours)


def _fault(ours: torch.nn.Module, source: torch.nn.Module, multipoles: Tensor, positions: Tensor) -> str | None:
    trial = (multipoles, positions, torch.zeros(len(positions), dtype=torch.int64, device=positions.device))
    try:
        return compare(lambda: ours(*trial), lambda: source(*trial), positions.device)
    except NotConvertible as reason:
        return str(reason)


class _PointCharges(torch.nn.Module):
    """An atom's dipole is three charges a small step away from it, and their opposite on the atom."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        from graph_longrange.utils import FIELD_CONSTANT

        self.source: Any = source
        self.coulomb = FIELD_CONSTANT / (4 * math.pi)
        # Positions and their matrices. One call of the model asks for both spins in each step, with the same tensor.
        self.kept: tuple[Tensor, list[Tensor]] | None = None

    def sums(self, multipoles: Tensor, positions: Tensor, widths: Any, sites: int) -> tuple[Tensor, Tensor]:
        """Return the charges [atoms, sites], and the potentials there of all other atoms, [atoms, widths, sites].

        They are in float64, because the charges of a dipole are large and nearly cancel.
        """
        source, atoms = self.source, len(positions)
        padded = torch.nn.functional.pad(multipoles.double(), (0, sites - multipoles.shape[1]))
        displaced = padded[:, 1:] / source.offset
        charges = torch.cat([padded[:, :1] - displaced.sum(1, keepdim=True), displaced], dim=1)
        if (kept := self.kept) is None or kept[0] is not positions:
            kept = self.kept = positions, self._matrices(positions, widths, sites)
        potentials = [(matrix @ charges.flatten()).view(atoms, sites) for matrix in kept[1]]
        return charges, self.coulomb * torch.stack(potentials, dim=1)

    def _matrices(self, positions: Tensor, widths: Any, sites: int) -> list[Tensor]:
        source = self.source
        steps = torch.stack([0 * source.x, source.y, source.z, source.x])[:sites]  # in the order of the harmonics
        points = (positions.double()[:, None] + steps).flatten(0, 1)
        owners = torch.arange(len(positions), device=points.device).repeat_interleave(sites)
        distances = torch.cdist(points, points, compute_mode="donot_use_mm_for_euclid_dist")  # the other loses digits
        inverse = (distances + _SOFTENING).reciprocal().masked_fill(owners[:, None] == owners, 0)
        return [torch.erf(distances * (0.5 / width)) * inverse for width in widths]

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "kept": None}


class _Features(_PointCharges):
    """`RealSpaceFiniteDifferenceElectrostaticFeatures`"""

    def forward(self, source_feats: Tensor, node_positions: Tensor, batch: Tensor) -> tuple[Tensor, Tensor, None]:
        source = self.source
        sites = 4 if source.density_max_l or source.projection_max_l else 1
        _, potentials = self.sums(source_feats, node_positions, source.total_width_factors.double(), sites)
        parts = [source.l0_factors * potentials[:, :, 0]]
        if source.projection_max_l:
            parts.append((source.l1_factors[:, None] * (potentials[:, :, 1:] - potentials[:, :, :1])).flatten(1))
        features, own = torch.cat(parts, dim=1).to(source_feats.dtype), source.self_interaction(source_feats)
        return features + own if source.include_self_interaction else features, own, None


class _Energy(_PointCharges):
    """`RealSpaceFiniteDiffereneEnergy`"""

    def forward(self, source_feats: Tensor, positions: Tensor, batch: Tensor) -> Tensor:
        source = self.source
        charges, potentials = self.sums(source_feats, positions, [source.density_smearing_width], source_feats.shape[1])
        twice = (charges * potentials[:, 0]).sum()
        if source.include_self_interaction:
            twice = twice + (source_feats * source.self_interaction(source_feats)).sum()
        return (twice / 2).to(source_feats.dtype)[None]
