"""`equi-export train`: mace-torch's trainer, on the fused layers."""

from __future__ import annotations

import argparse


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    # No argument can start with a NUL, so this parser takes none for an option, and passes them all on.
    parser = commands.add_parser(
        "train", help="train or fine-tune a MACE, with mace_run_train's arguments", add_help=False, prefix_chars="\0"
    )
    parser.set_defaults(run=_train)
    parser.add_argument("arguments", nargs="*")


def _train(options: argparse.Namespace) -> None:
    from equi_export.training.trainer import run_trainer

    run_trainer(options.arguments)
