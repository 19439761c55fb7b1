"""Tabulated MP-0 medium in LAMMPS on one and two ranks, and what a ghost shell costs.

python -m benchmarks.lammps_ranks. It takes --out and --reuse as python -m benchmarks does.
"""

from __future__ import annotations

import re
import sys

import numpy as np
import torch

from benchmarks.__main__ import parse
from benchmarks.lammps_launch import ROOT, launch, missing_lammps, write_data
from benchmarks.models import package_file
from benchmarks.workloads import mace_model, perovskite, perovskite_of
from equi_export.structures.shell import Shell


def shell_cost(cells: int, layers: int = 2, cutoff: float = 6.0) -> str:
    """For a cubic domain of SrTiO3 with other ranks on every side."""
    margin = int(layers * cutoff / 3.905) + 1
    atoms = perovskite(cells + 2 * margin)
    corners = np.indices((cells + 2 * margin,) * 3).reshape(3, -1).T.repeat(5, axis=0)
    owned = ((corners >= margin) & (corners < margin + cells)).all(1)
    positions = atoms.positions[np.argsort(~owned, kind="stable")]
    size = owned.sum()
    nodes, (centres, _), _, _ = Shell(cutoff, layers, 0).graph(positions, np.arange(len(atoms)), size)
    edges = len(centres) / (centres < size).sum()
    return f"{size:7,} atoms a rank: {len(nodes) / size:5.1f} times the nodes, {edges:4.1f} times the edges"


def main() -> None:
    if reason := missing_lammps():
        sys.exit(reason)
    options = parse([*sys.argv[1:], "--device", "cpu"])
    torch.serialization.add_safe_globals([slice])
    package = package_file(options, "mp0", "medium", True, mace_model).absolute()
    print("measured, with one thread a rank")
    for atoms in map(perovskite_of, (1080, 5000)):
        write_data(options.out / "structure.data", atoms)
        for ranks in (1, 2):
            done = launch(
                ranks, "lmp", "-in", ROOT / "examples/in.lammps", "-var", "package", package, folder=options.out
            )
            done.check_returncode()
            seconds, steps = map(
                float, re.search(r"Loop time of (\S+) on \d+ procs for (\d+) steps", done.stdout).groups()
            )
            print(
                f"{len(atoms):7,} atoms on {ranks} ranks: {1e6 * seconds / steps / len(atoms):.0f} µs per atom",
                flush=True,
            )
    print("counted")
    for cells in (4, 6, 10, 16, 27):
        print(shell_cost(cells), flush=True)


if __name__ == "__main__":
    main()
