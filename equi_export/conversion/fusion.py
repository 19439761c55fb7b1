"""Blocks of known families, with gather, product and scatter as one layer.

An export finds convolutions in its graph. `convert` and training have no graph, so they go by class.
"""

import copy
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.conversion import allegro_layers, e3nn_layers
from equi_export.conversion.comparison import compare, evaluating
from equi_export.conversion.examples import placement
from equi_export.conversion.identity import forward_owner, is_customised
from equi_export.conversion.mace_magnetic import MAGNETIC_BLOCKS, MagneticInteraction
from equi_export.nn.tensor_products import ChannelWiseTensorProduct

# No edge has its reverse here, so a block that takes senders for receivers gives other values.
_EDGES = ((0, 0, 1, 2, 3), (1, 2, 2, 3, 1))
_NODES = 4


class _Graph:
    """Made-up features on a small graph. Two of these give the same values."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.device, self.dtype = device, dtype
        self.generator = torch.Generator().manual_seed(0)
        self.edge_index = torch.tensor(_EDGES, device=device)

    def on_nodes(self, width: int) -> Tensor:
        return self._random(_NODES, width)

    def on_edges(self, width: int) -> Tensor:
        return self._random(len(_EDGES[0]), width)

    def _random(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device="cpu").to(self.device, self.dtype)


class Fusion(NamedTuple):
    block: torch.nn.Module  # with its convolution fused
    trial: Callable[[Any, Any, _Graph], object]  # runs a block, fused or not, on input that fits the unfused one


def convolution_fusion(block: Any) -> Fusion | None:
    """For a block whose product is already ours, the same block with its convolution fused. Otherwise None."""
    product = e3nn_layers.TensorProduct
    match forward_owner(block):
        case "mace", name if name.startswith("RealAgnostic") and not hasattr(block, "conv_fusion"):
            if isinstance(block.conv_tp, product | ChannelWiseTensorProduct):
                return Fusion(_fused_mace_block(block), _mace_trial)
        case _ if is_customised(block):  # the others get a new block, which would lack the hooks
            return None
        case "mace", name if name in MAGNETIC_BLOCKS:
            if isinstance(block.conv_tp, product) and isinstance(block.magmom_conv_tp, product):
                return Fusion(MagneticInteraction(block), _magnetic_trial)
        case "nequip", "TensorProductScatter" if isinstance(block.tp, product):
            return Fusion(NequipConvolution(block), _nequip_trial)
    return None


def replacement_for_export(block: Any) -> Fusion | None:
    """The blocks that an export has to replace too, for reasons that no pass can mend."""
    match forward_owner(block):
        case _ if is_customised(block):  # the new block would lack the hooks
            return None
        # It counts the atoms with len(), which would fix their number in a trace.
        case "sevenn", "IrrepsConvolution" if not block.is_parallel:
            if isinstance(block.convolution, e3nn_layers.TensorProduct):
                return Fusion(SevenNetConvolution(block), _sevennet_trial)
        # Its gather and its sum are inside layers of its own, with other work in between.
        case "allegro", "Allegro_Module":
            stand_ins = allegro_layers.WeightedChannels | allegro_layers.Contracter
            if all(isinstance(layer, stand_ins) for layer in (block._env_weighter, *block.tps)):
                return Fusion(allegro_layers.Layers(block), _allegro_trial)
    return None


def compare_blocks(fusion: Fusion, source: torch.nn.Module) -> str | None:
    """`compare` for a fused block and the block that does its own gather and scatter."""
    device, dtype = placement(source)

    def run(block: torch.nn.Module) -> object:
        with evaluating(block):
            return fusion.trial(block, source, _Graph(device, dtype or torch.float32))

    return compare(lambda: run(fusion.block), lambda: run(source), device)


def _fused_mace_block(block: Any) -> torch.nn.Module:
    """MACE gives its product the edges if the block has `conv_fusion`. A release that does not fails the trial."""
    fused = copy.copy(block)
    fused._modules = {**block._modules, "conv_tp": MaceConvolution(block.conv_tp)}
    fused.conv_fusion, fused.conv_tp.training = True, block.training
    return fused


def _mace_trial(block: Any, source: Any, graph: _Graph, **further: Tensor) -> object:
    # The class's own method, so that hooks on the block see no made-up input.
    return type(block).forward(
        block,
        node_attrs=graph.on_nodes(source.node_attrs_irreps.dim),
        node_feats=graph.on_nodes(source.node_feats_irreps.dim),
        edge_attrs=graph.on_edges(source.edge_attrs_irreps.dim),
        edge_feats=graph.on_edges(source.edge_feats_irreps.dim),
        edge_index=graph.edge_index,
        **further,
    )


def _magnetic_trial(block: Any, source: Any, graph: _Graph) -> object:
    sizes = graph.on_nodes(source.magmom_node_inv_feats_irreps.dim)
    harmonics = graph.on_nodes(source.magmom_node_attrs_irreps.dim)
    return _mace_trial(block, source, graph, magmom_node_inv_feats=sizes, magmom_node_attrs=harmonics)


def _sevennet_trial(block: Any, source: Any, graph: _Graph) -> Tensor:
    data = {
        source.key_x: graph.on_nodes(source.convolution.irreps_in1.dim),
        source.key_filter: graph.on_edges(source.convolution.irreps_in2.dim),
        source.key_weight_input: graph.on_edges(source.weight_nn.hs[0]),
        source.key_edge_idx: graph.edge_index,
    }
    return block(data)[source.key_x]


def _nequip_trial(block: Any, source: Any, graph: _Graph) -> Tensor:
    return block(
        x=graph.on_nodes(source.tp.irreps_in1.dim),
        edge_attr=graph.on_edges(source.tp.irreps_in2.dim),
        edge_weight=graph.on_edges(source.tp.weight_numel),
        edge_dst=graph.edge_index[0],
        edge_src=graph.edge_index[1],
    )


def _allegro_trial(block: Any, source: Any, graph: _Graph) -> Tensor:
    components, channels = source._env_weighter.components, source.num_tensor_features
    data = {
        "edge_index": graph.edge_index,
        "atom_types": graph.edge_index.new_zeros(_NODES),
        source.tensor_basis_in_field: graph.on_edges(components),
        source.tensor_features_in_field: graph.on_edges(channels * components).unflatten(1, (channels, components)),
        source.scalar_in_field: graph.on_edges(source.irreps_in[source.scalar_in_field].dim),
    }
    return block(data)[source.scalar_out_field]


class MaceConvolution(torch.nn.Module):
    """Called as MACE calls its own fused convolutions."""

    def __init__(self, product: e3nn_layers.TensorProduct | ChannelWiseTensorProduct) -> None:
        super().__init__()
        self.product = product
        self.weight_numel, self.irreps_out = product.weight_numel, product.irreps_out
        self.register_state_dict_post_hook(_save_as_product)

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


def _save_as_product(module: MaceConvolution, state_dict: dict[str, Tensor], prefix: str, metadata: Any) -> None:
    for key in [key for key in state_dict if key.startswith(prefix + "product.")]:
        state_dict[prefix + key.removeprefix(prefix + "product.")] = state_dict.pop(key)


class SevenNetConvolution(torch.nn.Module):
    """`sevenn.nn.convolution.IrrepsConvolution`"""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.denominator, self.convolution, self.weight_nn = source.denominator, source.convolution, source.weight_nn
        self.keys = (source.key_x, source.key_filter, source.key_weight_input, source.key_edge_idx)

    def forward(self, data: dict[str, Tensor]) -> dict[str, Tensor]:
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
