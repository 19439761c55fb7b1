"""Batches and labels for a MACE, and a run of either training command. The benchmarks use these too."""

from __future__ import annotations

import json
import mmap
import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from ase import Atoms

COMMANDS = {
    "mace_run_train": [sys.executable, "-m", "mace.cli.run_train"],
    "equi-export train": [sys.executable, "-c", "from equi_export.cli import main; raise SystemExit(main())", "train"],
}


class Run(NamedTuple):
    losses: list[float]
    seconds: list[float]
    idle_bytes: int  # as training starts, with the libraries, the model and the data loaded
    peak_bytes: int


def batch_of(model: Any, structures: Sequence[Atoms]) -> dict[str, Any]:
    """MACE's own batch of the structures, on the model's device and in its type."""
    from mace import data, tools

    table = tools.AtomicNumberTable(model.atomic_numbers.tolist())
    weight = next(model.parameters())
    with tools.torch_tools.default_dtype(weight.dtype):
        graphs = [
            data.AtomicData.from_config(data.config_from_atoms(one), table, model.r_max.item()) for one in structures
        ]
    return tools.torch_geometric.Batch.from_data_list(graphs).to(weight.device).to_dict()


def labelled(atoms: Atoms) -> Atoms:
    """The structure with made-up labels of order one, under the names that MACE reads by default."""
    atoms.info["REF_energy"] = -0.1 * atoms.numbers.sum() + np.sin(atoms.positions).mean()
    atoms.info["REF_stress"] = 0.01 * np.cos(atoms.positions.ravel()[:6])
    atoms.arrays["REF_forces"] = np.sin(3 * atoms.positions)
    return atoms


def logged_steps(folder: Path) -> list[dict[str, float]]:
    """What MACE's trainer recorded of each optimiser step of a run in this folder."""
    [log] = (folder / "results").glob("*_train.txt")
    return [entry for line in log.read_text().splitlines() if (entry := json.loads(line))["mode"] == "opt"]


def run_command(command: Sequence[str], folder: Path, threads: int) -> Run:
    folder.mkdir()
    environment = {**os.environ, "OMP_NUM_THREADS": str(threads)}
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    output, idle_bytes = "", 0
    with subprocess.Popen([*command, f"--work_dir={folder}"], env=environment, **pipes) as process:
        for line in process.stdout:
            output += line
            if "Started training" in line:
                idle_bytes = int(Path(f"/proc/{process.pid}/statm").read_text().split()[1]) * mmap.PAGESIZE
        _, status, usage = os.wait4(process.pid, 0)
    if status or not idle_bytes:
        raise RuntimeError(f"{' '.join(command)} did not train:\n{output[-4000:]}")
    steps = logged_steps(folder)
    return Run([step["loss"] for step in steps], [step["time"] for step in steps], idle_bytes, 1024 * usage.ru_maxrss)
