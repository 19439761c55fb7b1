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
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="equi-export", description="Compile and inspect packages of equivariant models."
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
    build.add_argument("--no-verify", action="store_true", help="skip the comparison with the model")
    build.add_argument("-q", "--quiet", action="store_true", help="show no progress")

    show = commands.add_parser("inspect", help="show a package's manifest without running its code")
    show.set_defaults(run=_inspect)
    show.add_argument("package", type=Path)
    show.add_argument("--json", action="store_true", help="print the whole manifest as JSON")
    return parser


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
    from equi_export.potentials.choices import SYMBOLS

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
    if field == "constants":
        return [f"{name} = {constant}" for name, constant in value.items()]
    if field == "arguments" or value is None:
        return []
    return [" ".join(value) if isinstance(value, list) else str(value)]
