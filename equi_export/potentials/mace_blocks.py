"""What the adapters of all kinds of MACE share: a model's settings, its layers, and the batch that it takes."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.conversion.identity import forward_owner, is_customised, is_plain_mace_block
from equi_export.package.errors import ExportError
from equi_export.package.extra_inputs import Input
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.choices import choose_head

TOTAL_CHARGE = Input("total_charge", default=0.0, key="charge")


def has_forward_of(model: torch.nn.Module, *kinds: str) -> bool:
    return forward_owner(model) in [("mace", kind) for kind in kinds]


def known_forward(model: torch.nn.Module, *kinds: str) -> str:
    """Return which of these classes' `forward` a call of the model runs. Raise if it runs anything else."""
    if not has_forward_of(model, *kinds) or is_customised(model):
        raise ExportError(
            f"{type(model).__name__} has a forward method of its own, or hooks, that equi_export does not know. Write "
            "an equi_export.Adapter for it, or pass example `args` to export it under its own signature."
        )
    return forward_owner(model)[1]


def heads_of(model: Any) -> list[str]:
    return list(getattr(model, "heads", ["Default"]))


def settings_of(model: Any, head: str | None) -> dict[str, Any]:
    """Return the keywords of `Adapter` that every MACE has."""
    head, references = choose_head(heads_of(model), head), None
    if hasattr(model, "atomic_energies_fn"):
        one_hots = torch.eye(len(model.atomic_numbers), dtype=next(model.parameters()).dtype, device=model.r_max.device)
        references = model.atomic_energies_fn(one_hots)[:, heads_of(model).index(str(head))].tolist()
    return {
        "cutoff": model.r_max.item(),
        "layers": len(model.interactions),
        "atomic_numbers": model.atomic_numbers.tolist(),
        "head": head,
        "reference_energies": references,
    }


def descriptor_layers(products: Iterable[Any]) -> list[list[int]]:
    return [[int(one.linear.irreps_out.dim), int(one.linear.irreps_out[0].mul)] for one in products]


class Graph(NamedTuple):
    """What MACE's blocks take of a structure, under their names for it."""

    node_attrs: Tensor
    edge_index: Tensor
    edge_attrs: Tensor
    edge_feats: Tensor
    lengths: Tensor
    envelope: Tensor | None  # None: it is a factor of `edge_feats`
    mask: Tensor

    def for_interaction(self) -> dict[str, Tensor]:
        return {name: getattr(self, name) for name in ("node_attrs", "edge_index", "edge_attrs", "edge_feats")}


class MaceBlocks(Adapter):
    def __init__(self, model: Any, **settings: Any) -> None:
        super().__init__(model, **settings)
        self.heads = heads_of(model)
        self.head_index = self.heads.index(str(self.head))

    def one_hot(self, species: Tensor, dtype: torch.dtype) -> Tensor:
        return (species[:, None] == torch.arange(len(self.atomic_numbers), device=species.device)).to(dtype)

    def graph(self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor) -> Graph:
        # MACE's edges run the other way: from the neighbour, which sends, to the centre.
        edge_index, vectors = torch.stack([neighbours, centres]), -vectors
        lengths = torch.linalg.norm(vectors, dim=-1, keepdim=True)
        mask, node_attrs = inside[:, None].to(vectors.dtype), self.one_hot(species, vectors.dtype)
        edge_attrs = self.model.spherical_harmonics(vectors) * mask
        edge_feats, envelope = self.model.radial_embedding(lengths, node_attrs, edge_index, self.model.atomic_numbers)
        return Graph(node_attrs, edge_index, edge_attrs, edge_feats, lengths, envelope, mask)

    def features(self, graph: Graph, node_feats: Tensor) -> list[Tensor]:
        """Return the atoms' features after each layer."""
        features = []
        for layer, (interaction, product) in enumerate(zip(self.model.interactions, self.model.products)):
            # Past the cutoff, the weights of a plain block vanish with the radial basis. Those of others may not.
            masked = graph.envelope is None and not is_plain_mace_block(interaction)
            node_feats, skip = interaction(
                **graph.for_interaction(),
                node_feats=node_feats,
                cutoff=graph.mask if masked else graph.envelope,
                first_layer=layer == 0,
                lammps_class=None,
                lammps_natoms=(0, 0),
            )
            node_feats = product(node_feats=node_feats, sc=skip, node_attrs=graph.node_attrs)
            features.append(node_feats)
        return features

    def with_repulsion(self, graph: Graph, energies: Tensor) -> Tensor:
        model = self.model
        if not hasattr(model, "pair_repulsion"):
            return energies
        return energies + model.pair_repulsion_fn(
            graph.lengths, graph.node_attrs, graph.edge_index, model.atomic_numbers
        )

    def batch(
        self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, positions: Tensor | None = None
    ) -> dict[str, Tensor]:
        """Return an input for the model's own `forward`, with the atoms at the origin unless `positions` are given.

        Each atom counts as a graph, so that it can have a charge of its own, and gets its own share of each result.
        """
        atoms = torch.arange(len(species) + 1, device=species.device)
        positions = vectors.new_zeros(len(species), 3) if positions is None else positions
        return {
            "positions": positions.detach(),
            "shifts": (positions[neighbours] - positions[centres]).detach() - vectors,
            "unit_shifts": torch.zeros_like(vectors),
            "cell": vectors.new_zeros(3 * len(species), 3),
            "edge_index": torch.stack([neighbours, centres]),
            "node_attrs": self.one_hot(species, vectors.dtype),
            "batch": atoms[:-1],
            "ptr": atoms,
            "head": torch.full_like(species, self.head_index),
        }
