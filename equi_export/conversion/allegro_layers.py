"""Stand-ins for Allegro's tensor products.

Allegro's tensors are [rows, channels, components]. These layers keep the channels last in memory, as kernels want them,
and hand on transposed views, so nothing is copied between one and the next.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion.errors import NotConvertible
from equi_export.nn.evaluator import Evaluator
from equi_export.polynomial.paths import PathSum, Segment


def _channels_last(x: Tensor, channels: int, components: int) -> Tensor:
    return x.reshape(x.shape[0], channels, components).transpose(1, 2).reshape(x.shape[0], components * channels)


def _channels_first(x: Tensor, channels: int) -> Tensor:
    return x.unflatten(1, (x.shape[1] // channels, channels)).transpose(1, 2)


class Contracter(torch.nn.Module):
    """`allegro.nn._strided.Contracter`"""

    def __init__(self, source: Any) -> None:
        super().__init__()
        if list(inspect.signature(source.forward).parameters) != ["x1", "x2", "idxs"]:
            raise NotConvertible("it takes other arguments than that of Allegro 0.8")
        self.weights, self.mul, self.num_paths = source.weights, source.mul, source.num_paths
        self.path_channel_coupling = source.path_channel_coupling
        self.components = first, second, out = source.base_dim1, source.base_dim2, source.base_dim_out
        couplings = source.w3j.detach().to("cpu", torch.float64)
        if source.w3j_is_ij_diagonal:
            couplings = torch.diag_embed(couplings.reshape(-1, first, out).mT, dim1=1, dim2=2)
        factors = [Segment(0, 0, "iu", (first, self.mul)), Segment(1, 0, "ju", (second, self.mul))]
        output = Segment(0, 0, "ku", (out, self.mul))
        paths = [
            ("ijk", one, [*factors, Segment(2, path * self.mul, "u", (self.mul,))], output)
            for path, one in enumerate(couplings.reshape(-1, first, second, out).numpy())
        ]
        sizes = [first * self.mul, second * self.mul, self.num_paths * self.mul]
        self.f = Evaluator(PathSum.build(sizes, [out * self.mul], paths))

    def forward(self, x1: Tensor, x2: Tensor, idxs: Tensor) -> Tensor:
        weights = self.weights.reshape(-1, self.num_paths).expand(self.mul, -1).T.reshape(1, -1)
        operands = [_channels_last(x, self.mul, components) for x, components in zip((x1, x2), self.components)]
        [output] = self.f([*operands, weights], {1: idxs})
        return _channels_first(output, self.mul)


class WeightedChannels(torch.nn.Module):
    """`allegro.nn._strided.MakeWeightedChannels`: each harmonic, times a weight for each channel."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        if not source.weight_individual_irreps:
            raise NotConvertible("it does not know how many harmonics it takes")
        self.multiplicity_out, self.weight_numel = mul, _ = source.multiplicity_out, source.weight_numel
        self.irreps, self.components = source._rtoi.shape
        factors = [Segment(0, 0, "i", (self.components,)), Segment(1, 0, "lu", (self.irreps, mul))]
        path = ("li", source._rtoi.double().cpu().numpy(), factors, Segment(0, 0, "iu", (self.components, mul)))
        self.f = Evaluator(PathSum.build([self.components, self.weight_numel], [self.components * mul], [path]))

    def forward(self, edge_attr: Tensor, weights: Tensor) -> Tensor:
        [output] = self.f([edge_attr, _channels_last(weights, self.multiplicity_out, self.irreps)])
        return _channels_first(output, self.multiplicity_out)

    def summed(self, edge_attr: Tensor, weights: Tensor, centres: Tensor, atoms: int) -> Tensor:
        """Return the sum over each atom's edges, flat and with the channels last."""
        operands = [edge_attr, _channels_last(weights, self.multiplicity_out, self.irreps)]
        return self.f(operands, None, {0: atoms}, {0: centres})[0]


class Layers(torch.nn.Module):
    """`allegro.nn.Allegro_Module`, with each atom's environment weighted and summed in one kernel."""

    first_layer_env_embed_projection: Any
    avg_num_neighbors_norm: Any
    _env_weighter: WeightedChannels
    latents: torch.nn.ModuleList
    tps: torch.nn.ModuleList

    def __init__(self, source: Any) -> None:
        super().__init__()
        for name, child in source.named_children():
            self.add_module(name, child)
        self.irreps_in, self.irreps_out, self.scalars = source.irreps_in, source.irreps_out, source.num_scalar_features
        self.keys = (source.tensor_basis_in_field, source.tensor_features_in_field, source.scalar_in_field)
        self.result_key = source.scalar_out_field

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
        harmonics, tensors, embedding = (data[key] for key in self.keys)
        centres, atoms = data["edge_index"][0], data["atom_types"].shape[0]
        projected, scalars = self.first_layer_env_embed_projection(embedding), []
        for network, product in zip(self.latents, self.tps):
            scalars.append(projected[:, : self.scalars])
            data["node_features"] = self._env_weighter.summed(harmonics, projected[:, self.scalars :], centres, atoms)
            data = self.avg_num_neighbors_norm(data)
            tensors = product(tensors, _channels_first(data["node_features"], tensors.shape[1]), centres)
            projected = network(torch.cat([*scalars, tensors[:, :, 0]], dim=1))
        data[self.result_key] = torch.cat([*scalars, projected], dim=1)
        return data
