"""Running parts of the energy's graph in float64 on the CPU, to learn their values."""

import copy
import dataclasses
from typing import Any

import torch
from torch import Tensor, fx

from equi_export.kernels.selection import backend
from equi_export.package.extra_inputs import Input
from equi_export.torch_private.core import pytree


class Probe(fx.Interpreter):
    """`probe[node]` is a node's value on the given inputs. It computes only what that needs, with ATen alone."""

    def __init__(self, module: fx.GraphModule, *inputs: Tensor) -> None:
        super().__init__(module, garbage_collect_values=False)
        nodes = module.graph.find_nodes(op="placeholder")
        # An extra input gets values that differ from atom to atom, so that a second check notices a dependence on it.
        made_up = [_each_atom(node.meta["extra"], len(inputs[0])) for node in nodes[len(inputs) :]]
        self.env = dict(zip(nodes, [*inputs, *made_up], strict=True))

    def __getitem__(self, node: fx.Node) -> Any:
        pending = [node]
        while pending:
            if missing := [source for source in pending[-1].all_input_nodes if source not in self.env]:
                pending += missing
            elif (ready := pending.pop()) not in self.env:
                with backend("aten"):
                    self.env[ready] = pytree.tree_map_only(Tensor, _widened, self.run_node(ready))
        return self.env[node]

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        args, kwargs = pytree.tree_map_only((torch.dtype, torch.device), _widened, (args, kwargs))
        return super().call_function(target, args, kwargs)


def _each_atom(extra: Input, atoms: int) -> Tensor:
    return dataclasses.replace(extra, per_atom=True).made_up(atoms, 0)


def run_widened(module: fx.GraphModule, *inputs: Tensor) -> Any:
    [output] = module.graph.find_nodes(op="output")
    return Probe(module, *inputs)[output]


def widened_copy(module: fx.GraphModule, device: torch.device) -> fx.GraphModule:
    """Return a copy that computes in float64, on `device`."""

    def changed(x: Any) -> Any:
        return _widened(x) if isinstance(x, torch.dtype) else device if isinstance(x, torch.device) else x

    wide = copy.deepcopy(module).to(device).double()
    for node in wide.graph.nodes:
        node.args, node.kwargs = fx.node.map_aggregate((node.args, node.kwargs), changed)  # type: ignore[misc, assignment]
    wide.recompile()
    return wide


def _widened(x: Any) -> Any:
    if isinstance(x, Tensor):
        return x.to("cpu", _widened(x.dtype))
    if isinstance(x, torch.device):
        return torch.device("cpu")
    return torch.float64 if x.is_floating_point else x


def agree(first: Tensor, second: Tensor) -> bool:
    """Whether two tensors are equal up to float64's rounding."""
    if first.shape != second.shape or not first.is_floating_point() or not first.numel():
        return torch.equal(first, second)
    return bool((first - second).abs().max() <= 1e-11 * second.abs().max())


def along_x(lengths: Tensor) -> Tensor:
    return lengths[:, None] * (torch.arange(3, device=lengths.device) == 0)


def probing_inputs(species: Tensor, cutoff: float) -> tuple[Tensor, ...]:
    """Return an adapter's arguments for these atoms, with a few random edges that no geometry needs to allow."""
    generator = torch.Generator().manual_seed(0)
    centres, neighbours = torch.randint(len(species), (2, 29), generator=generator)
    directions = torch.nn.functional.normalize(torch.randn(29, 3, generator=generator, dtype=torch.float64))
    lengths = cutoff * torch.linspace(0.1, 0.98, 29, dtype=torch.float64)
    return species, centres, neighbours, directions * lengths[:, None], torch.ones(29, dtype=torch.bool)
