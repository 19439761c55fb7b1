"""Each kind of MACE in our calculator and in its own, on 200 atoms: python -m benchmarks.kinds [KIND ...]"""

from __future__ import annotations

import argparse
import time
import warnings
from typing import Any

import numpy as np
import torch
from ase import Atoms

from benchmarks.timing import machine_name
from equi_export.ase import Calculator
from tests.mace_kinds import KINDS, model_of_kind, own_calculator, own_results, with_inputs
from tests.workloads import liquid_water, perovskite

# A magnetic MACE's own code keeps thousands of numbers for each edge and channel, so a wider one outgrows the memory.
_CHANNELS = {"magnetic": 32, "time-reversed": 32, "self-consistent": 32}


def _structures(kind: str) -> dict[str, Atoms]:
    if kind in _CHANNELS:
        return {"SrTiO3": perovskite((4, 5, 2))}
    water, drop = liquid_water(67), liquid_water(67)
    drop.pbc = False
    return {"water": water, **({"open water": drop} if kind == "polar" else {})}


def _compare(ours: Calculator, theirs: Any, atoms: Atoms, kind: str, steps: int) -> str:
    """The two take turns, on atoms that move as in dynamics. The first two steps compile, and are not counted."""
    times, error = [], 0.0
    for step in range(steps + 2):
        atoms.rattle(0.005, seed=step)
        start = time.perf_counter()
        expected = own_results(theirs, atoms)
        middle = time.perf_counter()
        ours.calculate(atoms)
        times.append((middle - start, time.perf_counter() - middle))
        # For this kind, MACE gives each atom its reference energy alone. An open structure gets a stress of zero.
        skipped = ["energies", "node_energy"] * (kind == "energy and dipole") + ["stress"] * (not atoms.pbc.any())
        for name in expected.keys() - skipped:
            error = max(error, np.abs(ours.results[name] - expected[name]).max() / np.abs(expected[name]).max())
    slow, fast = 1e3 * np.median(times[2:], axis=0)
    return f"{slow:.0f} | {fast:.1f} | {slow / fast:.1f} | {error:.0e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kinds", nargs="*", default=list(KINDS), help=", ".join(KINDS))
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float64")
    parser.add_argument("--steps", type=int, default=3)
    options = parser.parse_args()
    warnings.filterwarnings("ignore", "equi_export runs .* in eager mode")
    print(f"{machine_name(torch.device('cpu'))}, {options.dtype}")
    print(
        "| kind | structure | runs as | its own, ms | ours, ms | times as fast | largest error |\n" + "|---" * 7 + "|"
    )
    for kind in options.kinds:
        model = model_of_kind(kind, _CHANNELS.get(kind, 128)).to(getattr(torch, options.dtype))
        ours, theirs = Calculator(model, progress=False), own_calculator(model, kind)
        for name, atoms in _structures(kind).items():
            figures = _compare(ours, theirs, with_inputs(atoms), kind, options.steps)
            print(f"| {kind} | {name} | {'package' if ours.package.path else 'eager'} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
