"""Registers and spills of the Triton kernels of MACE-MP-0 medium's shape. Needs no GPU.

python -m benchmarks.registers
"""

from __future__ import annotations

import argparse
import json
import re
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from typing import Any

import cuequivariance as cue
import triton
from triton.backends.compiler import GPUTarget

import equi_export
from equi_export.kernels.registry import lookup
from equi_export.kernels.schedule import Problem
from equi_export.kernels.triton.plan import Launch, choose_groups, plan
from equi_export.kernels.triton.render import parameters, render
from equi_export.kernels.triton.source import define
from equi_export.polynomial.form import PER_ROW, Polynomial


def compile_for(problem: Problem, group: int, architecture: int) -> Any:
    planned = plan(problem, group, Launch.from_environment())
    source = triton.compiler.ASTSource(define(*render(problem, planned)), parameters(problem, planned))
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": planned.warps})


def _usage(kernel: Any) -> dict[str, int]:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        report = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    found = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", report)}
    return {"registers": found["REG"], "spilled_bytes": found["STACK"] + found["LOCAL"]}


def _layers() -> Iterator[tuple[str, Polynomial, tuple[int, ...]]]:
    harmonics, hidden = cue.Irreps("O3", "0e+1o+2e+3o"), cue.Irreps("O3", "128x0e+128x1o")
    yield "harmonics", lookup(equi_export.SphericalHarmonics([0, 1, 2, 3]).f.m.kernel_name), (PER_ROW, PER_ROW)
    for layer, (features, out) in enumerate([(hidden[:1], hidden), (hidden, hidden[:1])], start=1):
        product = equi_export.ChannelWiseTensorProduct(features, harmonics, harmonics, layout=cue.ir_mul)
        yield f"convolution {layer}", lookup(product.f.m.kernel_name), (PER_ROW, 0, PER_ROW, 1)
        contraction = lookup(
            equi_export.SymmetricContraction(128 * harmonics, out, 3, 1, layout=cue.ir_mul).f.m.kernel_name
        )
        yield f"contraction {layer}", contraction, (0, PER_ROW, PER_ROW)
        yield f"contraction {layer}, per monomial", contraction.merged(0)[0], (0, PER_ROW, PER_ROW)


def _problems() -> Iterator[tuple[str, str, Problem]]:
    for layer, polynomial, addressing in _layers():
        inputs = range(len(polynomial.input_sizes))
        yield layer, "forward", Problem(polynomial, addressing, "float32")
        steps = {"backward": list(inputs)}
        if layer.startswith("contraction"):
            steps["backward, frozen weights"] = [1]
        for step, wanted in steps.items():
            backward = (*addressing, *(addressing[i] for i in wanted))
            yield layer, step, Problem(polynomial.backward(wanted, [0]), backward, "float32")


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    as_json = parser.parse_args(argv).json
    rows = []
    for layer, step, problem in _problems():
        [(group, _)] = choose_groups(problem, deterministic=False)
        for architecture in (80, 90):
            usage = _usage(compile_for(problem, group, architecture))
            rows.append({"layer": layer, "pass": step, "architecture": architecture, **usage})
            if not as_json:
                print(
                    "{layer:28} {pass:25} sm_{architecture} {registers:4} registers, {spilled_bytes} B spilled".format(
                        **rows[-1]
                    ),
                    flush=True,
                )
    if as_json:
        print(json.dumps(rows))


if __name__ == "__main__":
    main()
