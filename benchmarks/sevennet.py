"""Trained SevenNet models beside SevenNetCalculator: python -m benchmarks.sevennet [speed] [drift]"""

from __future__ import annotations

import argparse
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import units
from ase.md.velocitydistribution import MaxwellBoltzmannDistribution
from ase.md.verlet import VelocityVerlet
from sevenn.calculator import SevenNetCalculator

import equi_export
from benchmarks import report
from benchmarks.contest import Contender, contest, relative_error
from benchmarks.models import ase_step
from benchmarks.workloads import perovskite
from equi_export.ase import Calculator
from equi_export.potentials.model_files import load_model


def speed(name: str, calculators: dict[str, Any]) -> None:
    atoms = perovskite(4)
    expected = calculators["e3nn"].get_forces(atoms)

    def contender(calculator: Any) -> Contender:
        step = ase_step(atoms, calculator)
        return Contender(step, lambda: relative_error([step(still=True)], [expected]))

    builders = {label: functools.partial(contender, calculator) for label, calculator in calculators.items()}
    case = {"part": "models", "case": name, "atoms": len(atoms)}
    print(report.table_lines(contest(case, builders, torch.device("cpu"), 5)), flush=True)


def drift(label: str, calculator: Any, steps: int = 2000) -> None:
    """Ten atoms of SrTiO3 from 600 K, in steps of 1 fs."""
    atoms = perovskite((2, 1, 1))
    atoms.calc = calculator
    MaxwellBoltzmannDistribution(atoms, temperature_K=600, rng=np.random.default_rng(0))
    energies = np.array([atoms.get_total_energy() for _ in VelocityVerlet(atoms, units.fs).irun(steps)]) / len(atoms)
    slope = np.polyfit(np.arange(len(energies)) / 1000, energies, 1)[0]
    print(
        f"{label:22} drifts by {1e6 * slope:+.3f} µeV/atom/ps, and scatters by {1e6 * energies.std():.2f} µeV/atom",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["speed", "drift"])
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"))
    parser.add_argument("--reuse", action="store_true", help="take the packages in --out as they are")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in ("7net-0", "7net-l3i5") if "speed" in options.parts else ("7net-0",):
        calculators = {"e3nn": SevenNetCalculator(name, device="cpu")}
        for label, tabulate in (("equi_export", False), ("equi_export tabulated", True)):
            path = options.out / f"{name}{'-tabulated' * tabulate}.pt2"
            if not (options.reuse and path.exists()):
                equi_export.export(load_model(Path(name)), path=path, tabulate=tabulate)
            calculators[label] = Calculator(path)
        if "speed" in options.parts:
            speed(name, calculators)
        if "drift" in options.parts and name == "7net-0":
            for label, calculator in calculators.items():
                drift(label, calculator)


if __name__ == "__main__":
    main()
