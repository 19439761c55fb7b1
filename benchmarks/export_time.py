"""How long an export for all 89 elements takes, with empty caches and again with other weights.

python -m benchmarks.export_time
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import torch

from benchmarks.earlier_commit import settings_for
from tests.workloads import PUBLISHED_SIZES, mace_model

_EXPORT = """
import sys, time, mace, torch
from equi_export import export
model, start = torch.load(sys.argv[1], weights_only=False), time.monotonic()
export(model, path=sys.argv[2], dtype=torch.float32, **{"tabulate": True} if sys.argv[3] else {})
print(time.monotonic() - start)
"""


def model_file(folder: Path, family: str, seed: int) -> Path:
    if not (path := folder.absolute() / f"{family}-published-seed{seed}.model").exists():
        folder.mkdir(parents=True, exist_ok=True)
        torch.save(mace_model(family, seed=seed, **PUBLISHED_SIZES.get(family, {})), path)
    return path


def export_seconds(model: Path, caches: str, commit: str | None = None) -> tuple[float, float]:
    """Return the times of `export` and of its whole process. An earlier commit gets `tabulate=True`."""
    settings = settings_for(commit)
    # Inductor keeps its precompiled headers under TMPDIR, whatever its cache folder.
    settings["env"] |= dict.fromkeys(("EQUI_EXPORT_CACHE", "TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), caches)
    command, start = (
        [sys.executable, "-Wignore", "-c", _EXPORT, model, f"{caches}/out.pt2", commit or ""],
        time.monotonic(),
    )
    printed = subprocess.check_output(command, text=True, **settings)
    return float(printed.split()[-1]), time.monotonic() - start


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commits", nargs="+", default=[], help="earlier commits to time as well, on the first family")
    parser.add_argument("--families", nargs="+", choices=["mpa0", "mp0", "mh1"], default=["mpa0", "mh1"])
    parser.add_argument("--out", type=Path, default=Path("benchmarks/out"), help="where the models are kept")
    parser.add_argument("--rounds", type=int, default=3, help="the contenders take turns")
    options = parser.parse_args()
    cases = [(options.families[0], commit) for commit in options.commits] + [(one, None) for one in options.families]
    times = defaultdict(list)
    for family, commit in cases * options.rounds:
        with tempfile.TemporaryDirectory() as caches:
            for seed, which in enumerate([f"at {commit}"] if commit else ["first", "second"]):
                times[f"{family}, {which}"].append(
                    export_seconds(model_file(options.out, family, seed), caches, commit)
                )
    for name, rounds in times.items():
        inside, whole = map(statistics.median, zip(*rounds))
        each = ", ".join(f"{one:.1f}" for one, _ in rounds)
        print(f"{name}: {inside:.1f} s in export, the median of {each}; {whole:.1f} s for the whole process")
