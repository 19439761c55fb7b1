"""`equi-export lammps-plugin`: build the pair style for an installed LAMMPS."""

from __future__ import annotations

import argparse
from pathlib import Path


def add_command(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    parser = commands.add_parser("lammps-plugin", help="build `pair_style equi_export` for the installed LAMMPS")
    parser.set_defaults(run=_build)
    parser.add_argument("-o", "--output", type=Path, default=Path("equi_export_plugin.so"), metavar="OUT.so")
    parser.add_argument(
        "--lammps",
        type=Path,
        metavar="FOLDER",
        help="an environment with LAMMPS from PyPI or conda-forge, or a source tree; default: the one that has `lmp`",
    )
    parser.add_argument("--mpi-include", type=Path, metavar="FOLDER", help="has the mpi.h that LAMMPS was built with")


def _build(options: argparse.Namespace) -> None:
    from equi_export.lammps.plugin import build_plugin

    version = build_plugin(options.output, options.lammps, options.mpi_include)
    print(f"wrote {options.output}, for LAMMPS {version}")
    if options.output.name == "equi_export.so":
        print(
            "A Python script in its folder would import it in the place of equi_export: keep them apart, or rename it"
        )
