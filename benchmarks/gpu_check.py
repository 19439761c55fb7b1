"""The GPU tests and a short benchmark, within 8 minutes: python -m benchmarks.gpu_check

It prints as it goes, and carries on past a failure. --rehearse runs a small version on the CPU.
"""

from __future__ import annotations

import argparse
import importlib.util
import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
_LAUNCHES = ("32x1", "64x2", "128x4")


class Stage(NamedTuple):
    name: str
    share: float  # of the time; what one stage leaves goes to those after it
    arguments: Sequence[str]
    environment: dict[str, str]


def stages(rehearse: bool, out: Path) -> list[Stage]:
    tests = ["pytest", "-m", "gpu", "-v", "--tb=short", "--continue-on-collection-errors"]
    layers = ["benchmarks", "--parts", "layers", "--rounds", "2", "--without", "e3nn compiled"]
    models = ["benchmarks", "--parts", "models", "--shapes", "medium", "--atoms", "1000", "--without", "e3nn compiled"]
    shared = {}
    if rehearse:
        shared = {"TRITON_INTERPRET": "1"}
        tests += ["tests/test_gpu.py", "tests/test_frozen.py"]
        layers += ["cuet", "--device", "cpu", "--backend", "triton", "--layer-atoms", "1", "--channels", "2"]
        layers += ["--layers", "contraction", "--rounds", "1"]
    elif importlib.util.find_spec("xdist"):
        tests += ["-n", "8"]
    found = [Stage("tests", 5, tests, shared), Stage("layers", 2, [*layers, "--out", str(out / "layers")], shared)]
    for launch in _LAUNCHES[1 : 2 if rehearse else None]:
        alone = ["--without", "e3nn", "e3nn compiled", "cuet", "OpenEquivariance", "--out", str(out / launch)]
        alone += ["--layers", "contraction" if rehearse else "convolution"]
        found.append(Stage(f"launch {launch}", 1, [*layers, *alone], {**shared, "EQUI_EXPORT_LAUNCH": launch}))
    return found if rehearse else [*found, Stage("models", 5, [*models, "--out", str(out / "models")], {})]


def run(planned: Sequence[Stage], seconds: float) -> dict[str, str]:
    deadline, outcomes = time.monotonic() + seconds, {}
    for i, stage in enumerate(planned):
        allowed = (deadline - time.monotonic()) * stage.share / sum(later.share for later in planned[i:])
        print(f"\n=== {stage.name}, for at most {allowed:.0f} s", flush=True)
        command, environment = [sys.executable, "-um", *stage.arguments], {**os.environ, **stage.environment}
        process = subprocess.Popen(command, cwd=ROOT, env=environment, start_new_session=True)
        try:
            outcomes[stage.name] = "failed" if process.wait(allowed) else "passed"
        except subprocess.TimeoutExpired:
            outcomes[stage.name] = "ran out of time"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
    return outcomes


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--out", type=Path, default=ROOT / "benchmarks/out")
    options = parser.parse_args(argv)
    import torch

    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no GPU: use --rehearse")
    outcomes = run(stages(options.rehearse, options.out.absolute()), 465)
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    return set(outcomes.values()) != {"passed"}


if __name__ == "__main__":
    sys.exit(main())
