"""Relax silicon with the trained 7net-0, exported and as it is: python examples/relax_sevennet.py [OUT.pt2]"""

import sys

from ase.build import bulk
from ase.filters import FrechetCellFilter
from ase.optimize import BFGS
from sevenn.calculator import SevenNetCalculator
from sevenn.util import load_checkpoint

import equi_export
from equi_export.ase import Calculator

path = sys.argv[1] if sys.argv[1:] else "7net-0.pt2"
package = equi_export.export(load_checkpoint("7net-0").build_model(), path=path, progress=True)

for name, calculator in {
    "SevenNet": SevenNetCalculator("7net-0", device="cpu"),
    "package": Calculator(package),
}.items():
    atoms = bulk("Si", a=5.6, cubic=True)
    atoms.rattle(0.03, seed=0)
    atoms.calc = calculator
    BFGS(FrechetCellFilter(atoms), logfile=None).run(fmax=1e-3, steps=200)
    print(f"{name:9} lattice constant {atoms.get_volume() ** (1 / 3):.4f} Å")
