"""The tabulated OMAT-0 shape in LAMMPS on one and two ranks, beside ASE, and a model of many ranks.

python -m benchmarks.lammps_ranks. It takes --out, --rounds and --reuse as python -m benchmarks does.
"""

from __future__ import annotations

import re
import statistics
import sys
import time

import numpy as np
import torch

from benchmarks.__main__ import parse
from benchmarks.models import package_file
from benchmarks.stepping import ase_step
from equi_export.ase import Calculator
from equi_export.lammps.plugin import build_plugin
from tests.lammps.launch import PYPI_PREFIX, ROOT, run_lmp, write_data
from tests.workloads import mace_model, perovskite

_STEPS = 8
# Assumed of a cluster: a rank's share of the network, and the time that one message takes to start.
_BYTES_PER_SECOND, _LATENCY = 2e8, 5e-6


def modelled_efficiency(atoms: int, ranks: int, seconds_per_atom: float, row_bytes: int, reach: float) -> str:
    """For cubic domains of SrTiO3. Each edge is computed once, so only the exchanges and uneven domains cost."""
    side = 3.905 * (atoms / 5) ** (1 / 3)
    ghosts = atoms * ((1 + 2 * reach / side) ** 3 - 1)
    sent = ghosts * 2 * (row_bytes + 24)  # features and positions out; their gradients and forces back
    # A step waits for the fullest rank. Its atoms are drawn as in a gas, which overstates that for a solid.
    fullest = np.random.default_rng(0).poisson(atoms, (200, ranks)).max(1).mean()
    seconds = fullest * seconds_per_atom + sent / _BYTES_PER_SECOND + 24 * _LATENCY
    return f"{sent / 1e6:.0f} MB, {atoms * seconds_per_atom / seconds:.0%}"


def main() -> None:
    options = parse([*sys.argv[1:], "--device", "cpu"])
    torch.serialization.add_safe_globals([slice])
    package = package_file(options, "mpa0", "medium", True, lambda: mace_model("mpa0")).absolute()
    if not (options.reuse and (options.out / "equi_export_plugin.so").exists()):
        build_plugin(options.out / "equi_export_plugin.so", PYPI_PREFIX, None)
    write_data(options.out / "structure.data", atoms := perovskite(8))
    torch.set_num_threads(1)
    calculator = Calculator(package)
    step = ase_step(atoms, calculator)
    for _ in range(2):  # a package takes two calls to settle on its memory
        step()

    def in_ase() -> float:
        start = time.perf_counter()
        for _ in range(_STEPS):
            step()
        return time.perf_counter() - start

    def in_lammps(ranks: int) -> float:
        variables = ["-var", "package", package, "-var", "steps", _STEPS]
        done = run_lmp(ranks, "-in", ROOT / "examples/in.lammps", *variables, folder=options.out)
        done.check_returncode()
        return float(re.search(r"Loop time of (\S+)", done.stdout)[1])

    rounds = [(in_ase(), in_lammps(1), in_lammps(2)) for _ in range(options.rounds)]
    ase, one, two = (statistics.median(seconds) / _STEPS / len(atoms) for seconds in zip(*rounds))
    print(f"measured on {len(atoms)} atoms with one thread a rank, in µs per atom")
    print(f"ASE {1e6 * ase:.0f}, one rank {1e6 * one:.0f}, two ranks {1e6 * two:.0f}")
    print(f"one rank takes {one / ase:.2f} of ASE's time, and two are {one / two:.2f} times as fast as one")
    print("modelled: sent by a rank in a step, and efficiency, on 8, 100 and 1,000 ranks")
    manifest = calculator.package.manifest
    for count in (320, 1080, 5000, 20_480):
        cells = [
            modelled_efficiency(count, n, one, sum(manifest["exchanges"]), manifest["cutoff"] + 1)
            for n in (8, 100, 1000)
        ]
        print(f"{count:7,} atoms a rank: {' | '.join(cells)}")


if __name__ == "__main__":
    main()
