"""`equi-export run`: label or relax files of structures."""

from __future__ import annotations

import argparse
from pathlib import Path
from typing import Any


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("run", help="compute or relax files of structures")
    parser.set_defaults(run=_run)
    parser.add_argument(
        "model",
        help="a package, a model file, a published name, or a pattern in quotes for a committee; "
        "such files are code, so use only those you trust",
    )
    parser.add_argument("structures", nargs="+", help="files in any format that ASE reads, FILE@INDEX, or folders")
    parser.add_argument(
        "-o", "--output", type=Path, required=True, metavar="OUT", help=".extxyz, .extxyz.gz, .traj or .db"
    )
    parser.add_argument("--format", help="ASE's name for the format of all inputs; default: from each file")
    parser.add_argument("--types", metavar="Sr,Ti,O", help="the element of each of LAMMPS's atom types, in order")
    parser.add_argument("--keep-going", action="store_true", help="skip bad frames, list them, and exit with 1")
    parser.add_argument("--resume", action="store_true", help="go on from where an unfinished run stopped")
    parser.add_argument("--force", action="store_true", help="replace OUT even if `run` did not write it")
    parser.add_argument("--batch-atoms", type=int, default=1000, metavar="N", help="atoms in each call (default 1000)")
    parser.add_argument("-q", "--quiet", action="store_true", help="show no progress")

    add = parser.add_argument_group("the model").add_argument
    add("--also", action="append", default=[], metavar="MODEL", help="a further member of a committee")
    add("--device", help="cpu, cuda, cuda:N or auto; default: the kind that a package was built for, or the CPU")
    add("--dtype", choices=["float32", "float64"], help="default: the model's")
    add("--head", help="the head of a multi-head model")
    add("--outputs", metavar="A,B", help="further outputs of the model to write, such as descriptors")
    add("--pbc-handling", metavar="NAME", help="how a PolarMACE sums its electrostatics (default auto)")
    add("--tabulate", action=argparse.BooleanOptionalAction, help="as for `compile`")

    add = parser.add_argument_group("dispersion").add_argument
    add("--dispersion", action="store_true", help="add D3")
    add("--dispersion-xc", metavar="NAME", help="the functional (default pbe)")
    add("--dispersion-damping", metavar="NAME", help="bj (the default), bjm, zero or zerom")
    add("--dispersion-cutoff", type=float, metavar="Å", help="default: that of the model's family")
    add("--dispersion-coord-cutoff", type=float, metavar="Å", help="of the coordination numbers (default 21.2)")

    add = parser.add_argument_group("relaxation").add_argument
    add("--relax", action="store_true", help="relax each structure")
    add("--fmax", type=float, metavar="F", help="stop once all forces are below this, in eV/Å (default 0.05)")
    add("--steps", type=int, metavar="N", help="stop after this many steps (default 500)")
    add("--cell", action="store_true", default=None, help="relax the cell too")


def _run(options: argparse.Namespace) -> None:
    from equi_export.dispersion.parameters import DEFAULTS
    from equi_export.opening.model import export_options
    from equi_export.screening.labelling import Options, label_files
    from equi_export.screening.relaxation import Relax

    types = [] if options.types is None else _atomic_numbers(options.types)
    flags = {name: getattr(options, name) for name in ("batch_atoms", "keep_going", "resume", "quiet", "force")}
    relax = _settings_of(options, "relax", "fmax", "steps", "cell")
    outputs = (options.outputs or "").replace(",", " ").split()
    chosen = Options(
        options.format,
        types,
        export=export_options(options.device, options.dtype, options.head, None, outputs, options.tabulate),
        dispersion=_settings_of(options, "dispersion", *DEFAULTS),
        relax=None if relax is None else Relax(**relax),
        settings=options.pbc_handling and {"pbc_handling": options.pbc_handling},
        **flags,
    )
    label_files([options.model, *options.also], options.structures, options.output, chosen)


def _settings_of(options: argparse.Namespace, switch: str, *names: str) -> dict[str, Any] | None:
    """Return those of a switch's settings that were given, or None if it is off."""
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    if given and not getattr(options, switch):
        raise ValueError(f"--{next(iter(given)).replace('_', '-')} needs --{switch}")
    return given if getattr(options, switch) else None


def _atomic_numbers(types: str) -> list[int]:
    from equi_export.package.elements import SYMBOLS, atomic_number

    numbers = [atomic_number(word) for part in types.split(",") for word in part.split() or [part]]
    if not all(0 < number < len(SYMBOLS) for number in numbers):
        raise ValueError(f"--types takes a chemical symbol for each atom type, got {types!r}")
    return numbers
