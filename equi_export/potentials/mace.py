"""The adapter for mace-torch's `MACE` and `ScaleShiftMACE`. Their blocks run their own `forward`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.identity import ancestry
from equi_export.package.extra_inputs import Input
from equi_export.potentials.global_state import default_dtype
from equi_export.potentials.mace_blocks import MaceBlocks, descriptor_layers, known_forward, settings_of

# Where MACE's calculator looks for an input, and what it takes if that is absent.
_USUAL_INPUTS = {
    "total_charge": ("charge", 0.0),
    "total_spin": ("spin", 1.0),
    "elec_temp": (None, 0.0),
    "charges": ("Qs", 0.0),
}


def _input(name: str, spec: Mapping[str, Any]) -> Input:
    key, default = _USUAL_INPUTS.get(name, (None, None))
    common: dict[str, Any] = {"per_atom": spec["per"] != "graph", "default": default, "key": key}
    if spec["type"] == "categorical":
        least = -spec.get("offset", 0)
        return Input(name, limits=(least, least + spec["num_classes"] - 1), integer=True, **common)
    return Input(name, width=spec["in_dim"] if spec["in_dim"] > 1 else None, **common)


class MaceAdapter(MaceBlocks):
    has_descriptors = True

    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return any(library == "mace" and "MACE" in name for library, name in ancestry(model))

    def __init__(self, model: Any, head: str | None) -> None:
        kind = known_forward(model, "MACE", "ScaleShiftMACE")
        inputs = [_input(*item) for item in (getattr(model, "embedding_specs", None) or {}).items()]
        super().__init__(model, **settings_of(model, head), inputs=inputs, outputs=["descriptors"])
        self.descriptor_layers, self.scaled = descriptor_layers(model.products), kind == "ScaleShiftMACE"

    def _embedded(self, inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the inputs in the shapes that MACE embeds, if each atom is a graph of its own."""
        return {
            one.name: inputs[one.name][:, None] if one.per_atom and one.width is None else inputs[one.name]
            for one in self.extra_inputs
        }

    def forward(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        with default_dtype(vectors.dtype):  # MACE's ZBL term computes in torch's default type
            return self._energies(species, centres, neighbours, vectors, inside, **self._embedded(inputs))

    def _energies(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        model = self.model
        graph, heads = (
            self.graph(species, centres, neighbours, vectors, inside),
            torch.full_like(species, self.head_index),
        )
        embedded = model.node_embedding(graph.node_attrs)
        if inputs:
            embedded = embedded + model.joint_embedding(torch.arange(species.shape[0], device=species.device), inputs)
        features = self.features(graph, embedded)

        read = features[-1:] if len(model.readouts) == 1 else features
        energies: Any = sum(
            readout(x, heads)[:, self.head_index] for readout, x in zip(model.readouts, read, strict=True)
        )
        energies = self.with_repulsion(graph, energies)
        energies = model.scale_shift(energies, heads) if self.scaled else energies
        if hasattr(model, "embedding_readout"):
            energies = energies + model.embedding_readout(embedded, heads)[:, self.head_index]
        return {"energies": energies, "descriptors": torch.cat(features, dim=1)}

    def source_energies(
        self, source: Any, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        batch = {**self.batch(species, centres, neighbours, vectors), **self._embedded(inputs)}
        with default_dtype(vectors.dtype):
            results = source(batch, compute_force=False)
        # `node_energy` lacks the energy of the embedding.
        energies = results["energy" if hasattr(source, "embedding_readout") else "node_energy"]
        return {"energies": energies, "descriptors": results["node_feats"]}
