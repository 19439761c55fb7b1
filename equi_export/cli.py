"""The `equi-export` command."""

from __future__ import annotations

import argparse
import json
import sys
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import equi_export


def main(argv: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(argv)
    try:
        options.run(options)
    except (equi_export.ExportError, equi_export.PackageError, OSError, ValueError, TypeError, ImportError) as error:
        print(f"equi-export: error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt as interrupt:
        print(f"equi-export: interrupted. {interrupt}".strip(), file=sys.stderr)
        return 130
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="equi-export", description="Compile, inspect and run packages of equivariant models."
    )
    parser.add_argument("--version", action="version", version=equi_export.__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    build = commands.add_parser("compile", help="export a saved model to a .pt2 package")
    build.set_defaults(run=_compile)
    build.add_argument(
        "model",
        type=Path,
        help="a model saved with torch.save, a SevenNet checkpoint or name (7net-0), or a NequIP .ckpt or "
        ".nequip.zip; such files are code, so use only those you trust",
    )
    build.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.pt2")
    build.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    build.add_argument("--dtype", choices=["float32", "float64"], help="default: the model's")
    build.add_argument("--head", help="the head of a multi-head model")
    build.add_argument("--elements", metavar="H,C,O", help="accept only these symbols or atomic numbers")
    build.add_argument("--tabulate", action="store_true", help="take radial functions from tables: much faster")
    build.add_argument(
        "--fallback-ops", action="append", default=[], metavar="OP,OP", help="ATen ops that LibTorch must run"
    )
    build.add_argument("--cpu-arch", default="native", help="native (the default), or x86-64-v2, -v3 or -v4")
    build.add_argument("--no-verify", action="store_true", help="skip the comparison with the model")
    build.add_argument("-q", "--quiet", action="store_true", help="show no progress")

    show = commands.add_parser("inspect", help="show a package's manifest without running its code")
    show.set_defaults(run=_inspect)
    show.add_argument("package", type=Path)
    show.add_argument("--json", action="store_true", help="print the whole manifest as JSON")

    run = commands.add_parser("run", help="compute energies, forces and stresses for a file of structures")
    run.set_defaults(run=_run)
    run.add_argument("package", type=Path)
    run.add_argument("structures", type=Path, help="a file in any format that ASE reads")
    run.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.extxyz")
    run.add_argument("--format", help="ASE's name for the input's format; default: from the file")
    run.add_argument("--device", help="cuda:N for a CUDA package; default: the kind it was built for")
    run.add_argument("--batch-atoms", type=int, default=1000, metavar="N", help="atoms in each call (default 1000)")
    run.add_argument("-q", "--quiet", action="store_true", help="show no progress")
    return parser


def _run(options: argparse.Namespace) -> None:
    from equi_export.package.loader import load_potential
    from equi_export.structures.labelling import label_file

    package = load_potential(options.package, options.device)
    label_file(package, options.structures, options.output, options.format, options.batch_atoms, not options.quiet)


def _compile(options: argparse.Namespace) -> None:
    import torch

    from equi_export.potentials.model_files import load_model

    equi_export.export(
        load_model(options.model),
        path=options.output,
        device=options.device,
        dtype=options.dtype and getattr(torch, options.dtype),
        head=options.head,
        elements=None if options.elements is None else options.elements.replace(",", " ").split(),
        tabulate=options.tabulate,
        fallback_ops=",".join(options.fallback_ops).replace(",", " ").split(),
        cpu_arch=options.cpu_arch,
        verify=not options.no_verify,
        progress=not options.quiet,
    )


def _inspect(options: argparse.Namespace) -> None:
    from equi_export.package.archive import read_manifest

    manifest = read_manifest(options.package)
    if options.json:
        print(json.dumps(manifest, indent=2))
        return
    for field, value in manifest.items():
        if lines := _summary(field, value):
            print(f"{field:17}" + ("\n" + " " * 17).join(lines))


def _summary(field: str, value: Any) -> list[str]:
    from equi_export.package.elements import SYMBOLS

    if field in ("inputs", "outputs"):
        return [f"{one['name']}: {one['dtype']} [{', '.join(map(str, one['shape']))}]" for one in value]
    if field == "verified":
        return (
            [f"{name}: {error:.1e} of the largest value" for name, error in value["errors"].items()]
            if value
            else ["no"]
        )
    if field == "backends":
        return [f"{backend}: {count} layers" for backend, count in Counter(value.values()).items()]
    if field == "elements":
        return [" ".join(SYMBOLS[number] for number in value)]
    if isinstance(value, dict):
        return [
            f"{name} = {entry:.3g}" if isinstance(entry, float) else f"{name} = {entry}"
            for name, entry in value.items()
        ]
    if field == "arguments" or value is None:
        return []
    return [" ".join(value) if isinstance(value, list) else str(value)]
