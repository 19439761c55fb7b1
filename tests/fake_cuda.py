"""Graphs of a potential on CUDA tensors that do not exist."""

import ctypes
from pathlib import Path

import torch
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx

from equi_export.aoti.rewrites import merge_repeats
from equi_export.kernels.cpp.compiler import compile_library
from tests.toy_potential import ToyPotential


def allow_cuda_guards():
    """torch's Python bindings set the current device even for a fake tensor, which a CPU build cannot do."""
    root = Path(torch.__file__).parent
    source = """
#include <c10/core/impl/DeviceGuardImplInterface.h>
C10_REGISTER_GUARD_IMPL(CUDA, c10::impl::NoOpDeviceGuardImpl<c10::DeviceType::CUDA>)
"""
    ctypes.CDLL(str(root / "lib" / "libc10.so"), ctypes.RTLD_GLOBAL)
    ctypes.CDLL(str(compile_library(source, [f"-I{root / 'include'}", "-std=c++20", f"-DTORCH={torch.__version__}"])))


def targets(graph):
    return [str(node.target) for node in graph.nodes if node.op == "call_function"]


def fake_cuda_graphs():
    """The ops of (a stock export, that export as AOTInductor receives it, two calls on the same edges by make_fx)."""
    if not torch.cuda.is_available():
        allow_cuda_guards()
    model = ToyPotential().requires_grad_(False)
    with FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for store in (module._parameters, module._buffers):
                for name, x in store.items():
                    if x is not None:
                        fake = torch.empty(x.shape, dtype=x.dtype, device="cuda:0")
                        store[name] = torch.nn.Parameter(fake, False) if store is module._parameters else fake
        species, centres, neighbours = (torch.zeros(n, dtype=torch.int64, device="cuda:0") for n in (5, 9, 9))
        inputs = (species, centres, neighbours, torch.zeros(9, 3, device="cuda:0"))

    program = torch.export.export(model, inputs, dynamic_shapes=[{0: torch.export.Dim.DYNAMIC}] * 4)
    with torch._functorch.config.patch(decompose_custom_triton_ops=True):
        lowered = program.run_decompositions({}, decompose_custom_triton_ops=True)

    # Autograd's engine insists on a real device, so there is no backward pass here.
    traced = make_fx(lambda *x: model(*x) + model(*x[:3], 2 * x[3]), tracing_mode="fake", _allow_non_fake_inputs=True)(
        *inputs
    )
    merge_repeats(traced.graph)
    return targets(program.graph), targets(lowered.graph), targets(traced.graph)
