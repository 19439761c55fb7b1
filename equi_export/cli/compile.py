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
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="OUT.pt2")
    parser.add_argument("--device", default="cpu", help="cpu (the default), cuda or cuda:N")
    parser.add_argument("--dtype", choices=["float32", "float64"], help="default: the model's")
    parser.add_argument("--head", help="the head of a multi-head model")
    parser.add_argument("--elements", metavar="H,C,O", help="accept only these symbols or atomic numbers")
    parser.add_argument("--outputs", default="", metavar="NAME,NAME", help="extra outputs, such as descriptors")
    parser.add_argument("--tabulate", action="store_true", help="take radial functions from tables: much faster")
    parser.add_argument(
        "--fallback-ops", action="append", default=[], metavar="OP,OP", help="ATen ops that LibTorch must run"
    )
    parser.add_argument("--cpu-arch", default="native", help="native (the default), or x86-64-v2, -v3 or -v4")
    parser.add_argument("--no-verify", action="store_true", help="skip the comparison with the model")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def _compile(options: argparse.Namespace) -> None:
    import torch

    equi_export.export(
        options.model,
        path=options.output,
        device=options.device,
        dtype=options.dtype and getattr(torch, options.dtype),
        head=options.head,
        elements=None if options.elements is None else options.elements.replace(",", " ").split(),
        outputs=options.outputs.replace(",", " ").split(),
        tabulate=options.tabulate,
        fallback_ops=",".join(options.fallback_ops).replace(",", " ").split(),
        cpu_arch=options.cpu_arch,
        verify=not options.no_verify,
        progress=not options.quiet,
    )
