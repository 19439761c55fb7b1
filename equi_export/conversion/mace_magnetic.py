"""The interaction blocks of the magnetic MACEs, with their gathers and their sum inside the kernels."""

from typing import Any

import torch
from torch import Tensor

MAGNETIC_BLOCKS = (
    "MagneticRealAgnosticSpinOrbitCoupledDensityInteractionBlock",
    "MagneticRealAgnosticResidueSpinOrbitCoupledDensityInteractionBlock",
)


class MagneticInteraction(torch.nn.Module):
    """Couples a sender's features with the edge's direction, and the result with the sender's magnetic moment.

    It has the source's layers under their own names. Between the two products, rows stay in the kernels' layout.
    """

    def __init__(self, source: Any) -> None:
        super().__init__()
        for name, layer in source.named_children():
            self.add_module(name, layer)
        for name, buffer in source.named_buffers(recurse=False):  # which only the state dict needs
            self.register_buffer(name, buffer)

    def forward(
        self: Any,
        node_attrs: Tensor,
        node_feats: Tensor,
        edge_attrs: Tensor,
        edge_feats: Tensor,
        edge_index: Tensor,
        magmom_node_inv_feats: Tensor,
        magmom_node_attrs: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        (senders, receivers), atoms = edge_index, node_feats.shape[0]
        spatial, magnetic = self.conv_tp, self.magmom_conv_tp
        scalars = torch.cat([edge_feats, magmom_node_inv_feats[senders]], dim=1)
        sent = spatial.transpose_in1(self.linear_up(node_feats))
        [on_edges] = spatial.f([sent, edge_attrs, self.conv_tp_weights(scalars)], {0: senders})
        operands = [on_edges, magmom_node_attrs, self.conv_tp_weights_magmom(scalars)]
        [received] = magnetic.f(operands, {1: senders}, {0: atoms}, {0: receivers})
        crowding = node_feats.new_ones(atoms, 1).index_add(0, receivers, self.density_fn(edge_feats).square().tanh())
        messages = self.magmom_linear(magnetic.transpose_out(received)) / crowding
        if hasattr(self, "skip_tp"):
            return self.reshape(messages), self.skip_tp(node_feats, node_attrs)
        return self.reshape(self.magmom_skip_tp(messages, node_attrs)), None
