"""How long the tabulated OMAT-0 shape takes to export with every cache empty: python -m benchmarks.export_time"""

import argparse
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import torch

from benchmarks.earlier_commit import compile_command, settings_for
from tests.workloads import mace_model


def cold_export_seconds(model: Path, commit: str | None) -> float:
    with tempfile.TemporaryDirectory() as folder:
        settings = settings_for(commit)
        # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder.
        settings["env"] |= dict.fromkeys(("EQUI_EXPORT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), folder)
        command = compile_command(model, Path(folder, "mace.pt2"), "--tabulate", "--elements", "O,Ti,Sr")
        start = time.monotonic()
        subprocess.run(command, check=True, **settings)
        return time.monotonic() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", nargs="+", default=[], help="earlier commits to time as well")
    parser.add_argument("--model", type=Path, default=Path("benchmarks/out/mpa0-medium.model"), help="made if absent")
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns")
    options = parser.parse_args()
    if not options.model.exists():
        options.model.parent.mkdir(parents=True, exist_ok=True)
        torch.save(mace_model("mpa0").float(), options.model)
    commits = [*options.commits, None]
    rounds = [[cold_export_seconds(options.model, commit) for commit in commits] for _ in range(options.rounds)]
    for commit, seconds in zip(commits, zip(*rounds)):
        each = ", ".join(f"{one:.1f}" for one in seconds)
        print(f"{commit or 'this tree'}: {statistics.median(seconds):.1f} s, the median of {each}")
