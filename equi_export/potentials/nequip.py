"""The adapter for NequIP's `GraphModel`."""

from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.identity import ancestry, forward_owner
from equi_export.package.elements import SYMBOLS
from equi_export.package.errors import ExportError
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.choices import choose_head


class NequipAdapter(Adapter):
    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return ("nequip", "GraphModel") in ancestry(model)

    def __init__(self, model: Any, head: str | None) -> None:
        names = model.metadata["type_names"].split()
        if unknown := [name for name in names if name not in SYMBOLS]:
            raise ExportError(
                f"a package takes atomic numbers, but this NequIP's type {unknown[0]!r} is not an element"
            )
        units = {round(float(m._qqr2exesquare)) for m in model.modules() if hasattr(m, "_qqr2exesquare")}
        if units - {7}:  # half of e² in eV Å
            raise ExportError("a package works in eV and Å, but this NequIP's ZBL term is in other units")
        super().__init__(
            model,
            cutoff=float(model.metadata["r_max"]),
            layers=max(1, sum(forward_owner(module) == ("nequip", "InteractionBlock") for module in model.modules())),
            atomic_numbers=[SYMBOLS.index(name) for name in names],
            head=choose_head([], head),
        )

    def cast(self, dtype: torch.dtype) -> None:
        # NequIP keeps its shifts and its edge geometry in float64 beside a float32 network.
        narrow = self.model.model_dtype
        self._apply(lambda x: x.to(dtype) if x.dtype == narrow else x)
        for module in self.model.modules():
            for name in vars(module).keys() & {"_output_dtype", "model_dtype"}:
                setattr(module, name, dtype)

    def forward(self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor) -> Tensor:
        # NequIP's envelope ends at the cutoff, so `inside` is not needed.
        return self.source_energies(self.model, species, centres, neighbours, vectors)

    def source_energies(
        self, source: Any, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, **_: Tensor
    ) -> Tensor:
        network = source.model
        if forward_owner(network) == ("nequip", "ForceStressOutput"):
            network = network.func
        data = {"atom_types": species, "edge_index": torch.stack([centres, neighbours]), "edge_vectors": vectors}
        return network(data)["atomic_energy"][:, 0]
