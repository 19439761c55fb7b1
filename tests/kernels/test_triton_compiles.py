"""The Triton kernels through the real compiler, which needs no GPU. Each test is its own process,
because Triton is either interpreted or compiled for the whole of one."""

import json
import os

import pytest

import equi_export
from equi_export.kernels.registry import lookup
from equi_export.kernels.schedule import Problem
from equi_export.kernels.triton.passes import FORMS
from equi_export.polynomial.form import PER_ROW
from equi_export.polynomial.weights import PACKED_WORDS, ColumnOrder, RadialWeights
from tests.nn.layer_cases import convolution
from tests.support import run_python

compile_for = pytest.importorskip("tests.kernels.cubins", reason="needs Triton").compile_for
COMPILED = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def compiled_convolutions():
    """Those of MACE-MP-0 medium's shape as eager layers, and with tables for an A100, which no package here is for."""
    for features in ("128x0e", "128x0e+128x1o"):
        product = lookup(convolution(equi_export, features).f.m.kernel_name)
        addressing = (PER_ROW, 0, PER_ROW, 1)
        for architecture in (80, 90):
            yield compile_for(Problem(product, addressing, "float32"), architecture)
            backward = Problem(product.backward([0, 1, 2], [0]), (*addressing, *addressing[:3]), "float32")
            yield compile_for(backward, architecture)
    radial, addressing = (
        RadialWeights(product, 0, ColumnOrder(product, 0, 0, PACKED_WORDS)),
        (0, 1, PER_ROW, PER_ROW, 2),
    )
    yield compile_for(Problem(radial.forward(), addressing, "float32"), 80, FORMS[0])
    yield compile_for(Problem(radial.backward([1, 2]), (*addressing, 1, PER_ROW, PER_ROW), "float32"), 80, FORMS[0])


@pytest.mark.slow
def test_the_convolutions_of_mp0_medium_compile_without_spills():
    """The contractions take minutes, and tests/compiler/test_gpu_mace.py finds them in a whole package."""
    code = """
import json
from tests.simulated_gpu.sass import usage_of
from tests.kernels.test_triton_compiles import compiled_convolutions
print(json.dumps([usage_of(kernel.asm["cubin"]) for kernel in compiled_convolutions()]))
"""
    usage = json.loads(run_python(code, env=COMPILED).stdout)
    assert len(usage) == 10
    assert [row for row in usage if row["spilled_bytes"] or not 0 < row["registers"] <= 255] == []


def test_float64_coefficients_keep_their_digits():
    code = """
import struct, equi_export
from tests.kernels.cubins import compile_for
from equi_export.kernels.registry import lookup
from equi_export.kernels.schedule import Problem
polynomial = lookup(equi_export.SphericalHarmonics([1]).f.m.kernel_name)
ptx = compile_for(Problem(polynomial, (-1, -1), "float64"), 90).asm["ptx"]
assert struct.pack(">d", polynomial.terms[0][1]).hex().upper() in ptx
"""
    run_python(code, env=COMPILED)
