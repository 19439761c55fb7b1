"""A potential that also gives each atom's centroid virial, from which the heat flux follows.

Atom j's is the sum over all atoms i of (r_i - r_j) ⊗ dE_i/dr_j. The vector from j to i is the sum of the hops that a
message takes between them. So the backward pass runs three more times, once for each component of that vector, and
each hop adds that component of its own vector times the ordinary cotangent. No position is needed.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from equi_export.package import fields
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.contract import Potential, source_outputs


class Hops:
    """Collects, during one call, what the hops of messages add to the three further backward passes."""

    def __init__(self) -> None:
        self.marked: list[tuple[Tensor, Tensor]] = []
        # Values, each with its three cotangents. It is None but in the ordinary backward pass, when kernels add to it.
        self.sources: list[tuple[Tensor, Sequence[Tensor]]] | None = None

    def mark(self, value: Tensor, ways: Tensor) -> Tensor:
        """Return `value`, whose entries travel along `ways`. Those line up with its first axes, and end in x, y, z."""
        if value.requires_grad:
            value = value.view_as(value)  # other users of the value make no hop
            self.marked.append((value, ways))
        return value

    def differentiate(self, energies: Tensor, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """Return each edge's gradient, and that times the vector from the edge's centre to each energy's atom."""
        marked, sources = self.marked, []  # type: ignore[var-annotated]
        self.marked, self.sources = [], sources
        wanted = [vectors, *(value for value, _ in marked)]
        gradients, *cotangents = _gradients([energies], wanted, [torch.ones_like(energies)])
        self.sources = None
        for (value, ways), cotangent in zip(marked, cotangents):
            shape = (*ways.shape[:-1], *[1] * (value.ndim + 1 - ways.ndim))
            sources.append((value, [cotangent * way.reshape(shape).to(value.dtype) for way in ways.unbind(-1)]))
        if not sources:
            return gradients, gradients.new_zeros(gradients.shape[0], 3, 3)
        values, by_axis = [value for value, _ in sources], zip(*(three for _, three in sources))
        return gradients, torch.stack([_gradients(values, [vectors], given)[0] for given in by_axis], 1)


def _gradients(outputs: Sequence[Tensor], inputs: Sequence[Tensor], cotangents: Sequence[Tensor]) -> Sequence[Tensor]:
    return torch.autograd.grad(outputs, inputs, cotangents, retain_graph=True, materialize_grads=True)


class FluxPotential(Potential):
    hops: Hops  # which the nodes of `energy` report to

    def differentiate(
        self, energies: Tensor, vectors: Tensor, centres: Tensor, neighbours: Tensor, atoms: int
    ) -> tuple[Tensor, dict[str, Tensor]]:
        gradients, moments = self.hops.differentiate(energies, vectors)
        of_neighbours = moments - vectors.detach()[:, :, None] * gradients[:, None, :]
        virials = moments.new_zeros(atoms, 3, 3).index_add(0, neighbours, of_neighbours).index_add(0, centres, -moments)
        return gradients, {fields.CENTROID_VIRIALS: virials}


def source_outputs_with_flux(
    adapter: Adapter, source: torch.nn.Module, *inputs: Tensor, outputs: Sequence[str] = ()
) -> dict[str, Tensor]:
    """`source_outputs` and the centroid virials by their definition, for a graph that is not periodic."""
    given, results = fields.by_name(inputs), source_outputs(adapter, source, *inputs, outputs=outputs)
    rows = []
    for coordinates in _positions(given["edge_index"], given["edge_vectors"], len(given["owned"])).T:
        weighted = fields.inputs_from(*fields.extras_of(inputs), **{**given, "owned": given["owned"] * coordinates})
        rows.append(coordinates[:, None] * results["forces"] - source_outputs(adapter, source, *weighted)["forces"])
    return {**results, fields.CENTROID_VIRIALS: torch.stack(rows, 1)}


def _positions(edge_index: Tensor, vectors: Tensor, atoms: int) -> Tensor:
    """Return positions that have these edges, with each connected part around the origin."""
    centres, neighbours = torch.eye(atoms, dtype=torch.float64, device="cpu")[edge_index.cpu()]
    return (torch.linalg.pinv(neighbours - centres, rtol=1e-9) @ vectors.detach().cpu().double()).to(vectors)
