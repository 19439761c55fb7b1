"""Export a MACE, and run it beside mace-torch's own calculator: python -m examples.export_mace [MODEL]"""

import argparse
import time

import torch

import equi_export
from equi_export.ase import Calculator
from tests.workloads import mace_calculator, mace_model, perovskite

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", nargs="?", help="one that has Sr, Ti and O; default: MP-0 medium's shape, seeded weights")
parser.add_argument("-o", "--output", default="mace.pt2")
parser.add_argument("--tabulate", action=argparse.BooleanOptionalAction)
options = parser.parse_args()

torch.serialization.add_safe_globals([slice])  # e3nn 0.4.4 does not import without it
model = torch.load(options.model, "cpu", weights_only=False) if options.model else mace_model().float()
package = equi_export.export(model, path=options.output, tabulate=options.tabulate, progress=True)

for name, calculator in {"mace-torch": mace_calculator(model), "equi_export": Calculator(package)}.items():
    atoms = perovskite(3)
    atoms.calc = calculator
    for seed in range(3):
        atoms.rattle(0.01, seed=seed)
        start = time.perf_counter()
        energy, forces = atoms.get_potential_energy(), atoms.get_forces()
    milliseconds = 1e3 * (time.perf_counter() - start)
    print(f"{name:12} energy {energy:.4f} eV, largest force {abs(forces).max():.4f} eV/Å, {milliseconds:.0f} ms a step")
