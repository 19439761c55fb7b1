"""Trained SevenNet models beside SevenNetCalculator: python -m benchmarks.sevennet [speed] [drift]"""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from ase import units
from ase.md.velocitydistribution import MaxwellBoltzmannDistribution
from ase.md.verlet import VelocityVerlet
from sevenn.calculator import SevenNetCalculator
from sevenn.util import pretrained_name_to_path

from benchmarks import report
from benchmarks.contest import Contender, Row, contest, relative_error
from benchmarks.earlier_commit import compile_command, remote_step, settings_for
from benchmarks.models import package_file
from benchmarks.stepping import ase_step
from equi_export.ase import Calculator
from tests.workloads import perovskite, perovskite_of, sevennet_model


def earlier_step(commit: str, name: str, atoms: Any, options: Any) -> Any:
    path = options.out / f"sevennet-{name}-{commit}.pt2"
    if not (options.reuse and path.exists()):
        command = compile_command(Path(pretrained_name_to_path(name)), path, "--tabulate", "-q")
        subprocess.run(command, check=True, **settings_for(commit))
    return remote_step(commit, path, atoms)


def speed(name: str, calculators: dict[str, Any], atoms: Any, options: Any) -> list[Row]:
    expected = calculators["e3nn"].get_forces(atoms)

    def contender(build: Any, *arguments: Any) -> Contender:
        step = build(*arguments)
        return Contender(step, lambda: relative_error([step(still=True)], [expected]))

    builders = {label: functools.partial(contender, ase_step, atoms, one) for label, one in calculators.items()}
    for commit in options.commits:
        builders[f"{commit} tabulated"] = functools.partial(contender, earlier_step, commit, name, atoms, options)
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
    add("--commits", nargs="+", default=[], help="earlier commits as contenders, tabulated and on the CPU")
    add("--rounds", type=int, default=5)
    add("--out", type=Path, default=Path("benchmarks/out"))
    add("--reuse", action="store_true", help="take the packages in --out as they are")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    rows = []
    for name in options.models if "speed" in options.parts else options.models[:1]:
        model = functools.partial(sevennet_model, name)
        calculators = {"e3nn": SevenNetCalculator(model(), file_type="model_instance", device=options.device)}
        for label, tabulate in (
            ("equi_export", False),
            ("equi_export tabulated", True),
            ("equi_export by default", None),
        ):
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
