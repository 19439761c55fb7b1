"""Layers and users' own modules on a GPU, real or simulated."""

import copy

import cuequivariance as cue
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim

import equi_export
from equi_export.kernels.assertions import require
from equi_export.kernels.triton.passes import PLAINEST_FORM
from tests.compiler.test_passes import RADIAL, Varied
from tests.gpu_support import ON_A_GPU, narrow_offsets, real_only, simulated_only, stderr_of_failure
from tests.kernels.block_cases import assert_product_is_right, block_matrices
from tests.nn.layer_cases import convolution, convolution_arguments
from tests.support import assert_matches, derivatives, frozen_subject, irreps, to_device
from tests.toy_potential import toy_graph

pytestmark = ON_A_GPU


def test_cuda_tensors_use_triton_by_default_and_under_compile():
    layer = convolution(equi_export, "33x0e+33x1o", "0e+1o")
    arguments = convolution_arguments(layer, 500)
    expected = derivatives(layer, arguments)
    layer, arguments = copy.deepcopy(layer).cuda(), to_device(arguments)
    with torch.profiler.profile() as profile:
        assert_matches(derivatives(layer, arguments), expected)
    assert any("triton_polynomial" in event.name for event in profile.events())
    inputs = [x.requires_grad_() for x in arguments[:3]]
    output = torch.compile(layer, fullgraph=True)(*arguments)
    assert_matches([output, *torch.autograd.grad(output.sin().sum(), inputs)], [*expected[0], *expected[1]])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@settings(max_examples=4)
@given(matrix=block_matrices(sizes=(75, 90)), rows=st.sampled_from([200, 1, 0]))
def test_a_block_product_equals_the_whole_matrix(dtype, matrix, rows):
    assert_product_is_right(matrix, dtype, rows, "cuda")


@pytest.mark.parametrize(("tabulate", "dtype"), [(False, torch.float32), (True, torch.float32), (True, torch.float64)])
def test_the_rewrites_serve_the_triton_kernels(tabulate, dtype):
    model = Varied(RADIAL["ordered pair"][0]).to(dtype)
    model.radial[-1].weight.data[8:16] = 0
    subject, manifest = frozen_subject(model, tabulate=tabulate, backend="triton")
    assert list(manifest["dropped"].values()) == ["1 of 3 paths"]
    inputs = subject.placed(toy_graph(30))
    assert_matches(subject.module(*inputs), subject.reference(*inputs), 2e-5)


class Founding(torch.nn.Module):
    """cuEquivariance's founding failure, a fused layer, and a check that no made-up data would pass."""

    def __init__(self):
        super().__init__()
        self.linear = equi_export.Linear(irreps("32x0e"), irreps("32x0e"), layout=cue.ir_mul)
        self.convolution = convolution(equi_export, "32x0e", "0e+1o")

    def arguments(self, nodes, edges):
        floats = (torch.randn(nodes, 32), 100 + torch.rand(edges, 4), torch.randn(edges, self.convolution.weight_numel))
        return to_device((*floats, torch.randint(nodes, (edges,)), torch.randint(nodes, (edges,))))

    def forward(self, x, y, weight, senders, receivers):
        y = torch.where(require(y > 50, "y is too small"), y, 0)
        return self.linear(x), self.convolution(self.linear(x), y, weight, senders, None, receivers, x.shape[0])


@pytest.fixture(scope="module")
def stock_package(tmp_path_factory):
    model = Founding().cuda()
    program = torch.export.export(model, model.arguments(9, 40), dynamic_shapes=[{0: Dim.DYNAMIC}] * 5)
    path = tmp_path_factory.mktemp("stock") / "layers.pt2"
    return model, torch._inductor.aoti_compile_and_package(program, package_path=str(path))


def test_the_founding_case_passes_stock_aoti_with_no_option_set(stock_package):
    model, path = stock_package
    for arguments in (model.arguments(100, 700), model.arguments(400, 40_000)):
        with equi_export.backend("aten"):
            assert_matches(torch._inductor.aoti_load_package(path)(*arguments), model(*arguments))


def test_a_check_that_holds_on_made_up_data_still_fails_on_bad_data(stock_package, tmp_path):
    model, path = stock_package
    arguments = model.arguments(400, 40_000)
    arguments[1][-1] = 0
    torch.save(arguments, tmp_path / "arguments.pt")
    code = """
import sys, torch, torch._inductor.codecache
torch._inductor.aoti_load_package(sys.argv[1])(*torch.load(sys.argv[2]))[0].cpu()
"""
    assert "y is too small" in stderr_of_failure(code, path, tmp_path / "arguments.pt")


@simulated_only
def test_the_search_for_narrow_offsets_finds_those_of_a_stock_export(stock_package):
    model, path = stock_package
    found = narrow_offsets(torch._inductor.aoti_load_package(path), model.arguments(9, 40), model.arguments(20, 400))
    assert found
    assert not any(line.startswith("equi_kernel") for line in found)


@simulated_only
def test_the_simulated_gpu_catches_a_read_past_a_tensor():
    from equi_export.kernels.triton.launch import kernel_of

    kernel, _ = kernel_of(
        equi_export.SphericalHarmonics([1]).f.m.kernel_name, (-1, -1), torch.float32, -1, PLAINEST_FORM
    )
    with pytest.raises(RuntimeError, match="illegal memory access"):
        kernel[1, 1](torch.ones(16, 3, device="cuda"), torch.ones(17, 3, device="cuda"), 17)


@real_only
def test_a_step_never_waits_for_the_gpu_and_can_be_captured():
    layer = convolution(equi_export, "32x0e+32x1o").cuda()
    x, y, weight, senders, _, receivers, nodes = to_device(convolution_arguments(layer, 300))

    def step():
        inputs = [one.detach().requires_grad_() for one in (x, y, weight)]
        output = layer(*inputs, senders, None, receivers, nodes)
        return output, torch.autograd.grad(output.square().sum(), inputs)

    step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = step()
    receivers.copy_(receivers.flip(0))
    graph.replay()
    with equi_export.backend("aten"):
        assert_matches(captured, step())


@real_only
def test_offsets_past_32_bits():
    if torch.cuda.mem_get_info()[0] < 12e9:
        pytest.skip("needs 12 GB of GPU memory")
    layer = convolution(equi_export, "128x0e", "0e").cuda()
    edges = 2**24 + 5
    weight, y = torch.zeros(edges, 128, device="cuda"), torch.ones(edges, 1, device="cuda")
    weight[-1] = 2.0
    senders = torch.zeros(edges, dtype=torch.int64, device="cuda")
    receivers = torch.arange(edges, device="cuda") % 4096
    output = layer(torch.ones(1, 128, device="cuda"), y, weight, senders, None, receivers, 4096)
    assert_matches(output[4], torch.full((128,), 2.0))
