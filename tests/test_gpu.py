"""What only a GPU can show."""

import copy

import pytest
import torch
from torch.export import Dim

import equi_export
from tests.layer_cases import LAYERS, convolution, convolution_arguments
from tests.support import assert_matches, derivatives, run_python, to_device
from tests.toy_potential import ToyPotential, toy_graph

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def test_cuda_tensors_use_triton_by_default_and_under_compile():
    layer = convolution(equi_export, "33x0e+33x1o")
    arguments = convolution_arguments(layer, 500)
    expected = derivatives(layer, arguments)
    layer, arguments = copy.deepcopy(layer).cuda(), to_device(arguments)
    with torch.profiler.profile() as profile:
        assert_matches(derivatives(layer, arguments), expected)
    assert any("triton_polynomial" in event.name for event in profile.events())
    inputs = [x.requires_grad_() for x in arguments[:3]]
    output = torch.compile(layer, fullgraph=True)(*arguments)
    assert_matches([output, *torch.autograd.grad(output.sin().sum(), inputs)], [*expected[0], *expected[1]])


def test_stock_export(tmp_path):
    layer = LAYERS["contraction in the reduced basis"][0](equi_export).cuda()
    example, other = (to_device(LAYERS["contraction in the reduced basis"][1](layer, rows)) for rows in (9, 100))
    program = torch.export.export(layer, example, dynamic_shapes=[{0: Dim.DYNAMIC}] * 2)
    path = torch._inductor.aoti_compile_and_package(program, package_path=str(tmp_path / "layer.pt2"))
    with equi_export.backend("aten"):
        assert_matches(torch._inductor.aoti_load_package(path)(*other), layer(*other))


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


def test_a_cuda_package_runs_in_a_process_with_only_torch(tmp_path):
    model = ToyPotential()
    package = equi_export.export(model, device="cuda", path=tmp_path / "toy.pt2")
    assert "triton" in package.manifest["backends"].values()
    calls = [to_device(toy_graph(atoms)) for atoms in (0, 1, 60)]
    torch.save(calls, tmp_path / "calls.pt")
    code = """
import sys, torch, torch._inductor.codecache
package = torch._inductor.aoti_load_package(sys.argv[1])
torch.save([package(*inputs) for inputs in torch.load(sys.argv[2])], sys.argv[2])
"""
    run_python(code, package.path, tmp_path / "calls.pt", blocked=["equi_export", "cuequivariance", "e3nn"])
    assert_matches(torch.load(tmp_path / "calls.pt"), [package(*inputs) for inputs in calls])
