"""A fine-tuning step of MACE-OMAT-0 medium's shape: `mace_run_train` beside `equi-export train`.

python -m benchmarks.training

Both are run as commands, in turns. A step's time is the one that MACE's trainer logs. Memory is the
peak resident size of the process, and how far that is above mace_run_train's size as it starts to train.
"""

from __future__ import annotations

import argparse
import statistics
import tempfile
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import ase.io
import numpy as np
import torch

from tests.training.running import COMMANDS, Run, labelled, run_command
from tests.workloads import HIDDEN_IRREPS, mace_model, perovskite

# The first compiles our kernels, and TorchScript optimises e3nn's in the first two.
_WARM_UP_STEPS = 2


def prepare(folder: Path, options: argparse.Namespace) -> list[str]:
    """Write the model and the data, and return the arguments that fine-tune one on the other."""
    model = mace_model("mpa0", HIDDEN_IRREPS["medium"]).to(getattr(torch, options.dtype))
    torch.save(model, folder / "foundation.model")
    ase.io.write(folder / "train.xyz", [labelled(perovskite(2, seed)) for seed in range(options.structures)])
    ase.io.write(folder / "valid.xyz", labelled(perovskite(1)))
    arguments = {
        "name": "benchmark",
        "foundation_model": folder / "foundation.model",
        "foundation_model_elements": not options.own_elements,
        "multiheads_finetuning": False,
        "train_file": folder / "train.xyz",
        "valid_file": folder / "valid.xyz",
        "E0s": "foundation",
        "loss": "stress",
        "lr": 1e-4,
        "batch_size": options.structures,
        "max_num_epochs": _WARM_UP_STEPS + options.steps,
        "eval_interval": 1000,
        "default_dtype": options.dtype,
        "device": options.device,
        "plot": False,
    }
    return [f"--{name}={value}" for name, value in arguments.items()]


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.training", description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--structures", type=int, default=4, help="in a batch, of 40 atoms each")
    parser.add_argument("--own-elements", action="store_true", help="keep the data's 3 elements, not all 89")
    parser.add_argument("--steps", type=int, default=4, help="that are timed in each run")
    parser.add_argument("--rounds", type=int, default=1)
    options = parser.parse_args(argv)
    runs: dict[str, list[Run]] = {name: [] for name in COMMANDS}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        # In another process, because a child's peak memory starts at its parent's.
        with ProcessPoolExecutor(1) as pool:
            arguments = pool.submit(prepare, folder, options).result()
        for turn, name in enumerate([*COMMANDS] * options.rounds):
            runs[name].append(run_command([*COMMANDS[name], *arguments], folder / f"run{turn}", options.threads))
    theirs, ours = runs.values()
    np.testing.assert_allclose(ours[0].losses, theirs[0].losses, rtol=1e-3 if options.dtype == "float32" else 1e-8)
    seconds = [statistics.median(t for run in own for t in run.seconds[_WARM_UP_STEPS:]) for own in runs.values()]
    peaks = [max(run.peak_bytes for run in own) for own in runs.values()]
    idle = min(run.idle_bytes for run in theirs)
    for name, step, peak in zip(runs, seconds, peaks):
        print(
            f"{name:18} {step:7.3f} s a step ({seconds[0] / step:4.1f} times as fast), "
            f"training adds {(peak - idle) / 1e6:6,.0f} MB ({(peak - idle) / (peaks[0] - idle):4.0%}), "
            f"the process peaks at {peak / 1e6:6,.0f} MB ({peak / peaks[0]:4.0%})"
        )


if __name__ == "__main__":
    main()
