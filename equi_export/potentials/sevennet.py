"""The adapter for SevenNet. A multi-fidelity model's modalities are its heads."""

import contextlib
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.fusion import SevenNetConvolution
from equi_export.conversion.identity import ancestry, forward_owner
from equi_export.package.errors import ExportError
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.choices import choose_head

# The contract supplies edge vectors, and does its own sums and derivatives.
_REPLACED = {
    ("sevenn", name)
    for name in ("EdgePreprocess", "AtomReduce", "ForceOutput", "ForceStressOutput", "ForceStressOutputFromEdge")
}
_GATE = ("sevenn", "EquivariantGate")  # it ends each layer, and gives its scalars first


class SevenNetAdapter(Adapter):
    has_descriptors = True

    @staticmethod
    def recognises(model: torch.nn.Module) -> bool:
        return ("sevenn", "AtomGraphSequential") in ancestry(model)

    def __init__(self, model: Any, head: str | None) -> None:
        if forward_owner(model) != ("sevenn", "AtomGraphSequential") or not model.type_map:
            raise ExportError(
                "only a SevenNet with its own forward method and a type map can be exported as a potential"
            )
        owners = [forward_owner(module) for module in model]
        convolutions = sum(isinstance(module, SevenNetConvolution) for module in model)
        gates = [module.gate.irreps_out for module in model if forward_owner(module) == _GATE]
        super().__init__(
            model,
            cutoff=model.cutoff,
            layers=convolutions + sum(library == "sevenn" and "Convolution" in name for library, name in owners),
            atomic_numbers=sorted(model.type_map, key=model.type_map.get),
            head=choose_head(list(model.modal_map or []), head),
            outputs=["descriptors"],
        )
        self.descriptor_layers = [[one.dim, sum(mul for mul, irrep in one if irrep.l == 0)] for one in gates]
        self.heads = list(model.modal_map or [])
        if any(owner not in _REPLACED for owner in owners[owners.index(("sevenn", "AtomReduce")) :]):
            raise ExportError("this SevenNet has a module after its sum over atoms, which a package cannot run")
        # A structure runs as a batch of one. Otherwise SevenNet takes len() of its features, which would fix that size.
        model.set_is_batch_data(True)

    def _data(self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor) -> dict[str, Any]:
        from sevenn import _keys as keys

        data = {
            keys.NODE_FEATURE: species,
            keys.EDGE_IDX: torch.stack([centres, neighbours]),
            keys.EDGE_VEC: vectors,
            keys.BATCH: torch.zeros_like(species),
        }
        if self.head is not None:
            data[keys.MODAL_TYPE] = species.new_full((1,), self.model.modal_map[self.head])
        return data

    def forward(self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor) -> Any:
        from sevenn import _keys as keys

        data, features = self._data(species, centres, neighbours, vectors), []
        for module in self.model:
            if forward_owner(module) not in _REPLACED:
                data = module(data)
            if forward_owner(module) == ("sevenn", "EdgeEmbedding"):  # its envelopes rise again past the cutoff
                data[keys.EDGE_ATTR] = data[keys.EDGE_ATTR] * inside[:, None]
            if forward_owner(module) == _GATE:
                features.append(data[keys.NODE_FEATURE])
        return {"energies": data[keys.ATOMIC_ENERGY][:, 0], "descriptors": torch.cat(features, dim=1)}

    def source_energies(
        self, source: Any, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, **_: Tensor
    ) -> dict[str, Tensor]:
        from sevenn import _keys as keys

        source.set_is_batch_data(True)
        source.eval_type_map = source.eval_modal_map = False
        source.key_grad = None
        for name, module in list(source.named_children()):
            if forward_owner(module) in _REPLACED:
                source.delete_module_by_key(name)
        features: list[Tensor] = []
        with contextlib.ExitStack() as hooks:
            for gate in (module for module in source if forward_owner(module) == _GATE):
                hooks.enter_context(gate.register_forward_hook(lambda *x: features.append(x[2][keys.NODE_FEATURE])))
            energies = source(self._data(species, centres, neighbours, vectors))[keys.ATOMIC_ENERGY][:, 0]
        return {"energies": energies, "descriptors": torch.cat(features, dim=1)}
