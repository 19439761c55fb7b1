"""The `equi-export` command. Each subcommand is a module, and imports torch only when it runs."""

import argparse
import sys
from collections.abc import Sequence

import equi_export
from equi_export.cli import compile, inspect, lammps_plugin, run, train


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
    for command in (compile, inspect, run, train, lammps_plugin):
        command.add_command(commands)
    return parser
