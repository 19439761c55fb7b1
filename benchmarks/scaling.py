"""The OMAT-0 shape on a CPU: threads, system size, memory and each kernel's share of the peak.

python -m benchmarks.scaling. It takes --out and --reuse as python -m benchmarks does.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch

from benchmarks.__main__ import parse
from benchmarks.models import package_file
from benchmarks.stepping import ase_step
from benchmarks.timing import Step, ceilings, interleaved_medians, machine_name, peak_bytes
from equi_export.ase import Calculator
from equi_export.compiler.options import Options
from equi_export.compiler.subjects.opening import open_subject
from equi_export.kernels import ops
from equi_export.kernels.cpp import launch
from equi_export.kernels.cpp.render import render
from equi_export.kernels.problems import problem_of
from equi_export.kernels.selection import backend
from equi_export.structures.neighbours import NeighbourList
from tests.workloads import mace_model, perovskite_of

CPU = torch.device("cpu")


def _on_threads(threads: int, step: Step) -> None:
    torch.set_num_threads(threads)
    step()


def _multiply_adds(name: str, addressing: list[int]) -> int:
    """For one row: the products in the generated innermost loops, times their channels."""
    total = channels = 0
    for line in render(problem_of(name, addressing, torch.float32)).splitlines():
        if line.startswith("using Tile"):
            channels = int(line.split(",")[1].strip(" >;"))
        elif line.startswith("const auto v"):
            total += channels * line.count(" * ")
    return total


def _kernel_calls(model: Any, tabulate: bool, atoms: Any) -> Iterator[tuple[str, int, Step]]:
    """A package's kernels, as (name, multiply-adds, a call on their real operands)."""
    subject = open_subject(model, Options(dtype=torch.float32, elements=["O", "Ti", "Sr"], tabulate=tabulate))
    with backend("cpp"), torch.no_grad():
        module, _ = subject.frozen()
    edge_index, vectors = map(torch.from_numpy, NeighbourList(6.0, 0).edges(atoms))
    with (
        mock.patch.object(ops, "launch", wraps=ops.launch) as kernels,
        mock.patch.object(launch, "multiply_blocks", wraps=launch.multiply_blocks) as products,
    ):
        module(torch.tensor(atoms.numbers), edge_index, vectors.float(), torch.ones(len(atoms), dtype=torch.bool))
    for kind, count in (("convolution", 3), ("contraction", 1)):
        calls = [c.args for c in kernels.call_args_list if len(c.args[3]) == count and c.args[2][0].shape[1] > 16]
        for arguments, label in zip(calls, ("1 forward", "2 forward", "2 backward", "1 backward"), strict=True):
            yield (
                f"{kind} {label}",
                arguments[4] * _multiply_adds(*arguments[:2]),
                functools.partial(ops.launch, *arguments),
            )
    for label, per_atom in (("linear layers", True), ("radial network's products", False)):
        if calls := [c.args for c in products.call_args_list if (len(c.args[0]) == len(atoms)) == per_atom]:
            work = sum(len(x) * int(plan[5]) for x, _, _, plan, _ in calls)
            yield label, work, lambda calls=calls: [launch.multiply_blocks(*arguments) for arguments in calls]


def main() -> None:
    options = parse([*sys.argv[1:], "--device", "cpu"])
    torch.serialization.add_safe_globals([slice])
    torch.set_num_threads(2)
    model, small, large = functools.cache(lambda: mace_model("mpa0")), perovskite_of(320), perovskite_of(5000)
    peak = ceilings(CPU)["flops"]
    print(f"{machine_name(CPU)}: {peak / 1e9:.0f} GFLOP/s")
    for tabulate in (True, False):
        path = package_file(options, "mpa0", "medium", tabulate, model)
        steps = [ase_step(atoms, Calculator(path)) for atoms in (small, large)]
        memory = [peak_bytes(step, CPU) for step in steps]
        settings = {"one thread": (1, steps[0]), "two threads": (2, steps[0]), "5,000 atoms": (2, steps[1])}
        seconds = interleaved_medians({k: functools.partial(_on_threads, *v) for k, v in settings.items()}, CPU, 15)
        one, two, many = (1e6 * value / atoms for value, atoms in zip(seconds.values(), (320, 320, 5000)))
        print(f"\n{'tabulated' if tabulate else 'exact'}, in µs per atom")
        print(f"one thread {one:.0f}, two threads {two:.0f}: {one / two:.2f} times as fast")
        print(f"5,000 atoms {many:.0f}: {many / two:.2f} times the time at 320")
        print(f"peak memory grows by {(memory[1] - memory[0]) / (5000 - 320) / 1e3:.0f} kB an atom")
        del steps, settings
        calls = list(_kernel_calls(model(), tabulate, small))
        seconds = interleaved_medians({name: call for name, _, call in calls}, CPU, 5, 0.1)
        for name, work, _ in calls:
            print(f"{name:28} {1e6 * seconds[name] / 320:6.1f}  {2 * work / seconds[name] / peak:4.0%} of the peak")


if __name__ == "__main__":
    main()
