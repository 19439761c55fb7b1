"""A user's own MACE-style model, with each usual spelling of its convolution. All spellings have the same weights."""

import cuequivariance as cue
import torch

import equi_export


def _repeated(index, like):
    return index[:, None].expand(-1, like.shape[1])


def _in_place(messages, receivers, count):
    total = messages.new_zeros(count, messages.shape[1])
    total.scatter_add_(0, receivers.unsqueeze(-1).expand_as(messages), messages)
    return total


def _zeros(messages, count):
    return torch.zeros(count, messages.shape[1], dtype=messages.dtype, device=messages.device)


GATHERS = {
    "x[senders]": lambda x, senders: x[senders],
    "index_select": lambda x, senders: x.index_select(0, senders),
    "gather": lambda x, senders: x.gather(0, _repeated(senders, x)),
}
SUMS = {
    "index_add": lambda m, receivers, n: _zeros(m, n).index_add(0, receivers, m),
    "scatter_add": _in_place,
    "scatter_reduce": lambda m, receivers, n: _zeros(m, n).scatter_reduce(0, _repeated(receivers, m), m, "sum"),
    "index_put": lambda m, receivers, n: _zeros(m, n).index_put((receivers,), m, accumulate=True),
}
PRODUCTS = ("ir_mul", "mul_ir", "e3nn")


class Convolution(torch.nn.Module):
    """Without a `gather` and a `total`, the product gets the indices."""

    def __init__(self, features, harmonics, product, gather, total):
        super().__init__()
        self.gather, self.total, self.is_e3nn = gather, total, product == "e3nn"
        layout = "mul_ir" if self.is_e3nn else product
        kept = [ir for _, ir in harmonics]
        self.product = equi_export.ChannelWiseTensorProduct(
            features, harmonics, kept, layout=layout, shared_weights=False
        )
        self.irreps_out = self.product.irreps_out
        if self.is_e3nn:
            self.product = _e3nn_product(features, harmonics, kept)
            self.irreps_out = cue.Irreps("O3", str(self.product.irreps_out))
        self.radial = torch.nn.Sequential(
            torch.nn.Linear(8, 64), torch.nn.SiLU(), torch.nn.Linear(64, self.product.weight_numel, bias=False)
        )

    def forward(self, x, harmonics, basis, envelope, senders, receivers):
        weights = self.radial(basis) * envelope
        if self.gather is None:
            return self.product(x, harmonics, weights, senders, None, receivers, x.shape[0])
        messages = self.product(GATHERS[self.gather](x, senders), harmonics, weights)
        return SUMS[self.total](messages, receivers, x.shape[0])


def _e3nn_product(features, harmonics, kept):
    from e3nn import o3

    first, second, kept = o3.Irreps(str(features)), o3.Irreps(str(harmonics)), [o3.Irrep(str(ir)) for ir in kept]
    paths = [(ir, i, j, mul) for i, (mul, a) in enumerate(first) for j, (_, b) in enumerate(second) for ir in a * b]
    paths = sorted(path for path in paths if path[0] in kept)
    instructions = [(i, j, k, "uvu", True) for k, (_, i, j, _) in enumerate(paths)]
    outputs = o3.Irreps([(mul, ir) for ir, _, _, mul in paths])
    return o3.TensorProduct(first, second, outputs, instructions, shared_weights=False, internal_weights=False)


class OwnPotential(torch.nn.Module):
    elements, cutoff = (8, 22, 38), 6.0

    def __init__(self, product="ir_mul", gather=None, total=None, channels=4, degree=2):
        super().__init__()
        harmonics = cue.Irreps("O3", "+".join(f"1x{n}{'eo'[n % 2]}" for n in range(degree + 1)))
        widths = [cue.Irreps("O3", text) for text in (f"{channels}x0e", f"{channels}x0e+{channels}x1o")]
        layout = "mul_ir" if product == "e3nn" else product
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            self.embedding = torch.nn.Embedding(len(self.elements), channels)
            self.harmonics = equi_export.SphericalHarmonics(list(range(degree + 1)))
            self.convolutions = torch.nn.ModuleList(
                Convolution(one, harmonics, product, gather, total) for one in widths
            )
            self.linears = torch.nn.ModuleList(
                equi_export.Linear(one.irreps_out, widths[1], layout=layout) for one in self.convolutions
            )

    def forward(self, species, centres, neighbours, vectors):
        lengths = vectors.norm(dim=1, keepdim=True)
        basis = torch.cos(lengths * torch.arange(8, device=lengths.device) / 2)
        envelope = (1 - lengths / self.cutoff).clamp(min=0) ** 3
        x, harmonics = self.embedding(species), self.harmonics(vectors)
        for layer, convolution in enumerate(self.convolutions):
            x = self.mix(layer, convolution(x, harmonics, basis, envelope, neighbours, centres), species)
        return x.square().mean(1)

    def mix(self, layer, messages, species):
        return self.linears[layer](messages)


class OwnAdapter(equi_export.Adapter):
    @staticmethod
    def recognises(model):
        return isinstance(model, OwnPotential)

    def __init__(self, model, head):
        super().__init__(model, cutoff=model.cutoff, layers=2, atomic_numbers=model.elements)

    def forward(self, species, centres, neighbours, vectors, inside):
        return self.model(species, centres, neighbours, vectors)

    def source_energies(self, source, *arguments):
        return source(*arguments)


class WithForces(torch.nn.Module):
    """The same model with no adapter: it takes its own derivative, and is exported under its own signature."""

    def __init__(self, potential):
        super().__init__()
        self.potential = potential

    def forward(self, species, centres, neighbours, vectors):
        with torch.enable_grad():
            vectors = vectors.detach().requires_grad_()
            energies = self.potential(species, centres, neighbours, vectors)
            return energies, torch.autograd.grad(energies.sum(), vectors)[0]
