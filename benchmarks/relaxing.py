"""`run --relax --cell --dispersion` against a loop of ASE's optimiser on our calculator: python -m benchmarks.relaxing

The two take turns on parts of the crystals. `--check` runs the whole command, kills it half-way and resumes it,
and asks SevenNet's own calculator and torch-dftd for the forces of each result.
"""

from __future__ import annotations

import argparse
import itertools
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ase.db
import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.build import bulk
from ase.filters import UnitCellFilter
from ase.optimize import LBFGS

from benchmarks.dispersion import torch_dftd
from benchmarks.timing import machine_name
from equi_export import cli
from equi_export.ase import Calculator

_FMAX, _PARTS = 0.05, 2
_FLAGS = ["--relax", "--cell", "--dispersion", "-q"]


def rattled_crystals(count: int) -> list[Atoms]:
    """Twenty metals, salts and semiconductors over and over, in cells of 4 to 16 atoms, each strained anew."""
    kinds = [bulk(name, cubic=True) for name in ("Al", "Cu", "Ag", "Au", "Ni", "Pt", "Si", "Ge", "C")]
    kinds += [bulk(name).repeat(2) for name in ("Mo", "W", "Mg")]
    salts, blendes = {"NaCl": 5.7, "MgO": 4.25, "LiF": 4.07, "KBr": 6.7, "TiC": 4.33}, {"GaAs": 5.75, "SiC": 4.38}
    kinds += [bulk(name, "rocksalt", a, cubic=True) for name, a in salts.items()]
    kinds += [bulk(name, "zincblende", a, cubic=True) for name, a in blendes.items()] + [bulk("ZnO", "wurtzite", 3.25)]
    rng, crystals = np.random.default_rng(0), []
    for atoms in map(Atoms, itertools.islice(itertools.cycle(kinds), count)):
        strain = rng.normal(0, 0.02, (3, 3))
        atoms.set_cell(atoms.cell @ (np.eye(3) + (strain + strain.T) / 2), scale_atoms=True)
        atoms.rattle(0.1, rng=rng)
        crystals.append(atoms)
    return crystals


def by_a_loop(model: str, folder: Path, output: Path) -> int:
    calculator, steps = Calculator(model, dispersion=True), 0
    with ase.db.connect(output) as database:
        for path in sorted(folder.iterdir()):
            atoms = ase.io.read(path)
            atoms.calc = calculator
            optimiser = LBFGS(UnitCellFilter(atoms), logfile=None)
            database.write(atoms, converged=bool(optimiser.run(_FMAX, 500)))
            steps += optimiser.nsteps
    return steps


def by_the_command(model: str, folder: Path, output: Path) -> int:
    assert cli.main(["run", model, str(folder), "-o", str(output), *_FLAGS]) == 0
    return sum(row.relax_steps for row in ase.db.connect(output).select())


def check(model: str, crystals: Path, count: int) -> None:
    from sevenn.calculator import SevenNetCalculator

    output, journal = crystals.with_name("relaxed.db"), crystals.with_name("relaxed.partial.db.journal")
    code = "import sys; from equi_export import cli; sys.exit(cli.main())"
    command = [sys.executable, "-c", code, "run", model, str(crystals), "-o", str(output), "--resume", *_FLAGS]
    with subprocess.Popen(command) as process:
        while process.poll() is None and (not journal.exists() or journal.read_text().count('"state"') < count // 2):
            time.sleep(0.1)
        process.kill()
    finished = journal.read_text().count('"state"')
    with journal.open() as kept:  # the run removes it at its end
        subprocess.run(command, check=True)
        print(
            f"killed after {finished} relaxations, and resumed with {kept.read().count('relax_steps') - finished} more"
        )

    rows = list(ase.db.connect(output).select())
    references = [SevenNetCalculator("7net-0", device="cpu"), torch_dftd(Calculator(model, dispersion=True).parameters)]
    converged = [row for row in rows if row.relax_converged]
    forces = [sum(one.get_forces(row.toatoms()) for one in references) for row in converged]
    largest = max(np.linalg.norm(one, axis=1).max() for one in forces)
    error = max(np.abs(one - row.forces).max() for one, row in zip(forces, converged))
    print(
        f"{len(converged)} of {len(rows)} converged. SevenNet's largest force is {largest:.6f} eV/Å, ours ± {error:.1e}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="7net-0", help="or a package of it")
    parser.add_argument("--crystals", type=int, default=200)
    parser.add_argument("--check", action="store_true", help="in the place of the timing")
    options = parser.parse_args()
    Calculator(options.model, dispersion=True).get_forces(bulk("Si"))  # which fills the cache
    with tempfile.TemporaryDirectory() as name:
        crystals = Path(name, "crystals")
        for number, atoms in enumerate(rattled_crystals(options.crystals)):
            (part := crystals / str(number * _PARTS // options.crystals)).mkdir(parents=True, exist_ok=True)
            atoms.write(part / f"{number:05}.extxyz")
        if options.check:
            return check(options.model, crystals, options.crystals)
        totals = {by_a_loop: np.zeros(2), by_the_command: np.zeros(2)}
        for part, relax in itertools.product(sorted(crystals.iterdir()), totals):
            start = time.perf_counter()
            steps = relax(options.model, part, Path(name, f"{relax.__name__}{part.name}.db"))
            totals[relax] += (time.perf_counter() - start, steps)
    print(machine_name(torch.device("cpu")))
    for relax, (seconds, steps) in totals.items():
        print(f"{relax.__name__.replace('_', ' '):15} {seconds:6.1f} s for {steps:.0f} steps")


if __name__ == "__main__":
    main()
