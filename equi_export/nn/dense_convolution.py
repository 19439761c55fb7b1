"""A graph convolution with a fully connected product, as DiffDock uses it."""

import itertools
from collections.abc import Sequence

import cuequivariance as cue
import torch
from torch import Tensor

from equi_export.kernels.assertions import checked_index
from equi_export.nn.arguments import LayoutArgument, resolve_irreps, resolve_layout
from equi_export.nn.batch_norm import BatchNorm
from equi_export.nn.tensor_products import FullyConnectedTensorProduct


class FullyConnectedTensorProductConv(torch.nn.Module):
    """Each node's mean or sum, over its edges, of a :class:`~equi_export.FullyConnectedTensorProduct`.

    Args:
        in_irreps, sh_irreps, out_irreps, layout: Of the nodes' features, the edges' harmonics and the output.
        batch_norm: Pass the output through a :class:`BatchNorm`.
        mlp_channels, mlp_activation: The input and hidden widths of a network that gives each edge's weights, from
            `edge_emb` and its two nodes' scalars, and what lies between its layers. Without one, `edge_emb` is those.

    Example:
        >>> irreps = cue.Irreps("O3", "0e + 1o")
        >>> layer = equi_export.layers.FullyConnectedTensorProductConv(*[irreps] * 3, mlp_channels=[6], layout="mul_ir")
        >>> layer(torch.randn(5, 4), torch.randn(9, 4), torch.randn(9, 6), (torch.randint(5, (2, 9)), (5, 5))).shape
        torch.Size([5, 4])
    """

    def __init__(
        self,
        in_irreps: cue.Irreps,
        sh_irreps: cue.Irreps,
        out_irreps: cue.Irreps,
        batch_norm: bool = True,
        mlp_channels: Sequence[int] | None = None,
        mlp_activation: torch.nn.Module | Sequence[torch.nn.Module] | None = torch.nn.GELU(),  # noqa: B008
        layout: LayoutArgument = None,
        use_fallback: bool | None = None,
    ) -> None:
        super().__init__()
        self.in_irreps, self.sh_irreps, self.out_irreps = irreps = resolve_irreps(in_irreps, sh_irreps, out_irreps)
        self.layout = resolve_layout(layout)
        self.tp = FullyConnectedTensorProduct(
            *irreps, layout=self.layout, shared_weights=False, use_fallback=use_fallback
        )
        self.batch_norm = BatchNorm(self.out_irreps, layout=self.layout) if batch_norm else None
        self.mlp = None
        if mlp_channels is not None:
            several = isinstance(mlp_activation, Sequence | torch.nn.Sequential | torch.nn.ModuleList)
            between = list(mlp_activation) if several else [mlp_activation] if mlp_activation else []  # type: ignore[arg-type]
            self.mlp = torch.nn.Sequential()
            for widths in itertools.pairwise([*mlp_channels, self.tp.weight_numel]):
                self.mlp.extend([*(between if len(self.mlp) else []), torch.nn.Linear(*widths)])

    def forward(
        self,
        src_features: Tensor,
        edge_sh: Tensor,
        edge_emb: Tensor,
        graph: tuple[Tensor, tuple[int, int]],
        src_scalars: Tensor | None = None,
        dst_scalars: Tensor | None = None,
        reduce: str = "mean",
        edge_envelope: Tensor | None = None,
    ) -> Tensor:
        """`graph` is ([2, edges] of sources and destinations, (number of sources, of destinations))."""
        if reduce not in ("mean", "sum"):
            raise ValueError(f'reduce must be "mean" or "sum", got {reduce!r}')
        edges, (_, destinations) = graph
        src = checked_index(edges[0].long(), src_features.shape[0], "the graph's source index")
        dst = checked_index(edges[1].long(), destinations, "the graph's destination index")
        ends = [(scalars, index) for scalars, index in ((src_scalars, src), (dst_scalars, dst)) if scalars is not None]
        messages = self.tp(src_features[src], edge_sh, self._weights(edge_emb, ends))
        if edge_envelope is not None:
            messages = messages * edge_envelope.reshape(messages.shape[0], 1)
        out = messages.new_zeros(destinations, messages.shape[1]).index_add(0, dst, messages)
        if reduce == "mean":
            out = out / dst.new_zeros(destinations).index_add(0, dst, torch.ones_like(dst)).clamp(min=1)[:, None]
        return out if self.batch_norm is None else self.batch_norm(out)

    def _weights(self, edge_emb: Tensor, ends: list[tuple[Tensor, Tensor]]) -> Tensor:
        if self.mlp is None:
            return edge_emb
        first, *rest = self.mlp
        widths = [edge_emb.shape[1], *[scalars.shape[1] for scalars, _ in ends]]
        if sum(widths) != first.in_features:
            raise ValueError(f"the MLP takes {first.in_features} features, but the edges and nodes give {widths}")
        # The nodes' share of the first layer is computed once for each node, not for each edge.
        for_edges, *for_ends = first.weight.split(widths, dim=1)  # type: ignore[operator]
        hidden = torch.nn.functional.linear(edge_emb, for_edges, first.bias)  # type: ignore[arg-type]
        for (scalars, index), weight in zip(ends, for_ends):
            hidden = hidden + (scalars @ weight.T)[index]
        for layer in rest:
            hidden = layer(hidden)
        return hidden
