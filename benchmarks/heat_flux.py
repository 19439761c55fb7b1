"""A step with the heat flux and without: python -m benchmarks.heat_flux [MODEL]

A plain step is timed with a package that has the flux, and with one that has not. Both are float32, with tables.
"""

from __future__ import annotations

import argparse
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from ase import Atoms

from benchmarks.stepping import ase_step
from benchmarks.timing import interleaved_medians, machine_name
from equi_export.ase import Calculator
from tests.workloads import mace_model, perovskite

_SHAPES = {"omat": {}, "three-layers": {"num_interactions": 3}}


def flux_step(atoms: Atoms, calculator: Calculator) -> Callable[[], Any]:
    step = ase_step(atoms, calculator)
    return lambda: (step(), calculator.get_property("heat_flux"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="omat", help=f"{', '.join(_SHAPES)}, a file, or a name: 7net-0")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    model = mace_model("mpa0", **_SHAPES[options.model]) if options.model in _SHAPES else options.model
    common = {"device": options.device, "default_dtype": "float32", "elements": ["O", "Ti", "Sr"]}
    print(machine_name(options.device))
    calculators = {}
    for name, flag in (("plain", False), ("with the flux", True)):
        start = time.perf_counter()
        calculators[name] = Calculator(model, compute_heat_flux=flag, **common)
        print(f"{name}: ready in {time.perf_counter() - start:.0f} s")
    atoms = perovskite(4)
    atoms.set_velocities(0.02 * np.random.default_rng(0).normal(size=(len(atoms), 3)))
    steps = {
        "plain": ase_step(atoms, calculators["plain"]),
        "plain, of a package with the flux": ase_step(atoms, Calculator(calculators["with the flux"].package)),
        "with the flux": flux_step(atoms, calculators["with the flux"]),
    }
    for step in [*steps.values()] * 3:
        step()
    medians = interleaved_medians(steps, options.device, options.rounds)
    plain = min(seconds for name, seconds in medians.items() if name.startswith("plain"))
    for name, seconds in medians.items():
        print(f"{name}: {1e6 * seconds / len(atoms):.0f} µs an atom, {seconds / plain:.2f} times the faster plain step")


if __name__ == "__main__":
    main()
