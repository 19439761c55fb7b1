"""One contender's times for a MACE on a GPU, and its profile by kernel. It is a stage of `benchmarks.gpu_check`.

Each contender has a process of its own, because a fault on a GPU ends the CUDA context of the whole process.
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.autograd import DeviceType

from benchmarks.contest import Contender, Row, contest, relative_error
from benchmarks.gpu_check import record
from benchmarks.models import Model, package_file
from benchmarks.stepping import ase_step
from benchmarks.timing import Step, machine_name
from equi_export.ase import Calculator
from equi_export.package.archive import read_manifest
from tests.workloads import FAMILIES, HIDDEN_IRREPS, default_dtype, mace_calculator, perovskite

_TABULATED = {"tabulated": True, "exact": False}
# A system is a rattled crystal of 135 atoms, repeated. Its forces repeat too, so one small reference checks every size.
_REPEATS = ((2, 2, 2), (4, 4, 4), (5, 5, 5))


def kernel_profile(step: Step, calls: int, kind: DeviceType = DeviceType.CUDA) -> list[Row]:
    """Return the launches and microseconds of each kernel in one call, longest first."""
    with torch.profiler.profile() as profile:
        for _ in range(calls):
            step()
        torch.cuda.synchronize()
    kernels = [
        {"kernel": event.key, "launches": event.count / calls, "microseconds": microseconds / calls}
        for event in profile.key_averages()
        if event.device_type == kind
        for microseconds in [event.self_device_time_total if kind == DeviceType.CUDA else event.self_cpu_time_total]
    ]
    if not kernels:
        raise RuntimeError("torch's profiler saw no kernel: CUPTI may be missing, or denied to this user")
    return sorted(kernels, key=lambda kernel: -kernel["microseconds"])


class _Stage:
    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.name = options, options.contender
        self.model, self.crystal = Model(*options.model, options), perovskite(1 if options.rehearse else 3)
        self.common = {"model": " ".join(options.model), "machine": machine_name(options.device)}
        self.has_failed = False

    def record(self, kind: str, row: Row) -> None:
        self.has_failed |= "failed" in row or "absent" in row
        record(self.options.results, {"kind": kind, "contender": self.name, **self.common, **row})

    def export(self) -> Path:
        start, tabulate = time.monotonic(), _TABULATED[self.name]
        path = package_file(self.options, *self.options.model, tabulate, lambda: self.model.source)
        manifest = read_manifest(path)
        kept = {key: manifest[key] for key in ("kernel_forms", "tables", "verified") if key in manifest}
        self.record("package", {"seconds_to_get": time.monotonic() - start, "bytes": path.stat().st_size, **kept})
        return path

    @functools.cached_property
    def crystal_forces(self) -> np.ndarray:
        """The source model's, in float64 on the CPU, so that they owe nothing to the GPU."""
        with default_dtype(torch.float64):
            return mace_calculator(self.model.source).get_forces(self.crystal)

    def time(self, label: str, build: Callable[[Any], Any], atoms: Any) -> Step | None:
        """Check a step, time it and record both. Return the step if it was right."""
        steps = []

        def contender() -> Contender:
            steps.append(step := build(atoms))
            expected = np.tile(self.crystal_forces, (len(atoms) // len(self.crystal), 1))
            return Contender(step, lambda: relative_error([step(still=True)], [expected]))

        case = {"part": "models", "case": label, "atoms": len(atoms)}
        [row] = contest(case, {self.name: contender}, self.options.device, 1 if self.options.rehearse else 3)
        if "seconds" in row:
            row["microseconds_per_atom"] = 1e6 * row["seconds"] / len(atoms)
        self.record("time", row)
        return steps[0] if "seconds" in row else None

    def profile(self, step: Step, atoms: Any) -> None:
        # The simulated GPU launches nothing that a profiler could see, so a rehearsal lists the host's ops.
        calls, kind = (1, DeviceType.CPU) if self.options.rehearse else (10, DeviceType.CUDA)
        try:
            self.record("profile", {"atoms": len(atoms), "kernels": kernel_profile(step, calls, kind)})
        except RuntimeError as failure:
            self.record("profile", {"atoms": len(atoms), "failed": str(failure)})

    def run(self) -> None:
        if self.name in _TABULATED:
            path, call = self.export(), functools.partial(self.model.package_step, _TABULATED[self.name])
        else:
            path, call = None, functools.partial(self.model.mace_step, self.name)
        # e3nn keeps each edge's message, which at the second size is 13 GB for a single tensor.
        sizes = [(2, 1, 1)] if self.options.rehearse else _REPEATS[: 1 if self.name == "e3nn" else None]
        # A profiler slows later launches, which matters at the small sizes only.
        profiled = sizes[:2][-1]
        for repeats in sizes:
            atoms = self.crystal.repeat(repeats)
            if (step := self.time("call", call, atoms)) is None:
                return
            if self.name == "tabulated":
                self.time("ASE step", functools.partial(ase_step, calculator=Calculator(path)), atoms)
            if repeats == profiled:
                self.profile(step, atoms)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("contender", choices=[*_TABULATED, "e3nn", "cuet"])
    add("--model", nargs=2, metavar=("FAMILY", "SHAPE"), required=True)
    add("--results", type=Path, required=True, help="the file to which each result is added")
    add("--out", type=Path, required=True, help="the folder of the packages")
    add("--rehearse", action="store_true")
    parser.set_defaults(device=torch.device("cuda"), reuse=True, prebuilt_graph=True, peer_limit=sys.maxsize)
    options = parser.parse_args(argv)
    shapes = ["toy", *HIDDEN_IRREPS]
    if options.model[0] not in FAMILIES or options.model[1] not in shapes:
        parser.error(f"--model takes one of {list(FAMILIES)}, and one of {shapes}")
    options.out.mkdir(parents=True, exist_ok=True)
    (stage := _Stage(options)).run()
    return stage.has_failed


if __name__ == "__main__":
    sys.exit(main())
