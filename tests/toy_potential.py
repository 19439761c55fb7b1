"""A user's own potential, built on the drop-ins, with its adapter."""

import cuequivariance as cue
import torch

import equi_export
from equi_export.potentials.structures import cluster


class ToyPotential(torch.nn.Module):
    def __init__(self, channels=8):
        super().__init__()
        self.cutoff, self.elements = 4.0, [1, 8]
        scalars, harmonics = cue.Irreps("O3", f"{channels}x0e"), cue.Irreps("O3", "0e+1o+2e")
        self.embedding = torch.nn.Embedding(2, channels)
        self.harmonics = equi_export.SphericalHarmonics([0, 1, 2])
        self.convolution = equi_export.ChannelWiseTensorProduct(
            scalars, harmonics, layout=cue.ir_mul, shared_weights=False
        )
        self.radial = torch.nn.Sequential(
            torch.nn.Linear(1, 6), torch.nn.SiLU(), torch.nn.Linear(6, self.convolution.weight_numel, bias=False)
        )
        self.mix = equi_export.Linear(channels * harmonics, channels * harmonics, layout=cue.ir_mul)
        self.contraction = equi_export.SymmetricContraction(channels * harmonics, scalars, 2, 2, layout=cue.ir_mul)

    def forward(self, species, centres, neighbours, vectors):
        lengths = vectors.norm(dim=1, keepdim=True)
        weights = self.radial(lengths) * (1 - lengths / self.cutoff).clamp(min=0) ** 3
        messages = self.convolution(
            self.embedding(species), self.harmonics(vectors), weights, neighbours, None, centres, species.shape[0]
        )
        return self.contraction(self.mix(messages), species).sum(1)


class ToyAdapter(equi_export.Adapter):
    @staticmethod
    def recognises(model):
        return isinstance(model, ToyPotential)

    def __init__(self, model, head):
        super().__init__(
            model, cutoff=model.cutoff, layers=1, atomic_numbers=model.elements, reference_energies=[-1.0, -9.0]
        )

    def forward(self, species, centres, neighbours, vectors, inside):
        return self.model(species, centres, neighbours, vectors)


def toy_graph(atoms):
    numbers, edge_index, vectors, owned = cluster(atoms, 1.6, [1, 8], 4.5)
    return numbers, edge_index, vectors.float(), owned
