"""The D3 correction, from the library and with the defaults that MACE has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from ase import Atoms, units

from equi_export.package.loader import Package
from equi_export.package.machine import full_precision

DEFAULTS = {
    "dispersion_damping": "bj",
    "dispersion_xc": "pbe",
    "dispersion_cutoff": 40 * units.Bohr,
    "dispersion_coord_cutoff": 40 * units.Bohr,
}


class Dispersion:
    def __init__(self, package: Package, settings: dict[str, Any]) -> None:
        try:
            from torch_dftd.torch_dftd3_calculator import TorchDFTD3Calculator
        except ModuleNotFoundError as error:
            raise ModuleNotFoundError(f"dispersion=True needs {error.name}: pip install torch-dftd") from error
        self.settings = {**DEFAULTS, **settings}
        damping, xc, cutoff, coordination_cutoff = self.settings.values()
        self.calculator = TorchDFTD3Calculator(
            device=str(package.device),
            dtype=getattr(torch, package.manifest["dtype"]),
            damping=damping,
            xc=xc,
            cutoff=cutoff,
            cnthr=coordination_cutoff,
        )

    def results(self, atoms: Atoms) -> dict[str, Any]:
        self.calculator.reset()
        with torch.inference_mode(False), torch.enable_grad(), full_precision():
            self.calculator.calculate(atoms, ["forces"])
        return {name: np.asarray(value, dtype=np.float64)[()] for name, value in self.calculator.results.items()}

    def forces(self, batch: Sequence[Atoms]) -> np.ndarray:
        return np.array([self.results(atoms)["forces"] for atoms in batch])
