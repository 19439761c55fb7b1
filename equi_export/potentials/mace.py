"""The adapter for mace-torch's `MACE` and `ScaleShiftMACE`. Their blocks run their own `forward`."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.identity import ancestry, forward_owner, is_customised, is_plain_mace_block
from equi_export.package.errors import ExportError
from equi_export.package.extra_inputs import Input
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.choices import choose_head
from equi_export.potentials.global_state import default_dtype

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


class MaceAdapter(Adapter):
    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return any(library == "mace" and "MACE" in name for library, name in ancestry(model))

    def __init__(self, model: Any, head: str | None) -> None:
        owner = forward_owner(model)
        if owner not in {("mace", "MACE"), ("mace", "ScaleShiftMACE")} or is_customised(model):
            raise ExportError(
                f"{type(model).__name__} has a forward method of its own, or hooks, and only those of MACE and "
                "ScaleShiftMACE are known. Pass example `args` to export it under its own signature."
            )
        heads = list(getattr(model, "heads", ["Default"]))
        head = choose_head(heads, head)
        one_hots = torch.eye(len(model.atomic_numbers), dtype=next(model.parameters()).dtype, device=model.r_max.device)
        super().__init__(
            model,
            cutoff=model.r_max.item(),
            layers=len(model.interactions),
            atomic_numbers=model.atomic_numbers.tolist(),
            head=head,
            reference_energies=model.atomic_energies_fn(one_hots)[:, heads.index(head)].tolist(),
            inputs=[_input(*item) for item in (getattr(model, "embedding_specs", None) or {}).items()],
            outputs=["descriptors"],
        )
        irreps = [product.linear.irreps_out for product in model.products]
        self.descriptor_layers = [[int(one.dim), int(one[0].mul)] for one in irreps]
        self.heads = heads
        self.scaled, self.head_index = owner[1] == "ScaleShiftMACE", heads.index(head)

    def _one_hot(self, species: Tensor, dtype: torch.dtype) -> Tensor:
        return (species[:, None] == torch.arange(len(self.atomic_numbers), device=species.device)).to(dtype)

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
        # MACE's edges run the other way: from the neighbour, which sends, to the centre.
        edge_index, vectors = torch.stack([neighbours, centres]), -vectors
        lengths = torch.linalg.norm(vectors, dim=-1, keepdim=True)
        mask = inside[:, None].to(vectors.dtype)
        node_attrs = self._one_hot(species, vectors.dtype)
        heads = torch.full_like(species, self.head_index)

        node_feats = model.node_embedding(node_attrs)
        if inputs:
            graphs = torch.arange(species.shape[0], device=species.device)
            node_feats = node_feats + model.joint_embedding(graphs, inputs)
        embedded = node_feats
        edge_attrs = model.spherical_harmonics(vectors) * mask
        edge_feats, envelope = model.radial_embedding(lengths, node_attrs, edge_index, model.atomic_numbers)
        features = []
        for layer, (interaction, product) in enumerate(zip(model.interactions, model.products)):
            # Past the cutoff, the weights of a plain block vanish with the radial basis. Those of others may not.
            masked = envelope is None and not is_plain_mace_block(interaction)
            node_feats, skip = interaction(
                node_attrs=node_attrs,
                node_feats=node_feats,
                edge_attrs=edge_attrs,
                edge_feats=edge_feats,
                edge_index=edge_index,
                cutoff=mask if masked else envelope,
                first_layer=layer == 0,
                lammps_class=None,
                lammps_natoms=(0, 0),
            )
            node_feats = product(node_feats=node_feats, sc=skip, node_attrs=node_attrs)
            features.append(node_feats)

        read = features[-1:] if len(model.readouts) == 1 else features
        energies: Any = sum(
            readout(x, heads)[:, self.head_index] for readout, x in zip(model.readouts, read, strict=True)
        )
        if hasattr(model, "pair_repulsion"):
            energies = energies + model.pair_repulsion_fn(lengths, node_attrs, edge_index, model.atomic_numbers)
        energies = model.scale_shift(energies, heads) if self.scaled else energies
        if hasattr(model, "embedding_readout"):
            energies = energies + model.embedding_readout(embedded, heads)[:, self.head_index]
        return {"energies": energies, "descriptors": torch.cat(features, dim=1)}

    def source_energies(
        self, source: Any, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, **inputs: Tensor
    ) -> dict[str, Tensor]:
        # With every atom at the origin, MACE's edge vectors are its shifts. Each atom counts as a graph, so that it can
        # have a charge of its own, and because `node_energy` lacks the energy of the embedding.
        atoms = torch.arange(len(species) + 1, device=species.device)
        graph = {
            "positions": vectors.new_zeros(len(species), 3),
            "shifts": -vectors,
            "unit_shifts": torch.zeros_like(vectors),
            "cell": vectors.new_zeros(3 * len(species), 3),
            "edge_index": torch.stack([neighbours, centres]),
            "node_attrs": self._one_hot(species, vectors.dtype),
            "batch": atoms[:-1],
            "ptr": atoms,
            "head": torch.full_like(species, self.head_index),
            **self._embedded(inputs),
        }
        with default_dtype(vectors.dtype):
            results = source(graph, compute_force=False)
        energies = results["energy" if hasattr(source, "embedding_readout") else "node_energy"]
        return {"energies": energies, "descriptors": results["node_feats"]}
