"""The adapters for the MACEs that take each atom's magnetic moment."""

from typing import Any

import torch
from torch import Tensor

from equi_export.package.errors import ExportError
from equi_export.package.extra_inputs import Input
from equi_export.potentials.eager import Structure
from equi_export.potentials.global_state import default_dtype
from equi_export.potentials.mace_blocks import (
    Graph,
    MaceBlocks,
    descriptor_layers,
    has_forward_of,
    known_forward,
    settings_of,
)
from equi_export.potentials.mace_eager import EagerMace, usual_results

_PLAIN, _SYMMETRISED = "MagneticScaleShiftMACE", "TimeReversalSymmetrizedMACE"
# It has no default. MACE takes zeros, so a misspelt key silently turns a magnet into something else.
_MOMENTS = Input("magmom", width=3, per_atom=True, key="REF_magmom")


class MagneticAdapter(MaceBlocks):
    has_descriptors = True

    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return has_forward_of(model, _PLAIN, _SYMMETRISED)

    def __init__(self, model: Any, head: str | None) -> None:
        is_symmetrised = known_forward(model, _PLAIN, _SYMMETRISED) == _SYMMETRISED
        known_forward(model := model.model if is_symmetrised else model, _PLAIN)
        if any(getattr(product.cueq_config, "enabled", False) for product in model.products):
            # Its products then find the elements with `nonzero`, whose size no trace can know.
            raise ExportError("a magnetic MACE on cuEquivariance cannot be exported: give the model on e3nn")
        super().__init__(model, **settings_of(model, head), inputs=[_MOMENTS], outputs=["descriptors"])
        self.descriptor_layers, self.is_symmetrised = descriptor_layers(model.products), is_symmetrised

    def forward(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        graph, moments = self.graph(species, centres, neighbours, vectors, inside), inputs["magmom"]
        energies, features = self._learned(graph, species, moments)
        if self.is_symmetrised:
            energies = (energies + self._learned(graph, species, -moments)[0]) / 2
        with default_dtype(vectors.dtype):  # MACE's ZBL term computes in torch's default type
            energies = self.with_repulsion(graph, energies)
        energies = self.model.scale_shift(energies, torch.full_like(species, self.head_index))
        return {"energies": energies, "descriptors": torch.cat(features, dim=1)}

    def _learned(self, graph: Graph, species: Tensor, moments: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the unscaled energies, and the features after each layer."""
        model, head = self.model, self.head_index
        # From 1 without a moment, to -1 at the element's largest.
        sizes = 1 - 2 * (moments.square().sum(1) / model.m_max[species].square()).clamp(max=1)[:, None]
        magnetic = {
            "magmom_node_inv_feats": model.mag_radial_embedding(sizes),
            "magmom_node_attrs": model.mag_solid_harmoics(moments),
        }
        x, heads = model.node_embedding(graph.node_attrs), torch.full_like(species, head)
        features, terms = [], []
        for interaction, product, readout in zip(model.interactions, model.products, model.readouts):
            messages, skip = interaction(**graph.for_interaction(), node_feats=x, **magnetic)
            features.append(x := product(node_feats=messages, sc=skip, node_attrs=graph.node_attrs, **magnetic))
            terms.append(readout(x, heads)[:, head])
        if hasattr(model, "one_body_cheb_basis_with_const"):
            series = model.one_body_cheb_basis_with_const(sizes) * model.onebody_magmombasis_coeffs[:, :, head][species]
            terms.append(series.sum(1) - model.one_body_magmom_const_correction[:, head][species])
        return sum(terms[1:], terms[0]), features

    def source_energies(
        self, source: Any, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        batch = {**self.batch(species, centres, neighbours, vectors), "magmom": inputs["magmom"].detach()}
        with default_dtype(vectors.dtype):
            results = source(batch, compute_force=False, compute_magforces=False)
        return {"energies": results["node_energy"], "descriptors": results["node_feats"]}


class SelfConsistentAdapter(EagerMace):
    reason = "it runs an optimiser on the magnetic moments in each call"
    # Its `forward` gives no virials of atoms, and differences of its forces would show where the optimiser stopped.
    has_atomic_virials = has_hessian = False

    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return has_forward_of(model, "MagneticSCFMACE")

    def __init__(self, model: Any, head: str | None) -> None:
        found = ["MACE_magmoms"]
        super().__init__(model, **settings_of(model, head), inputs=[_MOMENTS], outputs=found, properties=found)

    def results(self, structure: Structure, with_virials: bool) -> dict[str, Tensor]:
        given = self.call(structure, {"magmom": structure.inputs["magmom"]}, compute_stress=True)
        return {**usual_results(given), "MACE_magmoms": given["equilibrated_magmom"]}
