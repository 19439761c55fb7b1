"""`equi-export compile`: export a saved model."""

from __future__ import annotations

import argparse
from pathlib import Path

import equi_export


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("compile", help="export a saved model to a .pt2 package")
    parser.set_defaults(run=_compile)
    parser.add_argument(
        "model",
        type=Path,
        help="a model saved with torch.save, a SevenNet checkpoint, a NequIP .ckpt or .nequip.zip, or a published "
        "name (medium-omat-0, 7net-0); such files are code, so use only those you trust",
    )
    parser.add_argument("-o", "--output", dest="path", type=Path, required=True, metavar="OUT.pt2")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="default: the model's")
    parser.add_argument("--head", help="the head of a multi-head model")
    parser.add_argument("--elements", type=_words, metavar="H,C,O", help="accept only these symbols or atomic numbers")
    parser.add_argument("--outputs", type=_words, default=[], metavar="A,B", help="extra outputs, such as descriptors")
    parser.add_argument("--heat-flux", action="store_true", help="let the package give the heat flux too")
    parser.add_argument(
        "--tabulate",
        action=argparse.BooleanOptionalAction,
        help="take radial functions from tables, or not. Default: the fastest form that meets the precision's bound",
    )
    parser.add_argument(
        "--fallback-ops", type=_words, action="extend", default=[], metavar="OP,OP", help="ATen ops for LibTorch to run"
    )
    parser.add_argument("--cpu-arch", default="native", help="native (the default), or x86-64-v2, -v3 or -v4")
    parser.add_argument("--no-verify", dest="verify", action="store_false", help="skip the comparison with the model")
    parser.add_argument("-q", "--quiet", dest="progress", action="store_false", help="show no progress")


def _words(text: str) -> list[str]:
    return text.replace(",", " ").split()


def _compile(options: argparse.Namespace) -> None:
    """Each flag is stored under the name of its keyword of `export`."""
    import torch

    keywords = {name: value for name, value in vars(options).items() if name not in ("run", "model", "dtype")}
    equi_export.export(options.model, dtype=options.dtype and getattr(torch, options.dtype), **keywords)
