"""Radial weights computed once for each pair of atoms, and read by both of its edges.

The edges i→j and j→i have the same length wherever the atoms are. So if the radial basis treats the
two elements alike, the energy is the same function of positions and cell, with the same derivatives.

A package shares by length instead, and computes each function's slope beside its value. Training cannot: it
differentiates twice through the shared rows, and two edges that are equally long by chance have different derivatives.
"""

import logging
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion import e3nn_layers
from equi_export.conversion.identity import is_plain_mace_block


class EdgePairs(torch.nn.Module):
    """Picks the rows of the radial basis that need weights. Both tensors are None if each edge keeps its own."""

    def __init__(self) -> None:
        super().__init__()
        self.has_warned = False
        self.kept_edges: Tensor | None = None  # one edge of each pair
        self.pair_of_edge: Tensor | None = None

    def start_batch(self, data: Mapping[str, Tensor], share: bool) -> None:
        self.kept_edges = self.pair_of_edge = None
        if share and data["edge_index"].numel():
            self.kept_edges, self.pair_of_edge = find_pairs(data["edge_index"], data["unit_shifts"])

    def forward(self, basis: Tensor) -> Tensor:
        if self.kept_edges is None or self.pair_of_edge is None:
            return basis
        kept = basis.index_select(0, self.kept_edges)
        # Vector and scalar code may round the two edges' values differently.
        tolerance = 1024 * torch.finfo(basis.dtype).eps * basis.detach().abs().max().item()
        if torch.allclose(kept.detach()[self.pair_of_edge], basis.detach(), rtol=0, atol=tolerance):
            return kept
        if not self.has_warned:
            logging.warning("equi_export: the radial basis differs between i→j and j→i, so edges share no weights")
        self.has_warned, self.kept_edges, self.pair_of_edge = True, None, None
        return basis


def find_pairs(edge_index: Tensor, unit_shifts: Tensor) -> tuple[Tensor, Tensor]:
    """Return one edge of each pair, and each edge's pair. An edge without its reverse is a pair by itself."""
    first, second = edge_index.long()
    shifts = unit_shifts.round().long()
    atoms, span = int(edge_index.max()) + 1, 2 * int(shifts.abs().max()) + 1
    edges = torch.arange(len(first), device=first.device)
    if atoms**2 * span**3 >= 2**63:  # atoms thousands of cells from home: no room for the keys below
        return edges, edges
    image = (shifts[:, 0] * span + shifts[:, 1]) * span + shifts[:, 2]
    keys = torch.minimum((first * atoms + second) * span**3 + image, (second * atoms + first) * span**3 - image)
    distinct, pair_of_edge = keys.unique(return_inverse=True)
    return torch.full_like(distinct, len(edges)).scatter_reduce(0, pair_of_edge, edges, "amin"), pair_of_edge


def share_radial_networks(model: Any, pairs: EdgePairs) -> int:
    """Make the blocks of a converted MACE share where they can, and return how many do."""
    # Without `apply_cutoff`, a block multiplies its weights by a value for each edge.
    if not getattr(model.radial_embedding, "apply_cutoff", True):
        return 0
    blocks = [
        block
        for block in model.interactions
        if is_plain_mace_block(block) and isinstance(block.conv_tp.product, e3nn_layers.TensorProduct)
    ]
    for block in blocks:
        block.conv_tp_weights = torch.nn.Sequential(pairs, block.conv_tp_weights)
        block.conv_tp = _PairConvolution(block.conv_tp.product, pairs)
    return len(blocks)


class _PairConvolution(torch.nn.Module):
    def __init__(self, product: e3nn_layers.TensorProduct, pairs: EdgePairs) -> None:
        super().__init__()
        self.product, self.pairs = product, pairs

    def forward(self, node_feats: Tensor, edge_attrs: Tensor, weights: Tensor, edge_index: Tensor) -> Tensor:
        senders, receivers = edge_index
        return self.product.convolve(node_feats, edge_attrs, weights, senders, receivers, self.pairs.pair_of_edge)
