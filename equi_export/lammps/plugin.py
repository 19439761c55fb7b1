"""Building `pair_style equi_export` for an installed LAMMPS."""

from __future__ import annotations

import datetime
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.cpp_extension import include_paths

from equi_export.kernels.cpp.compiler import compiler_command
from equi_export.lammps.masses import MARGIN, MASSES
from equi_export.package.archive import replacing
from equi_export.package.elements import SYMBOLS

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_OLDEST = datetime.date(2025, 7, 22)
# For an update that PyPI lacks, an earlier one whose classes were found to be laid out alike.
_SAME_LAYOUT = {"22 Jul 2025 - Update 5": "22 Jul 2025 - Update 4"}


class _Lammps(NamedTuple):
    version: str  # as LAMMPS prints it, such as "22 Jul 2025 - Update 4"
    includes: list[Path]


def build_plugin(output: Path, lammps: Path | None, mpi_include: Path | None) -> str:
    """Compile the plugin to `output`, and return the version of LAMMPS that it is for.

    `lammps` is an environment that has LAMMPS from PyPI or conda-forge, or a source tree. None: that of `lmp`.
    """
    if not output.absolute().parent.is_dir():
        raise FileNotFoundError(f"the folder {output.absolute().parent} does not exist")
    root, package = Path(torch.__file__).parent, resources.files("equi_export")
    with _found(lammps or _installed(), mpi_include) as found, replacing(output) as scratch:
        if (release := _date_of(found.version)) < _OLDEST:
            raise ValueError(f"the plugin needs LAMMPS of {_name_of(_OLDEST)} or later, not of {found.version}")
        flags = ["-std=c++20", "-O2", "-w", "-fPIC", "-shared", "-DMPICH_SKIP_MPICXX", "-DOMPI_SKIP_MPICXX"]
        flags += [f"-DEQUI_LAMMPS_RELEASE={release:%Y%m%d}", f'-DEQUI_LAMMPS_DATE="{_name_of(release)}"']
        flags += [f'-DEQUI_LAMMPS_VERSION="{found.version}"', f'-DEQUI_SYMBOLS="{" ".join(SYMBOLS)}"']
        flags += [f"-DEQUI_MASSES={','.join(map(str, MASSES))}", f"-DEQUI_MASS_MARGIN={MARGIN}"]
        flags += [f"-I{folder}" for folder in (*found.includes, *include_paths(), package)]
        # libtorch is what brings in the CUDA half of a CUDA build, though no symbol of it is named.
        libraries = [f"-L{root / 'lib'}", "-Xlinker", f"-rpath={root / 'lib'}", "-Wl,--no-as-needed"]
        source = package.joinpath("lammps", "pair_equi_export.cpp")
        command = [*compiler_command(), *flags, str(source), "-o", str(scratch), *libraries]
        _run([*command, "-ltorch", "-ltorch_cpu", "-lc10"], "the plugin did not compile")
    return found.version


def _name_of(release: datetime.date) -> str:
    return f"{release.day} {_MONTHS[release.month - 1]} {release.year}"


def _run(command: list[str], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise OSError(f"{failure}:\n{done.stderr[-3000:]}")


def _installed() -> Path:
    program = shutil.which("lmp", path=Path(sys.executable).parent) or shutil.which("lmp")
    if program is None:
        raise FileNotFoundError("found no `lmp`: pip install 'lammps[mpi]', or name a LAMMPS with --lammps")
    return Path(program).parents[1]


@contextmanager
def _found(folder: Path, mpi_include: Path | None) -> Iterator[_Lammps]:
    if (header := folder / "src/version.h").exists():
        parts = re.findall(r'^#define LAMMPS_(?:VERSION|UPDATE) +"(.*)"', header.read_text("utf-8"), re.MULTILINE)
        if mpi_include is None:  # its classes hold MPI's types, so a guess could crash it
            raise ValueError(
                "a source tree needs --mpi-include: the folder with the mpi.h that LAMMPS was built with, which is "
                f"{folder / 'src/STUBS'} for a serial build"
            )
        yield _Lammps(" - ".join(parts), [folder / "src", _mpi(mpi_include)])
    elif wheel := next(folder.glob("lib/python*/site-packages/lammps/include/lammps"), None):
        yield _Lammps(_version_in(wheel.parents[1]), [wheel, _mpi(mpi_include or folder / "include")])
    elif any(folder.glob("conda-meta/lammps-[0-9]*.json")):
        version, mpi = _version_in(folder / "lib"), _mpi(mpi_include or folder / "include")
        with tempfile.TemporaryDirectory(prefix="equi_export-") as scratch:
            yield _Lammps(version, [_downloaded_headers(_SAME_LAYOUT.get(version, version), Path(scratch)), mpi])
    else:
        raise FileNotFoundError(
            f"{folder} is neither an environment with LAMMPS from PyPI or conda-forge, nor a source tree of LAMMPS. "
            "Name one with --lammps"
        )


def _mpi(folder: Path) -> Path:
    if not (folder / "mpi.h").exists():
        raise FileNotFoundError(f"{folder} has no mpi.h: install 'lammps[mpi]', or name its folder with --mpi-include")
    return folder


def _version_in(folder: Path) -> str:
    """Read it from the text of `lmp -help` in the library. The name of conda-forge's package leaves the update out."""
    for library in folder.glob("liblammps.so*"):
        if found := re.search(rb"Parallel Simulator - (\d+ \w{3} \d{4}[ -~]*)", library.read_bytes()):
            return found[1].decode()
    raise FileNotFoundError(f"{folder} has no liblammps.so that states its version. Name a source tree with --lammps")


def _date_of(version: str) -> datetime.date:
    if not (found := re.match(rf"(\d+) ({'|'.join(_MONTHS)}) (\d{{4}})", version)):
        raise ValueError(f"{version!r} is not a version of LAMMPS")
    return datetime.date(int(found[3]), _MONTHS.index(found[2]) + 1, int(found[1]))


def _downloaded_headers(version: str, scratch: Path) -> Path:
    """conda-forge's package has no C++ headers. PyPI's wheel of the same update has."""
    release, update = _date_of(version), version.partition(" - Update ")[2] or 0
    wanted = f"lammps=={release.year}.{release.month}.{release.day}.{update}.*"
    print(f"equi-export: downloading {wanted} for its headers", file=sys.stderr)
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", str(scratch), wanted]
    _run(command, f"pip could not download {wanted}. Name a source tree of LAMMPS {version} with --lammps")
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith("lammps/include/")])
    return scratch / "lammps/include/lammps"
