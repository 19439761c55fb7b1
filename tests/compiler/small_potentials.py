"""Potentials in plain torch, put together from a few steps, for the tests of the analysis and of verification."""

import torch

import equi_export

WIDTH = 4


class Assembled(torch.nn.Module):
    """Each step takes (model, features, edges) and returns new features. `layers` is what its adapter claims."""

    def __init__(self, *steps, layers=1, elements=(1, 8), reference_energy=0.0, adapter_error=None):
        super().__init__()
        self.steps, self.layers, self.elements, self.cutoff = steps, layers, elements, 4.0
        self.reference_energy, self.adapter_error = reference_energy, adapter_error
        self.embedding = torch.nn.Embedding(len(elements), WIDTH)
        self.mix = torch.nn.Linear(WIDTH, WIDTH)
        self.network = torch.nn.Sequential(torch.nn.Linear(1, 6), torch.nn.Tanh(), torch.nn.Linear(6, WIDTH))

    def radial(self, lengths, inputs=None):
        return self.network(lengths if inputs is None else inputs) * (1 - lengths / self.cutoff).clamp(min=0) ** 3 * 9

    def forward(self, *arguments):
        edges = Edges(*arguments)
        x = self.embedding(edges.species)
        for step in self.steps:
            x = step(self, x, edges)
        return x.sum(1)


class Edges:
    def __init__(self, species, centres, neighbours, vectors):
        self.species, self.i, self.j, self.vectors = species, centres, neighbours, vectors
        self.lengths = vectors.norm(dim=1, keepdim=True)


class AssembledAdapter(equi_export.Adapter):
    @staticmethod
    def recognises(model):
        return isinstance(model, Assembled)

    def __init__(self, model, head):
        energies = [model.reference_energy] * len(model.elements)
        super().__init__(
            model, cutoff=model.cutoff, layers=model.layers, atomic_numbers=model.elements, reference_energies=energies
        )

    def forward(self, species, centres, neighbours, vectors, inside):
        energies = self.model(species, centres, neighbours, vectors)
        return energies + self.model.adapter_error(species) if self.model.adapter_error else energies

    def source_energies(self, source, *arguments):
        return source(*arguments) + source.reference_energy


def summed(x, index, messages):
    return (x + torch.zeros_like(x).index_add(0, index, messages)).tanh()


def convolution(m, x, e):
    return summed(x, e.i, x[e.j] * m.radial(e.lengths))


def onto_neighbours(m, x, e):
    return summed(x, e.j, x[e.i] * m.radial(e.lengths))


def _by_scatter_add(m, x, e):
    ends = torch.stack([e.j, e.i]).flip(0)
    lengths = torch.einsum("ei,ei->e", e.vectors, e.vectors).sqrt()[:, None]
    messages = x.index_select(0, ends[1]) * m.radial(lengths)
    return x.scatter_add(0, ends[0][:, None].expand_as(messages), messages).tanh()


def _by_pair(m, x, e):
    first, second = e.species[torch.stack([e.i, e.j]).view(-1)].view(2, -1)
    x_, y, z = e.vectors.unbind(1)
    lengths = (x_ * x_ + y**2 + z.square()).sqrt()[:, None]
    return summed(x, e.i, x[e.j] * m.radial(lengths, lengths * (1 + 2 * first + second)[:, None]))


def _by_direction(m, x, e):
    stretched = (e.vectors * e.vectors.new_tensor([1, 1, 1.1])).norm(dim=1, keepdim=True)
    return summed(x, e.i, x[e.j] * m.radial(e.lengths, stretched))


def _by_attention(m, x, e):
    weights = m.radial(e.lengths, e.lengths + x[e.i].mean(1, keepdim=True)).square()
    return summed(x, e.i, x[e.j] * weights / (1 + torch.zeros_like(x).index_add(0, e.i, weights))[e.i])


def _in_flat_rows(m, x, e):
    return (x.reshape(-1, 2) @ m.mix.weight[:2, :2]).T.contiguous().T.reshape(-1, WIDTH)


def _by_own_row(m, x, e):
    return x * x[torch.arange(x.shape[0]), e.species % WIDTH][:, None].cos()


def by_largest_embedding(m, x, e):
    return summed(x, e.i, x[e.j] * m.radial(e.lengths, e.lengths * m.embedding(e.species).amax(0)[0]))


# Each with the hops that it adds.
LOCAL_STEPS = {
    "convolution": (convolution, 1),
    "scatter_add, and a length from a product": (_by_scatter_add, 1),
    "ordered pairs, and a length from components": (_by_pair, 1),
    "direction": (_by_direction, 1),
    "attention": (_by_attention, 1),
    "linear": (lambda m, x, e: m.mix(x), 0),
    "element's factor": (lambda m, x, e: x * m.embedding(e.species).sigmoid(), 0),
    "softmax": (lambda m, x, e: torch.cat([x[:, 2:], x[:, :2].softmax(1)], 1), 0),
    "flat rows": (_in_flat_rows, 0),
    "own row": (_by_own_row, 0),
}
# Some of these leave most samples as they are.
GLOBAL_STEPS = {
    "mean": lambda m, x, e: x * x.mean(0),
    "largest embedding": by_largest_embedding,
    "number of atoms": lambda m, x, e: x + 1 / x.shape[0],
    "running sum": lambda m, x, e: x + 0.1 * x.cumsum(0),
    "longest edge": lambda m, x, e: summed(x, e.i, m.radial(e.lengths, e.lengths + e.lengths.square().sum() / 1e4)),
    "sum for each element": lambda m, x, e: x + x.new_zeros(2, WIDTH).index_add(0, e.species, x)[e.species].sin(),
    "overlap matrix": lambda m, x, e: x @ (x.T @ x).sin(),
}
