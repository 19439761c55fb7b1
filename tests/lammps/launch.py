"""Starting LAMMPS on some ranks of this machine. The benchmarks use this too."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
PYPI_PREFIX = ROOT / ".venv-lammps-pypi"  # from `scripts/environment.sh lammps`
_OWN_NETWORK = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


@functools.cache
def _isolation() -> tuple[str, ...]:
    """MPI listens on every interface it finds, so it gets a network namespace with loopback alone where it can."""
    works = shutil.which("unshare") and subprocess.run([*_OWN_NETWORK, "true"], capture_output=True).returncode == 0
    return _OWN_NETWORK if works else ()


def run_on_ranks(ranks: int, *command: Any, folder: Path) -> subprocess.CompletedProcess[str]:
    """Run a command under the MPI of PyPI's LAMMPS, with one thread a rank."""
    mpiexec = [*_isolation(), PYPI_PREFIX / "bin/mpiexec", "-launcher", "fork", "-hosts", "localhost", "-n", ranks]
    words, environment = list(map(str, [*mpiexec, *command])), {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(words, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def run_lmp(ranks: int, *arguments: Any, folder: Path) -> subprocess.CompletedProcess[str]:
    return run_on_ranks(ranks, PYPI_PREFIX / "bin/lmp", *arguments, folder=folder)


def write_data(path: Path, atoms: Any) -> None:
    """A data file whose types are O, Ti and Sr."""
    atoms.write(path, format="lammps-data", specorder=["O", "Ti", "Sr"], masses=True, velocities=True)
