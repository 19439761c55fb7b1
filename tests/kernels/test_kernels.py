"""The C++ kernels against the ATen backend, cuequivariance's NumPy evaluation and symmetry."""

import os
import subprocess
import sys

import cuequivariance as cue
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import equi_export
from equi_export.kernels.cpp.compiler import compile_library
from tests.nn.layer_cases import convolution, convolution_arguments, products
from tests.support import assert_matches, derivatives, irreps
from tests.workloads import default_dtype


def rotated(x, features, layout):
    matrix = cue.IrrepsAndLayout(features, layout).exp_map(np.array([0.4, -0.3, 0.8]), np.array([1]))
    return x @ torch.tensor(matrix).T


@pytest.mark.sanitized
@given(products())
def test_backends_agree_and_are_equivariant(product):
    layer, (x1, x2, *rest) = product
    results = {}
    for backend in ("aten", "cpp"):
        with equi_export.backend(backend):
            results[backend] = derivatives(layer, (x1, x2, *rest))
    assert_matches(results["cpp"], results["aten"])
    x1 = rotated(x1, layer.irreps_in1, layer.transpose_in1.source)
    x2 = rotated(x2, layer.irreps_in2, layer.transpose_in2.source)
    assert_matches(layer(x1, x2, *rest), rotated(results["cpp"][0][0], layer.irreps_out, layer.transpose_out.target))


@pytest.mark.sanitized
@given(
    st.sampled_from([1, 5, 20]),
    st.sampled_from(["0e+1o", "0e+1o+2e"]),
    st.integers(1, 3),
    st.sampled_from(["aten", "cpp"]),
)
def test_contractions_match_numpy(channels, features, degree, backend):
    descriptor = cue.descriptors.symmetric_contraction(
        channels * irreps(features), channels * irreps("0e+1o"), range(1, degree + 1)
    )
    inputs = [np.random.default_rng(0).normal(size=(4, operand.dim)) for operand in descriptor.inputs]
    with equi_export.backend(backend):
        outputs = equi_export.SegmentedPolynomial(descriptor.polynomial)([torch.tensor(x) for x in inputs])
    assert_matches(outputs, descriptor.polynomial(*inputs))


@pytest.mark.sanitized
def test_wide_weights_that_edges_share(float64):
    """Wide enough to be prefetched, and gathered by an index of their own, as in training."""
    product = convolution(equi_export, "67x1o", "1o")
    x, y, weight, senders, _, receivers, nodes = convolution_arguments(product, 700)
    arguments = (
        [weight[:300], x, y],
        {0: torch.randint(300, (700,)), 1: senders},
        {0: torch.empty(nodes, 0, dtype=torch.int64)},
        {0: receivers},
    )
    with equi_export.backend("aten"):
        expected = derivatives(product.f, arguments)
    for threads in (1, 3):
        torch.set_num_threads(threads)
        assert_matches(derivatives(product.f, arguments), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("channels", [5, 17, 33, 66])
def test_odd_channel_counts_on_any_number_of_threads(channels, dtype):
    with default_dtype(dtype):
        layer = convolution(equi_export, f"{channels}x0e+{channels}x1o", "0e+1o")
        arguments = convolution_arguments(layer, 9000, nodes=900)

    def value_and_gradients():
        inputs = [x.clone().requires_grad_() for x in arguments[:3]]
        output = layer(*inputs, *arguments[3:])
        return output, torch.autograd.grad(output.square().sum(), inputs)

    with equi_export.backend("aten"):
        expected = value_and_gradients()
    for threads in (1, 2, 5):
        torch.set_num_threads(threads)
        assert_matches(value_and_gradients(), expected)


def test_unsorted_edges_give_identical_bits():
    layer = convolution(equi_export, "17x0e+17x1o", "0e+1o")
    arguments = convolution_arguments(layer, 9000, nodes=40)
    torch.set_num_threads(4)
    first = derivatives(layer, arguments)
    for _ in range(19):
        torch.testing.assert_close(derivatives(layer, arguments), first, rtol=0, atol=0)


def test_a_convolution_allocates_nothing_as_wide_as_its_messages():
    layer = convolution(equi_export)
    x, y, weight, *rest = convolution_arguments(layer, 5000)
    with torch.profiler.profile(profile_memory=True) as profile:
        layer(x.requires_grad_(), y.requires_grad_(), weight.requires_grad_(), *rest).sum().backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert weight.nbytes <= largest < 5000 * layer.irreps_out.dim * 4 / 2


def test_a_damaged_cache_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUI_EXPORT_CACHE", str(tmp_path / "cache"))
    library = compile_library("int answer() { return 42; }")
    whole, written = library.read_bytes(), library.stat().st_mtime_ns
    assert compile_library("int answer() { return 42; }").stat().st_mtime_ns == written
    library.write_bytes(whole[:1000])
    assert compile_library("int answer() { return 42; }").read_bytes() == whole
    assert library.parent.stat().st_mode & 0o777 == 0o700


def test_a_cache_that_others_can_write_to_is_not_used(tmp_path, monkeypatch):
    tmp_path.chmod(0o777)
    monkeypatch.setenv("EQUI_EXPORT_CACHE", str(tmp_path))
    with pytest.warns(UserWarning, match="other users can write"):
        assert compile_library("int answer() { return 42; }").parent != tmp_path


def test_a_home_that_cannot_be_written_to_is_survived(tmp_path, monkeypatch):
    (tmp_path / "home").write_text("a file, since root could write to any folder")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("EQUI_EXPORT_CACHE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    with pytest.warns(UserWarning, match="cannot keep kernels.*Set EQUI_EXPORT_CACHE"):
        assert compile_library("int answer() { return 42; }").exists()


def test_a_kernel_past_the_limit_is_refused_before_it_is_generated():
    # Outer products unroll one of their two channel axes.
    features = [irreps(f"3000x{degree}") for degree in ("2e", "3o")]
    with pytest.raises(ValueError, match="the limit is 200,000"):
        equi_export.ChannelWiseTensorProduct(*features, layout=cue.ir_mul, internal_weights=False)


@pytest.mark.slow
def test_processes_fill_one_cache_at_once(tmp_path):
    code = (
        "import torch, equi_export; layer = equi_export.SphericalHarmonics([1], normalize=False);"
        "torch.testing.assert_close(layer(torch.eye(3)), 3**0.5 * torch.eye(3))"
    )
    environment = {**os.environ, "EQUI_EXPORT_CACHE": str(tmp_path / "cache")}
    processes = [subprocess.Popen([sys.executable, "-c", code], env=environment) for _ in range(2)]
    assert [process.wait() for process in processes] == [0, 0]
    assert len(list((tmp_path / "cache").glob("*.so"))) == 2  # the runtime and the kernel
