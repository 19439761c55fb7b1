"""Calculators that were pickled with release 0.1.0 look for their parts under this name."""

import sys

from equi_export.ase import dispersion, member

sys.modules[f"{__name__}.dispersion"], sys.modules[f"{__name__}.member"] = dispersion, member
