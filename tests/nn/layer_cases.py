"""One table of layers: name -> (build it from a library, make arguments for a number of rows)."""

import functools

import cuequivariance as cue
import cuequivariance_torch as cuet
import torch
from hypothesis import strategies as st
from torch import randint, randn

import equi_export
from tests.support import irreps

HARMONICS = "0e+1o+2e+3o"


def convolution(library, features="4x0e+4x1o", harmonics=HARMONICS, layout=cue.ir_mul):
    return library.ChannelWiseTensorProduct(
        irreps(features), irreps(harmonics), irreps(HARMONICS), layout=layout, shared_weights=False
    )


def convolution_arguments(layer, edges, nodes=7):
    x, y, weight = (
        randn(nodes, layer.irreps_in1.dim),
        randn(edges, layer.irreps_in2.dim),
        randn(edges, layer.weight_numel),
    )
    return x, y, weight, randint(nodes, (edges,)), None, randint(nodes + 2, (edges,)), nodes + 2


def contraction(library, original, channels=3):
    features, out = channels * irreps("0e+1o+2e"), channels * irreps("0e+1o")
    return library.SymmetricContraction(features, out, 3, 4, layout=cue.mul_ir, original_mace=original)


def two_output_polynomial():
    product = cue.descriptors.elementwise_tensor_product(irreps("5x0e+5x1o"), irreps("5x1o+5x1o"))
    return product.polynomial.flatten_coefficient_modes().backward([True, True], [True])[0]


def _pair(layer, rows):
    return randn(rows, layer.irreps_in1.dim), randn(rows, layer.irreps_in2.dim)


def _single(layer, rows):
    return (randn(rows, layer.irreps_in.dim),)


def _with_elements(layer, rows):
    return randn(rows, layer.irreps_in.dim), randint(4, (rows,), dtype=torch.int32)


def _linear(library, **options):
    return library.Linear(irreps("4x0e+3x1o+2x0e"), irreps("5x0e+2x1o+1x2e"), layout=cue.mul_ir, **options)


LAYERS = {
    "linear": (_linear, _single),
    "linear with weight classes": (
        lambda library: _linear(library, weight_classes=3),
        lambda layer, rows: (*_single(layer, rows), None, randint(3, (rows,))),
    ),
    "linear with weights for each row": (
        lambda library: _linear(library, shared_weights=False),
        lambda layer, rows: (*_single(layer, rows), randn(rows, layer.weight_numel)),
    ),
    "fully connected": (
        lambda library: library.FullyConnectedTensorProduct(
            irreps("4x0e+3x1o"), irreps("2x0e+1x1o"), irreps("5x0e+2x1o+1x2e"), layout=cue.mul_ir
        ),
        _pair,
    ),
    "channel-wise 4x1o by 3x1o": (
        lambda library: library.ChannelWiseTensorProduct(irreps("4x1o"), irreps("3x1o"), layout=cue.mul_ir),
        _pair,
    ),
    "convolution": (convolution, convolution_arguments),
    "convolution of unequal widths": (
        lambda library: convolution(library, "128x0e+64x1o+32x2e", "0e+1o+2e", cue.mul_ir),
        convolution_arguments,
    ),
    "convolution of multiplicity 1": (lambda library: convolution(library, "0e+1o", "0e+1o"), convolution_arguments),
    "contraction in the original basis": (lambda library: contraction(library, True), _with_elements),
    "contraction in the reduced basis": (lambda library: contraction(library, False), _with_elements),
    "harmonics": (lambda library: library.SphericalHarmonics([0, 1, 2, 3]), lambda _, rows: (randn(rows, 3),)),
    "polynomial with two outputs": (
        lambda library: library.SegmentedPolynomial(two_output_polynomial(), method="uniform_1d"),
        lambda _, rows: (
            [randn(4, 20), randn(1, 30), randn(rows, 60)],
            {0: randint(4, (rows,))},
            {0: torch.empty(6, 1), 1: torch.empty(1, 1)},
            {0: randint(6, (rows,))},
        ),
    ),
    "rotation": (
        lambda library: library.Rotation(irreps("3x0e+3x1o+3x2e"), layout=cue.mul_ir),
        lambda _, rows: (randn(rows), randn(rows), randn(1), randn(rows, 27)),
    ),
    "inversion": (
        lambda library: library.Inversion(irreps("2x0o+3x1o+1x1e"), layout=cue.ir_mul),
        lambda _, rows: (randn(rows, 14),),
    ),
    "transpose of segments": (
        lambda library: library.TransposeSegments([(2, 3), (4, 1), (3, 2)]),
        lambda _, rows: (randn(rows, 16),),
    ),
    "transpose": (
        lambda library: library.TransposeIrrepsLayout(irreps("2x0e+3x1o+3x1e"), source=cue.mul_ir, target=cue.ir_mul),
        lambda _, rows: (randn(rows, 20),),
    ),
}


@functools.cache
def twins(name):
    theirs, ours = (LAYERS[name][0](library) for library in (cuet, equi_export))
    ours.load_state_dict(theirs.state_dict())
    return theirs, ours


LAYOUTS = st.sampled_from([cue.ir_mul, cue.mul_ir])
IRREP_NAMES = st.sampled_from(["0e", "0o", "1o", "1e", "2e"])


def random_irreps(muls, most=2):
    entries = st.lists(st.tuples(st.sampled_from(muls), IRREP_NAMES), min_size=1, max_size=most)
    return entries.map(lambda entries: irreps("+".join(f"{mul}x{name}" for mul, name in entries)))


@st.composite
def products(draw, rows=(2, 9, 700)):
    """A channel-wise product, and arguments with each kind of row access."""
    torch.manual_seed(draw(st.integers(0, 99)))
    first, second = draw(random_irreps([1, 3, 8, 17, 33])), draw(random_irreps([1, 1, 2]))
    layouts = {name: draw(LAYOUTS) for name in ("layout_in1", "layout_in2", "layout_out")}
    layer = equi_export.ChannelWiseTensorProduct(
        first, second, shared_weights=draw(st.booleans()), dtype=torch.float64, **layouts
    )
    rows = draw(st.sampled_from(rows))
    indices = [torch.randint(5, (rows,)) if draw(st.booleans()) else None for _ in range(3)]
    x1, x2 = (torch.randn(rows if i is None else 5, one.dim).double() for i, one in zip(indices, (first, second)))
    weight = None if layer.shared_weights else torch.randn(rows, layer.weight_numel).double()
    return layer, (x1, x2, weight, *indices, 5)
