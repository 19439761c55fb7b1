"""The pairs of elements that a model's radial functions tell apart."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor, fx

from equi_export.compiler.analysis.dependence import On, Rows, dependence_of
from equi_export.compiler.analysis.probe import Probe, along_x
from equi_export.compiler.analysis.walk import row_axis, rows_first
from equi_export.compiler.graph import EnergyGraph, tensors_of


def _pair_values(part: fx.GraphModule, count: int, grid: Tensor) -> Tensor:
    """Return all that the radial functions learn of each ordered pair of species, as a row for each.

    These are the values that depend on the elements alone, where they first meet the length. Two pairs with equal rows
    have the same functions at every length.
    """
    meeting = [node for node in part.graph.nodes if tensors_of(node) and On.LENGTH in dependence_of(node).on]
    operands = dict.fromkeys(x for node in meeting for x in node.all_input_nodes if tensors_of(x))
    sources = [node for node in operands if dependence_of(node).on == On.ELEMENTS]
    if any(dependence_of(node).rows is not Rows.EDGE for node in sources):
        return grid
    lengths = torch.ones(len(grid), dtype=torch.float64)
    probe = Probe(part, torch.arange(count), *grid.T.contiguous(), along_x(lengths), lengths > 0)
    values = [rows_first(probe[x], row_axis(x.meta["val"]), dependence_of(x).packing).double() for x in sources]
    return torch.cat([lengths[:, None], *values], dim=1)


class Pairs(torch.nn.Module):
    """Gives each edge the number of its pair. Pairs that have the same functions share a number."""

    def __init__(self, part: EnergyGraph) -> None:
        super().__init__()
        self.count, self.cutoff = part.count, part.cutoff
        grid = torch.cartesian_prod(torch.arange(part.count), torch.arange(part.count))
        distinct, numbers = _pair_values(part.module, part.count, grid).unique(dim=0, return_inverse=True)
        examples = numbers.new_zeros(len(distinct)).scatter_reduce(0, numbers, torch.arange(len(grid)), "amax")
        self.ends, self.numbers = torch.nn.Buffer(grid[examples].T.contiguous()), torch.nn.Buffer(numbers)

    def forward(self, species: Tensor, centres: Tensor, neighbours: Tensor) -> Tensor:
        if self.ends.shape[1] == 1:
            return torch.zeros_like(centres)
        return self.numbers[species[centres] * self.count + species[neighbours]]

    def evaluate(self, part: Callable[..., Sequence[Tensor]], ends: Tensor, lengths: Tensor) -> list[Tensor]:
        """Return the functions of `part` for edges between the species `ends`."""
        species = torch.arange(self.count, device=lengths.device)
        inside = lengths < self.cutoff + 1  # edges past the cutoff were moved far beyond it
        outputs = part(species, ends[0], ends[1], along_x(lengths), inside)
        return [y.reshape(y.shape[0], math.prod(y.shape[1:])) for y in outputs]

    def with_slopes(
        self, part: Callable[..., Sequence[Tensor]], pairs: Tensor, lengths: Tensor
    ) -> list[tuple[Tensor, Tensor]]:
        with torch.enable_grad():
            lengths = lengths.detach().requires_grad_()
            values = self.evaluate(part, self.ends[:, pairs], lengths)
            # The transpose of a backward pass is a forward one, and only that remains in a traced graph.
            cotangents = [torch.zeros_like(y, requires_grad=True) for y in values]
            [gradient] = torch.autograd.grad(values, lengths, cotangents, create_graph=True)
            slopes = torch.autograd.grad(gradient, cotangents, torch.ones_like(lengths))
        return [(y.detach(), slope) for y, slope in zip(values, slopes)]
