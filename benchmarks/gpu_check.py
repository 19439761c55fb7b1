"""Times, profiles and tests on a GPU, the most wanted first: python -m benchmarks.gpu_check

Each result is on disk as soon as it is known, and a stage that fails stops no other. docs/gpu-check.md has the rest.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import gpu_bundle

ROOT = Path(__file__).parents[1]
RESULTS, LOG = "results.jsonl", "log.txt"
STAGES = ("tabulated", "e3nn", "cuet", "tests", "exact", "layers", "cuet-layers", "SevenNet")


class Stage(NamedTuple):
    name: str
    arguments: Sequence[str | Path]  # of `python -m`
    share: float = 1  # the most that it may take of the whole time, so that a hang leaves some for the others
    is_peer: bool = False  # if so, its failure is reported and is not ours
    needs: str = "equi_export"  # it is left out if this package is not installed


def record(results: Path, result: Mapping[str, Any]) -> None:
    line = json.dumps(result)
    with results.open("a") as file:
        print(line, file=file)
    print(line[:2000], flush=True)


_DEFAULT = "equi_export by default"  # in float32 it is the tabulated package again


def stages(options: argparse.Namespace, work: Path) -> list[Stage]:
    toy, packages = options.rehearse, work / "models"
    model = ["--model", *(options.model or ("mpa0", "toy" if toy else "medium")), *["--rehearse"] * toy]
    model += ["--results", options.out / RESULTS, "--out", packages]
    shared = ["--rounds", "1" if toy else "2", "--device", "cuda"]
    layers = ["benchmarks", *shared, "--parts", "layers", "--out", work / "layers"]
    layers += ["--ceiling-side", "64", "--layer-atoms", "2", "--channels", "2"] * toy
    layers += [*["--layers", "linear", "convolution"] * toy, "--without", "e3nn compiled"]
    sevennet = ["benchmarks.sevennet", "speed", *shared, "--out", packages, "--reuse"]
    sevennet += ["--atoms", "5", "--models", "toy", "--without", "equi_export", _DEFAULT] * toy
    sevennet += ["--atoms", "1000", "--models", "7net-0", "--without", _DEFAULT] * (not toy)
    tests = ["pytest", "-m", "gpu", "--tb=short", "-p", "no:cacheprovider", "--continue-on-collection-errors"]
    tests += [f"--ignore={path}" for path in _files_without_gpu_tests()]
    tests += ["--collect-only", "-q"] if toy else ["-v", *["-n", "8"] * bool(importlib.util.find_spec("xdist"))]
    return [
        Stage("tabulated", ["benchmarks.gpu_model", "tabulated", *model], 0.7, needs="mace"),
        Stage("e3nn", ["benchmarks.gpu_model", "e3nn", *model], 0.2, is_peer=True, needs="mace"),
        Stage("cuet", ["benchmarks.gpu_model", "cuet", *model], 0.3, is_peer=True, needs="mace"),
        Stage("tests", tests),
        Stage("exact", ["benchmarks.gpu_model", "exact", *model], needs="mace"),
        Stage("layers", [*layers, "cuet", "OpenEquivariance"], 0.4),
        Stage("cuet-layers", [*layers, "e3nn", "equi_export"], 0.4, is_peer=True),
        Stage("SevenNet", sevennet, needs="sevenn"),
    ]


def _files_without_gpu_tests() -> list[Path]:
    """pytest would import them, and they may need packages that the bundle lacks."""
    files = (ROOT / "tests").rglob("test_*.py")
    return [path.relative_to(ROOT) for path in files if not re.search(rb"ON_A_GPU|mark\.gpu", path.read_bytes())]


def run(planned: Sequence[Stage], seconds: float, out: Path, quiet: bool = False) -> dict[str, str]:
    """Return each stage's outcome. What the stages print is added to the log in `out`, and shown unless `quiet`."""
    deadline, outcomes = time.monotonic() + seconds, {}
    for stage in planned:
        start = time.monotonic()
        allowed = min(seconds if stage is planned[-1] else stage.share * seconds, deadline - start)
        if importlib.util.find_spec(stage.needs) is None:
            outcome = f"absent: {stage.needs} is not installed"
        elif allowed < 1:
            outcome = "not started"
        else:
            _show([f"\n=== {stage.name}, for at most {allowed:.0f} s\n".encode()], out / LOG, quiet=False)
            outcome = _outcome_of(stage, allowed, out / LOG, quiet)
        outcomes[stage.name] = outcome
        took = round(time.monotonic() - start)
        record(out / RESULTS, {"kind": "stage", "stage": stage.name, "outcome": outcome, "took_seconds": took})
    return outcomes


def _outcome_of(stage: Stage, seconds: float, log: Path, quiet: bool) -> str:
    command = [sys.executable, "-um", *stage.arguments]
    process: Any = subprocess.Popen(
        command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, start_new_session=True
    )
    (showing := threading.Thread(target=_show, args=(process.stdout, log, quiet), daemon=True)).start()
    try:
        return "failed" if process.wait(seconds) else "passed"
    except subprocess.TimeoutExpired:
        return "ran out of time"
    finally:
        with contextlib.suppress(ProcessLookupError):  # its children too, which may hold the GPU
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        showing.join(5)


def _show(lines: Iterable[bytes], log: Path, quiet: bool) -> None:
    with log.open("ab", buffering=0) as file:
        for line in lines:
            file.write(line)
            if not quiet:
                print(line.decode(errors="replace"), end="", flush=True)


def _use_bundle(site: Path) -> None:
    """Put the bundle's packages ahead of the machine's, for this process and the stages."""
    if not any(gpu_bundle.FOLDER.glob("*.whl")):
        sys.exit("cuequivariance is not installed. Install the project, or build a bundle: see docs/gpu-check.md")
    if sys.version_info[:2] != gpu_bundle.PYTHON:
        sys.exit("the bundle is for Python {}.{}, and this is {}.{}".format(*gpu_bundle.PYTHON, *sys.version_info))
    gpu_bundle.unpack(gpu_bundle.FOLDER, site)
    sys.path.insert(1, str(site))
    _prepend("PYTHONPATH", ROOT, site)


def _prepend(variable: str, *folders: Path) -> None:
    os.environ[variable] = os.pathsep.join(map(str, filter(None, [*folders, os.environ.get(variable)])))


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    add = parser.add_argument
    add("--stages", nargs="+", choices=STAGES, default=STAGES, help="default: all. They keep this order")
    add("--seconds", type=float, help="for all the stages; default: 560, or 3,000 in a rehearsal")
    add("--out", type=Path, default=ROOT / "benchmarks/out", help=f"where lines are added to {RESULTS} and {LOG}")
    add("--work", type=Path, help="keep the packages in this folder, and take those that it has as they are")
    add("--model", nargs=2, metavar=("FAMILY", "SHAPE"), help="of the MACE; default: mpa0 medium, as OMAT-0 is")
    add("--rehearse", action="store_true", help="for the simulated GPU: toy sizes, and the tests are only collected")
    options = parser.parse_args(argv)
    import torch

    if not torch.cuda.is_available():  # this does not open the GPU, which may admit only one process
        parser.error("torch finds no GPU. For a rehearsal without one: scripts/rehearse-gpu-check.sh")
    options.out = options.out.absolute()
    options.out.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="equi_export-") as scratch:
        if importlib.util.find_spec("cuequivariance") is None:
            _use_bundle(Path(scratch, "site"))
        work = Path(options.work or scratch).absolute()
        planned = [stage for stage in stages(options, work) if stage.name in options.stages]
        outcomes = run(planned, options.seconds or (3000 if options.rehearse else 560), options.out, options.rehearse)
    print("\n" + "\n".join(f"{name}: {outcome}" for name, outcome in outcomes.items()))
    if unfinished := [name for name, outcome in outcomes.items() if outcome in ("ran out of time", "not started")]:
        print("For the rest: python -m benchmarks.gpu_check --stages", *unfinished)
    ours = [outcomes[stage.name] for stage in planned if not stage.is_peer]
    return any(outcome != "passed" and not outcome.startswith("absent") for outcome in ours)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # so that the running stage is ended too
    sys.exit(main())
