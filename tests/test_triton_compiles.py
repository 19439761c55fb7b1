"""The Triton kernels through the real compiler and tracer, which need no GPU. Each test is its own process,
because Triton is either interpreted or compiled for the whole of one."""

import json
import os

import pytest

from tests.support import run_python

pytest.importorskip("triton")
COMPILED = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}


def test_the_kernels_of_mp0_medium_compile_without_spills():
    usage = json.loads(run_python("from benchmarks.registers import main; main(['--json'])", env=COMPILED).stdout)
    assert {row["architecture"] for row in usage} == {80, 90}
    assert {row["layer"] for row in usage} >= {
        "convolution 2",
        "contraction 1",
        "convolution 2, tabulated",
        "harmonics",
    }
    assert [row for row in usage if row["spilled_bytes"] or not 0 < row["registers"] <= 255] == []


def test_float64_coefficients_keep_their_digits():
    code = """
import struct, equi_export
from benchmarks.registers import compile_for
from equi_export.kernels.registry import lookup
from equi_export.kernels.schedule import Problem
polynomial = lookup(equi_export.SphericalHarmonics([1]).f.m.kernel_name)
ptx = compile_for(Problem(polynomial, (-1, -1), "float64"), -1, 90).asm["ptx"]
assert struct.pack(">d", polynomial.terms[0][1]).hex().upper() in ptx
"""
    run_python(code, env=COMPILED)


def test_a_model_traced_on_fake_cuda_tensors_holds_the_triton_op():
    code = """
from tests.fake_cuda import fake_cuda_graphs
stock, lowered, twice = fake_cuda_graphs()
op = "equi_export.triton_polynomial.default"
assert stock.count(op) == sum("triton_kernel_wrapper" in target for target in lowered) == 3, (stock, lowered)
assert twice.count(op) == 6, twice
assert sum("aten.sort" in target for target in twice) == 1, twice
for target in stock + lowered + twice:
    assert not any(word in target for word in ("cpp", "aten.item", "_local_scalar", "nonzero")), target
"""
    run_python(code, env=COMPILED)
