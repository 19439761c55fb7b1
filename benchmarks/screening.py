"""`equi-export run` on many small structures, against the package alone: python -m benchmarks.screening

One run labels the whole file. After every tenth batch its clock is stopped, and the package alone is timed on that
batch, so that both rates see the same structures and the same state of the machine.
"""

from __future__ import annotations

import argparse
import resource
import tempfile
import time
from pathlib import Path
from typing import Any

import ase.io
import numpy as np
import torch
from ase import Atoms
from ase.calculators.singlepoint import SinglePointCalculator

import equi_export
from equi_export.package.inputs import prepare_inputs
from equi_export.package.loader import Package
from equi_export.screening.labelling import Options, label_files
from tests.workloads import HIDDEN_IRREPS, MP_ELEMENTS, mace_model

_DISTINCT = 2000


def small_crystal(rng: np.random.Generator) -> Atoms:
    """4 to 16 atoms of 2 to 4 of the 89 elements, at about 13 Å³ an atom, with an identifier and labels."""
    repeat = [(1, 1, 1), (2, 1, 1), (3, 1, 1), (2, 2, 1)][rng.integers(4)]
    sites = [(0, 0, 0), (0.5, 0.5, 0), (0.5, 0, 0.5), (0, 0.5, 0.5)]
    atoms = Atoms("X4", scaled_positions=sites, cell=3.73 * (np.eye(3) + rng.normal(0, 0.03, (3, 3))), pbc=True)
    atoms = atoms.repeat(repeat)
    atoms.numbers = rng.choice(rng.choice(MP_ELEMENTS, rng.integers(2, 5), replace=False), len(atoms))
    atoms.rattle(0.1, rng=rng)
    atoms.info["material_id"] = f"mp-{rng.integers(10**7)}"
    labels = {"energy": rng.normal(), "forces": rng.normal(size=(len(atoms), 3)), "stress": rng.normal(size=6)}
    atoms.calc = SinglePointCalculator(atoms, **labels)
    return atoms


def write_structures(path: Path, count: int) -> None:
    """`_DISTINCT` structures over and over, since ASE would take minutes to write them all."""
    rng = np.random.default_rng(0)
    structures = [small_crystal(rng) for _ in range(min(count, _DISTINCT))]
    ase.io.write(path, structures)
    text = path.read_text()
    with path.open("a") as file:
        file.writelines([text] * (count // len(structures) - 1))
        ase.io.write(file, structures[: count % len(structures)], format="extxyz")


class _RepeatingPackage(Package):
    """Times the package alone on every tenth batch, and prints the memory in use now and then."""

    calls = atoms = repeated_atoms = 0
    repeated_seconds = 0.0

    def _run(self, inputs: list[torch.Tensor]) -> Any:
        outputs = super()._run(list(inputs))
        self.calls, self.atoms = self.calls + 1, self.atoms + len(inputs[0])
        if self.calls % 10 == 0:
            start = time.perf_counter()
            super()._run(prepare_inputs(self.manifest, self.device, inputs, {}))
            self.repeated_seconds += time.perf_counter() - start
            self.repeated_atoms += len(inputs[0])
        if self.calls % 100 == 0:
            resident = int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()
            print(f"after {self.atoms} atoms: {resident / 1e6:.0f} MB", flush=True)
        return outputs


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--structures", type=int, default=100_000)
    parser.add_argument("--shape", choices=HIDDEN_IRREPS, default="small", help="of MP-0, tabulated, in float32")
    parser.add_argument("--package", type=Path, help="where to keep the package; one that is there is used as it is")
    parser.add_argument("--suffix", default=".extxyz", help="the output's format")
    options = parser.parse_args()
    if options.structures < 2000:
        parser.error("--structures must be 2000 or more, so that some batches are timed")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options.package = options.package or folder / "model.pt2"
        if not options.package.exists():
            model = mace_model("mp0", HIDDEN_IRREPS[options.shape])
            equi_export.export(model, path=options.package, dtype=torch.float32, tabulate=True)
        write_structures(folder / "in.extxyz", options.structures)
        loaded = equi_export.load(options.package)
        package, start = _RepeatingPackage(loaded.path, loaded.manifest, loaded.device), time.perf_counter()
        label_files(package, [str(folder / "in.extxyz")], folder / f"out{options.suffix}", Options(quiet=True))
        run = time.perf_counter() - start - package.repeated_seconds
    alone = package.repeated_seconds * package.atoms / package.repeated_atoms
    print(
        f"{options.structures} structures, {package.atoms} atoms, {torch.get_num_threads()} threads: "
        f"run {options.structures / run:.0f} a second, the package alone {options.structures / alone:.0f}: "
        f"{alone / run:.1%}"
    )


if __name__ == "__main__":
    main()
