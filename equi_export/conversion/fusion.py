"""Gather, product and scatter as one layer. Each model family keeps the three apart in its own way."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from equi_export.conversion import e3nn_layers
from equi_export.conversion.identity import forward_owner, is_customised
from equi_export.nn.tensor_products import ChannelWiseTensorProduct


def fused(module: Any) -> torch.nn.Module | None:
    """A block whose product is already ours, with its convolution fused; None if it is no such block."""
    library, name = forward_owner(module)
    if library == "mace" and name.startswith("RealAgnostic") and not hasattr(module, "conv_fusion"):
        has_fused_branch = "conv_fusion" in type(module).forward.__code__.co_consts
        if has_fused_branch and isinstance(module.conv_tp, e3nn_layers.TensorProduct | ChannelWiseTensorProduct):
            module.conv_tp, module.conv_fusion = MaceConvolution(module.conv_tp), True
            return module
    if is_customised(module):
        return None
    if (library, name) == ("sevenn", "IrrepsConvolution") and not module.is_parallel:
        return SevenNetConvolution(module) if isinstance(module.convolution, e3nn_layers.TensorProduct) else None
    if (library, name) == ("nequip", "TensorProductScatter"):
        return NequipConvolution(module) if isinstance(module.tp, e3nn_layers.TensorProduct) else None
    return None


class MaceConvolution(torch.nn.Module):
    """Called as MACE calls its own fused convolutions."""

    def __init__(self, product: e3nn_layers.TensorProduct | ChannelWiseTensorProduct) -> None:
        super().__init__()
        self.product = product
        self.weight_numel, self.irreps_out = product.weight_numel, product.irreps_out

    def forward(self, node_feats: Tensor, edge_attrs: Tensor, tp_weights: Tensor, edge_index: Tensor) -> Tensor:
        senders, receivers = edge_index[0], edge_index[1]
        if isinstance(self.product, e3nn_layers.TensorProduct):
            return self.product.convolve(node_feats, edge_attrs, tp_weights, senders, receivers)
        return self.product(node_feats, edge_attrs, tp_weights, senders, None, receivers, node_feats.shape[0])

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        # The unconverted model has the product itself in this place.
        for key in [key for key in state_dict if key.startswith(prefix) and not key.startswith(prefix + "product.")]:
            state_dict[prefix + "product." + key[len(prefix) :]] = state_dict.pop(key)
        super()._load_from_state_dict(state_dict, prefix, *rest)


class SevenNetConvolution(torch.nn.Module):
    """`sevenn.nn.convolution.IrrepsConvolution`"""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.denominator, self.convolution, self.weight_nn = source.denominator, source.convolution, source.weight_nn
        self.keys = (source.key_x, source.key_filter, source.key_weight_input, source.key_edge_idx)

    def forward(self, data: Any) -> Any:
        x, harmonics, embedding, edge_index = (data[key] for key in self.keys)
        messages = self.convolution.convolve(x, harmonics, self.weight_nn(embedding), edge_index[1], edge_index[0])
        data[self.keys[0]] = messages / self.denominator
        return data


class NequipConvolution(torch.nn.Module):
    """`nequip.nn._tp_scatter_base.TensorProductScatter`"""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.tp = source.tp

    def forward(self, x: Tensor, edge_attr: Tensor, edge_weight: Tensor, edge_dst: Tensor, edge_src: Tensor) -> Tensor:
        return self.tp.convolve(x, edge_attr, edge_weight, edge_src, edge_dst)
