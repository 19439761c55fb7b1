"""Building `pair_style equi_export` for an installed LAMMPS."""

import datetime
import re
import shutil
import subprocess
import sys
import tempfile
import zipfile
from importlib import resources
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.cpp_extension import include_paths

from equi_export.files import replacing
from equi_export.kernels.cpp.compiler import compiler_command
from equi_export.lammps.masses import MASSES
from equi_export.package.elements import SYMBOLS

_OLDEST = datetime.date(2025, 7, 22)
# For an update that PyPI lacks, an earlier one whose classes were found to be laid out alike.
_SAME_LAYOUT = {"22 Jul 2025 - Update 5": "22 Jul 2025 - Update 4"}
_FIRST_WHEEL_WITH_JSON = "22 Jul 2025 - Update 4"  # earlier wheels leave out the headers of LAMMPS's JSON parser


class _Lammps(NamedTuple):
    version: str  # as LAMMPS prints it, such as "22 Jul 2025 - Update 4"
    includes: list[Path]


def build_plugin(output: Path, lammps: Path | None, mpi_include: Path | None) -> str:
    """Compile the plugin, and return the version of LAMMPS that it is for.

    Args:
        output: The shared library to write.
        lammps: An environment with LAMMPS from PyPI or conda-forge, or a source tree. None: the one that has `lmp`.
        mpi_include: The folder with the mpi.h that LAMMPS was built with. Only a source tree needs it.
    """
    if not output.absolute().parent.is_dir():
        raise FileNotFoundError(f"the folder {output.absolute().parent} does not exist")
    root, package = Path(torch.__file__).parent, resources.files("equi_export")
    with tempfile.TemporaryDirectory(prefix="equi_export-") as downloads, replacing(output) as scratch:
        found = _find(lammps or _installed(), mpi_include, Path(downloads))
        if (release := _date_of(found.version)) < _OLDEST:
            raise ValueError(f"the plugin needs LAMMPS of {_OLDEST:%d %b %Y} or later, not of {found.version}")
        flags = ["-std=c++20", "-O2", "-w", "-fPIC", "-shared", "-DMPICH_SKIP_MPICXX", "-DOMPI_SKIP_MPICXX"]
        flags += [f"-DEQUI_LAMMPS_RELEASE={release:%Y%m%d}", f'-DEQUI_LAMMPS_DATE="{release:%-d %b %Y}"']
        flags += [f'-DEQUI_LAMMPS_VERSION="{found.version}"', f'-DEQUI_SYMBOLS="{" ".join(SYMBOLS)}"']
        flags += [f"-DEQUI_MASSES={','.join(map(str, MASSES))}"]
        flags += [f"-I{folder}" for folder in (*found.includes, *include_paths(), package)]
        # libtorch is what brings in the CUDA half of a CUDA build, though no symbol of it is named.
        libraries = [f"-L{root / 'lib'}", "-Xlinker", f"-rpath={root / 'lib'}", "-Wl,--no-as-needed"]
        source = package.joinpath("lammps", "pair_equi_export.cpp")
        command = [*compiler_command(), *flags, str(source), "-o", str(scratch), *libraries]
        _run([*command, "-ltorch", "-ltorch_cpu", "-lc10"], "the plugin did not compile")
    return found.version


def _run(command: list[str], failure: str) -> None:
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        raise OSError(f"{failure}:\n{done.stderr[-3000:]}")


def _installed() -> Path:
    program = shutil.which("lmp", path=Path(sys.executable).parent) or shutil.which("lmp")
    if program is None:
        raise FileNotFoundError("found no `lmp`: pip install 'lammps[mpi]', or name a LAMMPS with --lammps")
    return Path(program).parents[1]


def _find(folder: Path, mpi_include: Path | None, downloads: Path) -> _Lammps:
    if (header := folder / "src/version.h").exists():
        parts = re.findall(r'^#define LAMMPS_(?:VERSION|UPDATE) +"(.*)"', header.read_text("utf-8"), re.MULTILINE)
        if mpi_include is None:  # its classes hold MPI's types, so a guess could crash it
            raise ValueError(
                "a source tree needs --mpi-include: the folder with the mpi.h that LAMMPS was built with, which is "
                f"{folder / 'src/STUBS'} for a serial build"
            )
        return _Lammps(" - ".join(parts), [folder / "src", folder / "third_party", _mpi(mpi_include)])
    if headers := next(folder.glob("lib/python*/site-packages/lammps/include/lammps"), None):
        version, mpi = _version_in(headers.parents[1]), _mpi(mpi_include or folder / "include")
    elif any(folder.glob("conda-meta/lammps-[0-9]*.json")):  # conda-forge's package has no C++ headers
        version, mpi = _version_in(folder / "lib"), _mpi(mpi_include or folder / "include")
        headers = _headers_from_pypi(_SAME_LAYOUT.get(version, version), downloads / "lammps")
    else:
        raise FileNotFoundError(
            f"{folder} is neither an environment with LAMMPS from PyPI or conda-forge, nor a source tree of LAMMPS. "
            "Name one with --lammps"
        )
    if (headers / "json.h").exists():
        return _Lammps(version, [headers, mpi])
    return _Lammps(version, [headers, _headers_from_pypi(_FIRST_WHEEL_WITH_JSON, downloads / "json"), mpi])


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
    if not (found := re.match(r"\d+ \w{3} \d{4}", version)):
        raise ValueError(f"{version!r} is not a version of LAMMPS")
    return datetime.datetime.strptime(found[0], "%d %b %Y").date()


def _headers_from_pypi(version: str, scratch: Path) -> Path:
    release, update = _date_of(version), version.partition(" - Update ")[2] or 0
    wanted = f"lammps=={release.year}.{release.month}.{release.day}.{update}.*"
    print(f"equi-export: downloading {wanted} for its headers", file=sys.stderr)
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:", "-d", str(scratch), wanted]
    _run(command, f"pip could not download {wanted}. Name the source tree of your LAMMPS with --lammps")
    with zipfile.ZipFile(next(scratch.glob("*.whl"))) as wheel:
        wheel.extractall(scratch, [name for name in wheel.namelist() if name.startswith("lammps/include/")])
    return scratch / "lammps/include/lammps"
