"""The op that runs a `Program`: convolutions and the ops around them, for one tile of atoms at a time."""

import torch
from torch import Tensor

from equi_export.kernels.cpp import launch
from equi_export.kernels.cpp.program import Program

# By their symbols, since a torch op can take a string but not an object.
PROGRAMS: dict[str, Program] = {}


@torch.library.custom_op("equi_export::run_in_tiles", mutates_args=(), device_types="cpu")
def run_in_tiles(name: str, inputs: list[Tensor], edges: int, atoms: int, output_rows: list[int]) -> list[Tensor]:
    outputs = _empty_outputs(name, inputs, edges, atoms, output_rows)
    launch.launch_program(PROGRAMS[name], edges, atoms, [*inputs, *outputs])
    return outputs


@run_in_tiles.register_fake
def _empty_outputs(name: str, inputs: list[Tensor], edges: int, atoms: int, output_rows: list[int]) -> list[Tensor]:
    return [inputs[0].new_empty(shape) for shape in zip(output_rows, PROGRAMS[name].output_sizes)]
