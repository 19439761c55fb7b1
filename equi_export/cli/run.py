"""`equi-export run`: label files of structures."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("run", help="compute energies, forces and stresses for files of structures")
    parser.set_defaults(run=_run)
    parser.add_argument("package", type=Path)
    parser.add_argument("structures", nargs="+", help="files in any format that ASE reads, FILE@INDEX, or folders")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help=".extxyz, .extxyz.gz, .traj or .db"
    )
    parser.add_argument("--format", help="ASE's name for the format of all inputs; default: from each file")
    parser.add_argument("--types", metavar="Sr,Ti,O", help="the element of each of LAMMPS's atom types, in order")
    parser.add_argument("--keep-going", action="store_true", help="skip bad frames, list them, and exit with 1")
    parser.add_argument("--resume", action="store_true", help="go on from where an unfinished run stopped")
    parser.add_argument("--force", action="store_true", help="replace OUT even if `run` did not write it")
    parser.add_argument("--device", help="cuda:N for a CUDA package; default: the kind it was built for")
    parser.add_argument("--batch-atoms", type=int, default=1000, metavar="N", help="atoms in each call (default 1000)")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")


def _run(options: argparse.Namespace) -> None:
    from equi_export.package.loader import load_potential
    from equi_export.screening.labelling import Options, label_files

    types = [] if options.types is None else _atomic_numbers(options.types)
    flags = {name: getattr(options, name) for name in ("batch_atoms", "keep_going", "resume", "quiet", "force")}
    chosen = Options(options.format, types, **flags)
    label_files(load_potential(options.package, options.device), options.structures, options.output, chosen)


def _atomic_numbers(types: str) -> list[int]:
    from equi_export.package.elements import SYMBOLS, atomic_number

    numbers = [atomic_number(word) for part in types.split(",") for word in part.split() or [part]]
    if not all(0 < number < len(SYMBOLS) for number in numbers):
        raise ValueError(f"--types takes a chemical symbol for each atom type, got {types!r}")
    return numbers
