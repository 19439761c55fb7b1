"""The OMAT-0 shape on 5,000 atoms and on 300,000: python -m benchmarks.large

It takes --out and --reuse as python -m benchmarks does.
"""

from __future__ import annotations

import sys

import numpy as np
import torch

from benchmarks.__main__ import parse
from benchmarks.contest import relative_error
from benchmarks.models import package_file
from benchmarks.stepping import ase_step
from benchmarks.timing import interleaved_medians, machine_name
from equi_export.ase import Calculator
from tests.workloads import mace_model, perovskite

CPU, REPEATS = torch.device("cpu"), (3, 4, 5)


def main() -> None:
    options = parse([*sys.argv[1:], "--device", "cpu"])
    torch.serialization.add_safe_globals([slice])
    path, small = package_file(options, "mpa0", "medium", True, lambda: mace_model("mpa0")), perovskite(10)
    steps = {len(atoms): ase_step(atoms, Calculator(path)) for atoms in (small, small.repeat(REPEATS))}
    few, many = (step(still=True) for step in steps.values())
    error = relative_error([many], [np.tile(few, (np.prod(REPEATS), 1))])
    print(f"{machine_name(CPU)}\nthe forces of the repeated cell differ by {error:.0e} of the largest")
    for atoms, seconds in interleaved_medians(steps, CPU, 3).items():
        print(f"{atoms} atoms: {1e6 * seconds / atoms:.0f} µs an atom")


if __name__ == "__main__":
    main()
