"""A step of tabulated 7net-0 with D3 and without: python -m benchmarks.dispersion

D3 has SevenNet's cutoffs. `--peers` adds the time that other libraries take for D3 alone, where they are installed.
"""

from __future__ import annotations

import argparse
import importlib.util
from collections.abc import Callable
from typing import Any

import torch
from ase import Atoms, units
from ase.build import bulk

from benchmarks.stepping import ase_step
from benchmarks.timing import interleaved_medians, machine_name
from equi_export.ase import Calculator

_CELLS = {64: (2, 2, 2), 2000: (5, 5, 10)}
_MOST_ATOMS_FOR_TORCH_DFTD = 64  # it takes about 2 kB for each pair


def torch_dftd(settings: dict[str, Any], device: Any = "cpu", dtype: torch.dtype = torch.float64) -> Any:
    """torch-dftd's calculator, for the settings in the `parameters` of ours."""
    from torch_dftd.torch_dftd3_calculator import TorchDFTD3Calculator

    names = {"damping": "damping", "xc": "xc", "cutoff": "cutoff", "cnthr": "coord_cutoff"}
    given = {theirs: settings[f"dispersion_{ours}"] for theirs, ours in names.items()}
    return TorchDFTD3Calculator(device=str(device), dtype=dtype, **given)


def simple_dftd3(atoms: Atoms, settings: dict[str, Any]) -> Callable[[], Any]:
    from dftd3.interface import DispersionModel, RationalDampingParam

    model = DispersionModel(atoms.numbers, atoms.positions / units.Bohr, atoms.cell.array / units.Bohr, atoms.pbc)
    far, near = (settings[f"dispersion_{name}"] / units.Bohr for name in ("cutoff", "coord_cutoff"))
    model.set_realspace_cutoff(far, near, near)
    return lambda: model.get_dispersion(RationalDampingParam(method="pbe", atm=False), grad=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="7net-0", help="or a tabulated package")
    parser.add_argument("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    print(machine_name(options.device))
    for count, cells in _CELLS.items():
        atoms = bulk("Si", cubic=True).repeat(cells)
        atoms.rattle(0.05, seed=0)
        plain, with_d3 = (
            Calculator(options.model, device=options.device, tabulate=True, dispersion=flag) for flag in (False, True)
        )
        steps = {"without D3": ase_step(atoms, plain), "with D3": ase_step(atoms, with_d3)}
        if options.peers and importlib.util.find_spec("dftd3"):
            steps["simple-dftd3 alone"] = simple_dftd3(atoms, with_d3.parameters)
        if options.peers and count <= _MOST_ATOMS_FOR_TORCH_DFTD:
            steps["torch-dftd alone"] = ase_step(atoms, torch_dftd(with_d3.parameters, options.device, torch.float32))
        for step in [*steps.values()] * 2:
            step()
        times = interleaved_medians(steps, options.device, options.rounds)
        for name, seconds in times.items():
            print(
                f"{count:5} atoms, {name:18} {1e3 * seconds:9.1f} ms {seconds / times['without D3']:7.2f}", flush=True
            )


if __name__ == "__main__":
    main()
