"""Gather the wheels that the GPU check needs on an offline machine: python -m benchmarks.gpu_bundle

They are for x86-64 Linux, Python 3.12 and torch 2.11 with CUDA 13, whatever this machine has.
"""

from __future__ import annotations

import argparse
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Sequence
from pathlib import Path

FOLDER = Path(__file__).parents[1] / "gpu-bundle"
REQUIREMENTS = Path(__file__).with_suffix(".txt")
MOST_BYTES = 55 * 2**20
PYTHON = (3, 12)
_PLATFORMS = ("manylinux_2_28_x86_64", "manylinux2014_x86_64")
# MACE imports this module whenever it is imported. The real one needs matplotlib and pandas, which would not fit.
_PLOTTING = "mace/cli/visualise_train.py"
_NO_PLOTTING = """
class TrainingPlotter:
    def __init__(self, *args, **kwargs):
        raise ImportError("the bundle of the GPU check leaves out MACE's plots")
"""


def build(folder: Path) -> int:
    """Replace the wheels in `folder`, and return their size in bytes. A failure leaves the old ones."""
    with tempfile.TemporaryDirectory() as downloads:
        command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--only-binary=:all:"]
        command += ["--python-version={}.{}".format(*PYTHON), *(f"--platform={name}" for name in _PLATFORMS)]
        if subprocess.run([*command, "--dest", downloads, "--requirement", REQUIREMENTS]).returncode:
            sys.exit("pip could not download the wheels")
        wheels = list(Path(downloads).iterdir())
        if (size := sum(wheel.stat().st_size for wheel in wheels)) > MOST_BYTES:
            sys.exit(f"the wheels take {size / 2**20:.1f} MiB, and the limit is {MOST_BYTES / 2**20:.0f}")
        folder.mkdir(exist_ok=True)
        for old in folder.glob("*.whl"):
            old.unlink()
        for wheel in wheels:
            shutil.move(wheel, folder)
    return size


def unpack(folder: Path, site: Path) -> None:
    """Make `site` a folder for PYTHONPATH. These wheels need no more than unzipping, and pip may be absent."""
    for wheel in folder.glob("*.whl"):
        with zipfile.ZipFile(wheel) as archive:
            # MACE's wheel holds its `tests`, which would hide ours.
            archive.extractall(site, [name for name in archive.namelist() if not name.startswith("tests/")])
    (site / _PLOTTING).write_text(_NO_PLOTTING)


def main(argv: Sequence[str] | None = None) -> None:
    argparse.ArgumentParser(description=__doc__).parse_args(argv)
    print(f"{FOLDER}: {build(FOLDER) / 2**20:.1f} MiB")


if __name__ == "__main__":
    main()
