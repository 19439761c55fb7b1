"""The calculator's start and its Hessian, for the OMAT-0 shape in float64: python -m benchmarks.calculator"""

from __future__ import annotations

import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks.contest import relative_error
from benchmarks.timing import machine_name
from equi_export.ase import Calculator
from tests.workloads import benzene_and_ethanol, mace_calculator, mace_model

MODEL = Path("benchmarks/out/mpa0-medium-float64.model")


def main() -> None:
    if not MODEL.exists():
        MODEL.parent.mkdir(parents=True, exist_ok=True)
        torch.save(mace_model("mpa0"), MODEL)
    ours, atoms = Calculator(MODEL), benzene_and_ethanol()
    print(machine_name(torch.device("cpu")))
    start = time.monotonic()
    subprocess.run([sys.executable, "-c", f"import equi_export.ase as a; a.Calculator({str(MODEL)!r})"], check=True)
    print(f"a new process with a cached package: {time.monotonic() - start:.1f} s, with its imports")

    import mace  # noqa: F401  it lets e3nn 0.4.4 load its constants

    hessians = []
    for name, calculator in (
        ("MACECalculator", mace_calculator(torch.load(MODEL, weights_only=False))),
        ("ours", ours),
    ):
        calculator.get_forces(atoms)
        start = time.monotonic()
        hessians.append(calculator.get_hessian(atoms))
        print(f"the Hessian of {len(atoms)} atoms, {name}: {time.monotonic() - start:.2f} s", flush=True)
    print(f"they differ by {relative_error(hessians[1:], hessians[:1]):.0e} of the largest entry")


if __name__ == "__main__":
    main()
