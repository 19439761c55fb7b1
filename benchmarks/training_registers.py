"""Registers and spills of the Triton kernels that a training step of MACE-OMAT-0 medium's shape launches.

python -m benchmarks.training_registers

It needs no GPU. The contractions take minutes to compile. benchmarks.gpu_cost has the kernels of a package.
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch

import equi_export
from equi_export.kernels import ops
from equi_export.kernels.problems import problem_of
from equi_export.kernels.schedule import Problem
from equi_export.nn.evaluator import Evaluator
from equi_export.training.pieces import split_contractions
from tests.kernels.cubins import compile_for
from tests.simulated_gpu.sass import usage_of
from tests.training.running import batch_of
from tests.workloads import mace_model, perovskite

_PASSES = ("forward", "backward", "second backward")


def problems_of_a_step(model: Any) -> dict[Problem, str]:
    """The kernels that a loss on energies and forces needs, each with its layer and pass. None of them is run."""
    layers = {m.kernel_name: name for name, m in model.named_modules() if isinstance(m, Evaluator) and m.has_kernel}
    found = {}

    def note(name: str, addressing: list[int], inputs: Any, indices: Any, rows: int, outputs: Any) -> None:
        kernel, *derivatives = name.split("/")
        found[problem_of(name, addressing, torch.float32)] = f"{layers[kernel]}, {_PASSES[len(derivatives)]}"
        for output in outputs:
            output.zero_()

    with mock.patch.object(ops, "launch", note), equi_export.backend("cpp"):
        outputs = model(batch_of(model, [perovskite(1)]), training=True)
        (outputs["energy"].sum() + outputs["forces"].square().sum()).backward()
    return found


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training_registers", description=__doc__)
    parser.add_argument("--architecture", type=int, default=90)
    options = parser.parse_args(argv)
    model = equi_export.convert(mace_model("mpa0"))
    split_contractions(model)
    problems = problems_of_a_step(model)
    for problem in sorted(problems, key=lambda problem: len(problem.polynomial.terms)):
        usage = usage_of(compile_for(problem, options.architecture).asm["cubin"])
        print(
            f"{problems[problem]:62} {len(problem.polynomial.terms):5} terms, {usage['registers']:3} registers, "
            f"{usage['spilled_bytes']} B spilled",
            flush=True,
        )


if __name__ == "__main__":
    main()
