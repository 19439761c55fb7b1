"""Layers and whole models beside other libraries, on a CPU or a GPU: python -m benchmarks

Results are checked before they are timed. The command fails if one of ours is wrong, or if nothing was timed.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import itertools
import json
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import equi_export
from benchmarks import report
from benchmarks.layers import run_layers
from benchmarks.timing import ceilings, machine_name


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add("--device", type=torch.device, default="cuda" if torch.cuda.is_available() else "cpu")
    add("--parts", nargs="+", choices=["layers", "models"], default=["layers", "models"])
    layers = ["linear", "convolution", "contraction"]
    add("--layers", nargs="+", choices=layers, default=layers)
    add("--layer-atoms", type=int, help="each has 90 edges; default: 320 on a CPU, 1000 on a GPU")
    add("--channels", type=int, default=128, help="of the layers")
    add("--backend", choices=["aten", "cpp", "triton"], help="default: by device")
    families = ["mp0", "mpa0", "mh1", "omol", "off23"]
    add("--families", nargs="+", choices=families, default=["mpa0"], help="mpa0 is OMAT-0's too")
    add("--systems", nargs="+", choices=["SrTiO3", "melt", "water", "molecule", "stream"], default=["SrTiO3"])
    add("--commits", nargs="+", default=[], help="earlier commits as contenders, tabulated and on the CPU")
    add("--idle", action="store_true", help="give the model the zeros of the published MP-0 medium")
    add(
        "--all-elements",
        action="store_true",
        help="add packages for every element: the default one, and a tabulated one",
    )
    add(
        "--shapes",
        nargs="+",
        choices=["toy", "small", "medium", "large", "published"],
        default=["small", "medium", "large"],
    )
    add("--float64", action="store_true", help="add packages in float64: the default one, and an exact one")
    add("--atoms", nargs="+", type=int, default=[40, 320, 1080, 5000, 10000], help="of SrTiO3, rounded to whole cells")
    add("--peer-limit", type=int, help="the most atoms for mace-torch; default: 400 on a CPU")
    add("--prebuilt-graph", action=argparse.BooleanOptionalAction, help="time the model alone; default: on a GPU")
    add("--without", nargs="+", default=[], metavar="CONTENDER")
    add("--rounds", type=int, default=5)
    add("--ceiling-side", type=int, default=4096, help="of the matrices on which the machine's peaks are measured")
    add("--out", type=Path, default=Path("benchmarks/out"))
    add("--reuse", action="store_true", help="take the packages in --out as they are")
    options = parser.parse_args(argv)
    on_gpu = options.device.type == "cuda"
    options.layer_atoms = options.layer_atoms or (1000 if on_gpu else 320)
    options.peer_limit = options.peer_limit or (10**9 if on_gpu else 400)
    options.prebuilt_graph = on_gpu if options.prebuilt_graph is None else options.prebuilt_graph
    options.out.mkdir(parents=True, exist_ok=True)
    return options


def main(argv: Sequence[str] | None = None) -> int:
    options = parse(argv)
    torch.manual_seed(0)
    torch.serialization.add_safe_globals([slice])  # e3nn 0.4.4 does not import without it
    machine, peaks = machine_name(options.device), ceilings(options.device, options.ceiling_side)
    table = [
        f"{machine}: {peaks['flops'] / 1e9:,.0f} GFLOP/s, {peaks['bytes_per_second'] / 1e9:,.0f} GB/s\n",
        report.HEADER,
    ]
    print("\n".join(table), flush=True)
    cases = [run_layers(options, peaks)] if "layers" in options.parts else []
    if "models" in options.parts:
        if importlib.util.find_spec("mace"):
            from benchmarks.models import run_models

            cases.append(run_models(options))
        else:
            print("whole models are absent: mace-torch is not installed", file=sys.stderr)
    rows = []
    with equi_export.backend(options.backend) if options.backend else contextlib.nullcontext():
        for case in itertools.chain(*cases):
            rows += case
            table.append(report.table_lines(case))
            print(table[-1], flush=True)
            (options.out / "results.json").write_text(json.dumps({"machine": machine, **peaks, "rows": rows}, indent=1))
            (options.out / "results.md").write_text("\n".join(table) + "\n", encoding="utf-8")
    if importlib.util.find_spec("matplotlib"):
        report.plot(rows, machine, options.out / "results.png")
    else:
        print("the plot is absent: matplotlib is not installed", file=sys.stderr)
    ours_failed = any("failed" in row for row in rows if row["contender"].startswith("equi_export"))
    return ours_failed or not any("seconds" in row for row in rows)


if __name__ == "__main__":
    sys.exit(main())
