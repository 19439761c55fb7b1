"""Stand-ins for mace-torch's own contraction, Chebyshev basis and harmonics of magnetic moments."""

import itertools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from equi_export.conversion.e3nn_layers import harmonic_paths
from equi_export.conversion.errors import NotConvertible
from equi_export.kernels.assertions import require
from equi_export.nn.evaluator import Evaluator
from equi_export.nn.transpose import TransposeSegments
from equi_export.polynomial.paths import PathSum, Segment

_NOISE = 1e-13


class SymmetricContraction(torch.nn.Module):
    """`mace.modules.SymmetricContraction`, in either basis, with its parameters under their own names.

    The weights are first combined into one for each monomial of the input, which leaves the kernel
    a fifth of the terms. An export does that once.
    """

    # Set by training. The elements of a batch are data, so a layer that looks for them cannot be traced.
    skips_absent_elements = False

    def __init__(self, source: Any) -> None:
        super().__init__()
        if not source.internal_weights:
            raise NotConvertible("it has no internal weights")
        self.irreps_in, self.irreps_out = source.irreps_in, source.irreps_out
        self.contractions = torch.nn.ModuleList()
        self.num_elements, _, channels = source.contractions[0].weights_max.shape
        components = source.contractions[0].U_matrix_1.shape[-2]
        merges, segments = [], []
        terms: list[Any] = []
        weight_sizes: list[int] = []
        output_offset = 0
        for contraction, (_, ir) in zip(source.contractions, source.irreps_out):
            holder = torch.nn.Module()
            holder.weights_max, holder.weights = contraction.weights_max, contraction.weights
            self.contractions.append(holder)
            for degree in range(contraction.correlation, 0, -1):
                basis = getattr(contraction, f"U_matrix_{degree}").detach().to("cpu", torch.float64).numpy()
                monomials, matrix = _per_monomial(basis.reshape(ir.dim, *[components] * degree, -1))
                weights = Segment(len(weight_sizes), 0, "ku", (matrix.shape[1], channels))
                merges.append(
                    ("nk", matrix, [weights], Segment(0, len(terms) * channels, "nu", (len(matrix), channels)))
                )
                weight_sizes.append(weights.size)
                for component, *powers in monomials:
                    factors = [_channels(0, len(terms), channels), *(_channels(1, i, channels) for i in powers)]
                    terms.append(("", 1.0, factors, _channels(0, output_offset + component, channels)))
            output_offset += ir.dim
            segments.append((ir.dim, channels))
        merged_size = len(terms) * channels
        self.merge = Evaluator(PathSum.build(weight_sizes, [merged_size], merges), dense=True)
        self.f = Evaluator(PathSum.build([merged_size, components * channels], [output_offset * channels], terms))
        self.transpose_out = TransposeSegments(segments)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        """`x` is [nodes, channels, components] and `y` the one-hot of each node's element."""
        weight_rows = elements_of(y, self.num_elements)
        weights = [w.flatten(1) for one in self.contractions for w in (one.weights_max, *one.weights)]  # type: ignore[misc,operator]
        if self.skips_absent_elements:
            present, weight_rows = weight_rows.unique(return_inverse=True)
            weights = [weight.index_select(0, present) for weight in weights]
        inputs = [self.merge(weights)[0], x.transpose(1, 2).flatten(1)]
        return self.transpose_out(self.f(inputs, {0: weight_rows})[0])


def elements_of(node_attrs: Tensor, num_elements: int) -> Tensor:
    """The position of the 1 in each row, after a check that the rows are one-hot."""
    elements = node_attrs.argmax(dim=1)
    one_hot = elements[:, None] == torch.arange(num_elements, device=node_attrs.device)
    return torch.where(require(node_attrs == one_hot, "a converted MACE needs one-hot node_attrs"), elements, 0)


def _channels(operand: int, segment: int, channels: int) -> Segment:
    return Segment(operand, segment * channels, "u", (channels,))


def _per_monomial(basis: np.ndarray) -> tuple[list[tuple[int, ...]], np.ndarray]:
    """The (output component, *input components) that occur in a basis [out, in, ..., in, k], and their rows."""
    rows = {}
    for powers in itertools.combinations_with_replacement(range(basis.shape[1]), basis.ndim - 2):
        orders = np.array(sorted(set(itertools.permutations(powers))))
        total = np.moveaxis(basis, 0, -2)[tuple(orders.T)].sum(0)
        for component in np.flatnonzero(np.abs(total).max(axis=1, initial=0) > _NOISE):
            rows[(int(component), *powers)] = total[component]
    monomials = sorted(rows)
    return monomials, np.array([rows[monomial] for monomial in monomials]).reshape(len(rows), basis.shape[-1])


class SolidHarmonics(torch.nn.Module):
    """`mace.modules.extensions.SHModule`, as a polynomial. It calls an op of sphericart, which no package can hold."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        degrees = range(source.SH.l_max() + 1)
        self.f = Evaluator(PathSum.build([3], [len(degrees) ** 2], list(harmonic_paths(degrees, "integral"))))

    def forward(self, xyz: Tensor) -> Tensor:
        return self.f([xyz])[0]


class ChebyshevBasis(torch.nn.Module):
    """`mace.modules.radial.ChebychevBasis`, by a recurrence. MACE calls a function that has no derivative in torch."""

    def __init__(self, source: Any) -> None:
        super().__init__()
        self.n, self.num_basis, self.r_max = torch.nn.Buffer(source.n), source.num_basis, source.r_max

    def forward(self, x: Tensor) -> Tensor:
        polynomials = [torch.ones_like(x), x]
        while len(polynomials) <= self.num_basis:
            polynomials.append(2 * x * polynomials[-1] - polynomials[-2])
        return torch.cat(polynomials[1:], dim=-1)


def add_chebyshev_slope(basis: Any, arguments: tuple[Tensor], values: Tensor) -> Tensor:
    """A forward hook that gives MACE's own basis its derivative, n U(n - 1), and leaves its values as they are."""
    [x] = arguments
    return values + (x - x.detach()) * basis.n * torch.special.chebyshev_polynomial_u(x.detach(), basis.n - 1)
