"""Starting LAMMPS, or its Python, on some ranks of this machine. The benchmarks use this too."""

from __future__ import annotations

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[2]
# The folder of a conda environment with LAMMPS, for the same Python release as this one.
PREFIX = Path(os.environ.get("EQUI_EXPORT_LAMMPS") or ROOT / ".venv-lammps")
PYPI_PREFIX = ROOT / ".venv-lammps-pypi"  # from `scripts/environment.sh lammps`
_OWN_NETWORK = ("unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh")


def missing_lammps() -> str | None:
    if (PREFIX / "lib" / "python{}.{}".format(*sys.version_info) / "site-packages" / "lammps").is_dir():
        return None
    return f"there is no LAMMPS for this Python in {PREFIX}: see docs/deployment.md, or set EQUI_EXPORT_LAMMPS"


@functools.cache
def _isolation() -> tuple[str, ...]:
    """MPI listens on every interface it finds, so it gets a network namespace with loopback alone where it can."""
    works = shutil.which("unshare") and subprocess.run([*_OWN_NETWORK, "true"], capture_output=True).returncode == 0
    return _OWN_NETWORK if works else ()


def launch(ranks: int, program: str, *arguments: Any, folder: Path = ROOT) -> subprocess.CompletedProcess[str]:
    """`program` is "lmp" or "python". It imports torch and equi_export from where this process does."""
    mpirun = [PREFIX / "bin/mpirun", "-np", ranks, "--oversubscribe", "--allow-run-as-root", "--bind-to", "none"]
    mpirun += ["--mca", "pml", "ob1", "--mca", "btl", "self,sm", "--prtemca", "prte_if_include", "lo"]
    given = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    packages = [*given, str(ROOT), *(path for path in sys.path if path.endswith("-packages"))]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(packages), "OMP_NUM_THREADS": "1"}
    environment["PATH"] = os.pathsep.join([str(PREFIX / "bin"), os.environ["PATH"]])
    command = [*_isolation(), *map(str, [*mpirun, PREFIX / "bin" / program, *arguments])]
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def run_lmp(ranks: int, *arguments: Any, folder: Path) -> subprocess.CompletedProcess[str]:
    """Run PyPI's `lmp`, with one thread a rank."""
    mpiexec = [PYPI_PREFIX / "bin/mpiexec", "-launcher", "fork", "-hosts", "localhost", "-n", ranks]
    command = [*_isolation(), *map(str, [*mpiexec, PYPI_PREFIX / "bin/lmp", *arguments])]
    environment = {**os.environ, "OMP_NUM_THREADS": "1"}
    return subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=900)


def write_data(path: Path, atoms: Any) -> None:
    """A data file whose types are O, Ti and Sr."""
    atoms.write(path, format="lammps-data", specorder=["O", "Ti", "Sr"], masses=True, velocities=True)
