"""MACE-MP-0 medium's heaviest linear layer, convolution and contraction, in each library."""

from __future__ import annotations

import copy
import importlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import cuequivariance as cue
import torch
from torch import Tensor

import equi_export
from benchmarks.contest import Absent, Contender, Row, contest, relative_error, require_cuet_kernels, require_package
from equi_export.kernels.registry import lookup

_HARMONICS, _ELEMENTS, _NEIGHBOURS = "0e+1o+2e+3o", 3, 90


class Layer(NamedTuple):
    module: torch.nn.Module
    call: Callable[..., Tensor]  # (module, *floats)
    floats: list[Tensor]


class Workload:
    """Each method builds one layer, on the drop-ins of `library` or on e3nn."""

    def __init__(self, atoms: int, channels: int, device: torch.device) -> None:
        self.atoms, self.edges, self.device = atoms, atoms * _NEIGHBOURS, device
        self.harmonics = cue.Irreps("O3", _HARMONICS)
        self.hidden, self.messages = channels * self.harmonics[:2], channels * self.harmonics
        self.receivers = torch.arange(self.edges, device=device) // _NEIGHBOURS
        self.senders = torch.randint(atoms, (self.edges,), device=device)
        self.elements = torch.randint(_ELEMENTS, (atoms,), device=device)

    def _random(self, *shapes: tuple[int, ...]) -> list[Tensor]:
        return [torch.randn(shape, device=self.device) for shape in shapes]

    def _convolution_inputs(self, product: Any) -> list[Tensor]:
        return self._random((self.atoms, self.hidden.dim), (self.edges, 16), (self.edges, product.weight_numel))

    def linear(self, library: Any) -> Layer:
        module = library.Linear(self.messages, self.messages, layout=cue.ir_mul, device=self.device)
        return Layer(module, torch.nn.Module.__call__, self._random((self.atoms, self.messages.dim)))

    def convolution(self, library: Any) -> Layer:
        options = {"layout": cue.ir_mul, "shared_weights": False, "device": self.device}
        product = library.ChannelWiseTensorProduct(self.hidden, self.harmonics, self.harmonics, **options)

        def call(module: Any, *floats: Tensor) -> Tensor:
            return module(*floats, self.senders, None, self.receivers, self.atoms)

        return Layer(product, call, self._convolution_inputs(product))

    def contraction(self, library: Any) -> Layer:
        module = library.SymmetricContraction(
            self.messages, self.hidden, 3, _ELEMENTS, layout=cue.ir_mul, device=self.device
        )
        return Layer(module, lambda module, x: module(x, self.elements), self._random((self.atoms, self.messages.dim)))

    def e3nn_linear(self, o3: Any) -> Layer:
        module = o3.Linear(str(self.messages), str(self.messages)).to(self.device)
        return Layer(module, torch.nn.Module.__call__, self._random((self.atoms, self.messages.dim)))

    def e3nn_convolution(self, o3: Any) -> Layer:
        hidden, harmonics = o3.Irreps(str(self.hidden)), o3.Irreps(_HARMONICS)
        paths = [
            (i, j, (mul, ir))
            for i, (mul, first) in enumerate(hidden)
            for j, (_, second) in enumerate(harmonics)
            for ir in first * second
            if ir in harmonics
        ]
        instructions = [(i, j, k, "uvu", True) for k, (i, j, _) in enumerate(paths)]
        product = o3.TensorProduct(hidden, harmonics, [out for *_, out in paths], instructions, shared_weights=False)

        def call(module: Any, x: Tensor, y: Tensor, weights: Tensor) -> Tensor:
            messages = module(x[self.senders], y, weights)
            return messages.new_zeros(self.atoms, messages.shape[1]).index_add(0, self.receivers, messages)

        return Layer(product.to(self.device), call, self._convolution_inputs(product))

    def e3nn_contraction(self, o3: Any) -> Layer:
        require_package("mace")  # e3nn has no contraction of its own
        from mace.modules.symmetric_contraction import SymmetricContraction

        irreps = (o3.Irreps(str(self.messages)), o3.Irreps(str(self.hidden)))
        module = SymmetricContraction(*irreps, correlation=3, num_elements=_ELEMENTS).to(self.device)
        one_hot = torch.eye(_ELEMENTS, device=self.device)[self.elements]
        return Layer(module, lambda module, x: module(x, one_hot), self._random((self.atoms, self.hidden[0].mul, 16)))


def _step(layer: Layer, backward: bool, call: Callable[..., Tensor] | None = None) -> Callable[[], list[Tensor]]:
    floats = [x.detach().requires_grad_(backward) for x in layer.floats]
    call, module = call or layer.call, layer.module.requires_grad_(False)

    def step() -> list[Tensor]:
        output = call(module, *floats)
        return [output, *(torch.autograd.grad(output, floats, output.detach()) if backward else ())]

    return step


def _contender(layer: Layer, backward: bool, call: Callable[..., Tensor] | None = None) -> Contender:
    """It is checked against the same layer on our ATen backend, which shares no kernel with any contender."""
    step = _step(layer, backward, call)

    def error() -> float:
        twin = equi_export.convert(copy.deepcopy(layer.module))
        with equi_export.backend("aten"):
            expected = _step(layer._replace(module=twin), backward)()
        return relative_error(step(), expected)

    return Contender(step, error)


def _builders(workload: Workload, name: str, backward: bool) -> dict[str, Callable[[], Contender]]:
    def e3nn_layer() -> Layer:
        with torch.serialization.safe_globals([slice]):
            return getattr(workload, f"e3nn_{name}")(importlib.import_module("e3nn.o3"))

    def compiled() -> Contender:
        import e3nn

        previous = e3nn.get_optimization_defaults()
        e3nn.set_optimization_defaults(jit_script_fx=False)  # torch.compile cannot look into TorchScript
        try:
            layer = e3nn_layer()
        finally:
            e3nn.set_optimization_defaults(**previous)
        return _contender(layer, backward, torch.compile(lambda *inputs: layer.call(*inputs)))

    def cuet() -> Contender:
        require_package("cuequivariance_torch")
        if workload.device.type == "cuda":
            require_cuet_kernels()
        return _contender(getattr(workload, name)(importlib.import_module("cuequivariance_torch")), backward)

    def open_equivariance() -> Contender:
        require_package("openequivariance")
        if name != "convolution" or workload.device.type != "cuda":
            raise Absent("it has only convolutions, and only for CUDA")
        import openequivariance as oeq

        layer: Any = e3nn_layer()
        irreps = (str(getattr(layer.module, f"irreps_{side}")) for side in ("in1", "in2", "out"))
        instructions = [tuple(one[:5]) for one in layer.module.instructions]
        problem = oeq.TPProblem(*map(oeq.Irreps, irreps), instructions, shared_weights=False, internal_weights=False)
        fused = oeq.TensorProductConv(problem, deterministic=False)
        return _contender(layer, backward, lambda _, *floats: fused(*floats, workload.receivers, workload.senders))

    return {
        "e3nn": lambda: _contender(e3nn_layer(), backward),
        "e3nn compiled": compiled,
        "cuet": cuet,
        "OpenEquivariance": open_equivariance,
        "equi_export": lambda: _contender(getattr(workload, name)(equi_export), backward),
    }


def _least_seconds(workload: Workload, name: str, backward: bool, ceilings: dict[str, float]) -> float:
    """To move each operand once, or to do one multiply-add for each weight or coefficient: whichever takes longer."""
    layer: Any = getattr(workload, name)(equi_export)
    evaluator = layer.module.f.m
    if evaluator.dense:
        work = sum(mul * mul * ir.dim for mul, ir in workload.messages)
    else:
        work = sum(monomial.channels for monomial, _ in lookup(evaluator.kernel_name).terms)
    work *= len(layer.floats[-1]) * (1 + backward * len(layer.floats))
    reads, writes = sum(x.nbytes for x in layer.floats), 4 * workload.atoms * evaluator.path_sum.output_sizes[0]
    traffic = reads + writes + backward * (2 * reads + writes)
    return max(2 * work / ceilings["flops"], traffic / ceilings["bytes_per_second"])


def run_layers(options: Any, ceilings: dict[str, float]) -> Iterator[list[Row]]:
    workload = Workload(options.layer_atoms, options.channels, options.device)
    for name in options.layers:
        for backward in (False, True):
            case = {"part": "layers", "case": f"{name}, forward" + " and backward" * backward, "atoms": workload.atoms}
            builders = {k: v for k, v in _builders(workload, name, backward).items() if k not in options.without}
            least = _least_seconds(workload, name, backward, ceilings)
            yield contest(case, builders, options.device, options.rounds, least)
