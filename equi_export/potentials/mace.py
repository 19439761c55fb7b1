"""The adapter for mace-torch's `MACE` and `ScaleShiftMACE`. Their blocks run their own `forward`."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.identity import ancestry, forward_owner, is_customised
from equi_export.package.errors import ExportError
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.choices import choose_head

# Blocks whose radial networks have no bias, so that they vanish with the radial basis.
_VANISHING_BLOCKS = {
    ("mace", "RealAgnosticInteractionBlock"),
    ("mace", "RealAgnosticResidualInteractionBlock"),
    ("mace", "RealAgnosticDensityInteractionBlock"),
    ("mace", "RealAgnosticDensityResidualInteractionBlock"),
}


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    """MACE's ZBL term computes in torch's default type, which its calculator sets to the model's."""
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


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
        if hasattr(model, "joint_embedding"):
            raise ExportError(
                f"this MACE embeds {', '.join(model.embedding_specs)}, which a potential's package has no input for"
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
        )
        self.scaled, self.head_index = owner[1] == "ScaleShiftMACE", heads.index(head)

    def _one_hot(self, species: Tensor, dtype: torch.dtype) -> Tensor:
        return (species[:, None] == torch.arange(len(self.atomic_numbers), device=species.device)).to(dtype)

    def forward(self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor) -> Tensor:
        with default_dtype(vectors.dtype):
            return self._energies(species, centres, neighbours, vectors, inside)

    def _energies(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor
    ) -> Tensor:
        model = self.model
        # MACE's edges run the other way: from the neighbour, which sends, to the centre.
        edge_index, vectors = torch.stack([neighbours, centres]), -vectors
        lengths = torch.linalg.norm(vectors, dim=-1, keepdim=True)
        mask = inside[:, None].to(vectors.dtype)
        node_attrs = self._one_hot(species, vectors.dtype)
        heads = torch.full_like(species, self.head_index)

        node_feats = model.node_embedding(node_attrs)
        edge_attrs = model.spherical_harmonics(vectors) * mask
        edge_feats, envelope = model.radial_embedding(lengths, node_attrs, edge_index, model.atomic_numbers)
        features = []
        for layer, (interaction, product) in enumerate(zip(model.interactions, model.products)):
            masked = envelope is None and forward_owner(interaction) not in _VANISHING_BLOCKS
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
        return model.scale_shift(energies, heads) if self.scaled else energies

    def source_energies(
        self, source: torch.nn.Module, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor
    ) -> Tensor:
        # With every atom at the origin, MACE's edge vectors are its shifts.
        graph = {
            "positions": vectors.new_zeros(len(species), 3),
            "shifts": -vectors,
            "unit_shifts": torch.zeros_like(vectors),
            "cell": vectors.new_zeros(3, 3),
            "edge_index": torch.stack([neighbours, centres]),
            "node_attrs": self._one_hot(species, vectors.dtype),
            "batch": torch.zeros_like(species),
            "ptr": species.new_tensor([0, len(species)]),
            "head": species.new_tensor([self.head_index]),
        }
        with default_dtype(vectors.dtype):
            return source(graph, compute_force=False)["node_energy"]
