"""`equi-export inspect`: show a package's manifest."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from pathlib import Path
from typing import Any


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("inspect", help="show a package's manifest without running its code")
    parser.set_defaults(run=_inspect)
    parser.add_argument("package", type=Path)
    parser.add_argument("--json", action="store_true", help="print the whole manifest as JSON")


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
    from equi_export.package.elements import symbols_of
    from equi_export.package.extra_inputs import Input

    if field in ("arguments", "known_answer", "reference_energies", "descriptor_layers") or value == []:
        return []
    if field in ("inputs", "outputs"):
        return [f"{one['name']}: {one['dtype']} [{', '.join(map(str, one['shape']))}]" for one in value]
    if field == "extra_inputs":
        return [Input(**one).requirement for one in value]
    if field == "verified":
        return (
            [f"{name}: {error:.1e} of the largest value" for name, error in value["errors"].items()]
            if value
            else ["no"]
        )
    if field == "backends":
        return [f"{backend}: {count} layers" for backend, count in Counter(value.values()).items()]
    if field == "elements":
        return [symbols_of(value)]
    if isinstance(value, dict):
        return [
            f"{name} = {entry:.3g}" if isinstance(entry, float) else f"{name} = {entry}"
            for name, entry in value.items()
        ]
    if value is None:
        return []
    return [" ".join(map(str, value)) if isinstance(value, list) else str(value)]
