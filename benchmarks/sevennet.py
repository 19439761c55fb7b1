"""Trained SevenNet models beside SevenNetCalculator: python -m benchmarks.sevennet [speed] [drift]"""

from __future__ import annotations

import argparse
import functools
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import units
from ase.md.velocitydistribution import MaxwellBoltzmannDistribution
from ase.md.verlet import VelocityVerlet
from sevenn.calculator import SevenNetCalculator

from benchmarks import report
from benchmarks.contest import Contender, Row, contest, relative_error
from benchmarks.models import package_file
from benchmarks.stepping import ase_step
from equi_export.ase import Calculator
from tests.workloads import perovskite, perovskite_of, sevennet_model


def speed(name: str, calculators: dict[str, Any], atoms: Any, options: Any) -> list[Row]:
    expected = calculators["e3nn"].get_forces(atoms)

    def contender(calculator: Any) -> Contender:
        step = ase_step(atoms, calculator)
        return Contender(step, lambda: relative_error([step(still=True)], [expected]))

    builders = {label: functools.partial(contender, calculator) for label, calculator in calculators.items()}
    case = {"part": "models", "case": name, "atoms": len(atoms)}
    rows = contest(case, builders, options.device, options.rounds)
    print(report.table_lines(rows), flush=True)
    return rows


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


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("parts", nargs="*", default=["speed", "drift"])
    add("--models", nargs="+", default=["7net-0", "7net-l3i5"], help="the drift is that of the first")
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--atoms", nargs="+", type=int, default=[320], help="rounded to whole cells")
    add("--without", nargs="+", default=[], metavar="CONTENDER")
    add("--rounds", type=int, default=5)
    add("--out", type=Path, default=Path("benchmarks/out"))
    add("--reuse", action="store_true", help="take the packages in --out as they are")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.models if "speed" in options.parts else options.models[:1]:
        model = functools.partial(sevennet_model, name)
        calculators = {"e3nn": SevenNetCalculator(model(), file_type="model_instance", device=options.device)}
        for label, tabulate in (("equi_export", False), ("equi_export tabulated", True)):
            if label not in options.without:
                calculators[label] = Calculator(package_file(options, "sevennet", name, tabulate, model))
        for atoms in map(perovskite_of, options.atoms) if "speed" in options.parts else ():
            rows += speed(name, calculators, atoms, options)
        if "drift" in options.parts and name == options.models[0]:
            for label, calculator in calculators.items():
                drift(label, calculator)
    return any("failed" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
