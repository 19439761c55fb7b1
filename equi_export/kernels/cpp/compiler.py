"""Compiling C++ source into the cache."""

import contextlib
import functools
import hashlib
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from equi_export.kernels.cache import cache_directory
from equi_export.kernels.sealed import publish_sealed, read_sealed

_FLAGS = ("-std=c++17", "-O2", "-ftree-vectorize", "-fPIC", "-ffp-contract=fast", "-w")


class CompilerError(RuntimeError):
    """The C++ compiler is missing or failed."""


def compiler_command() -> tuple[str, ...]:
    return tuple(shlex.split(os.environ.get("CXX") or ("clang++" if sys.platform == "darwin" else "g++")))


def _target_flag(arch: str) -> str:
    return f"-march={arch}" if platform.machine() == "x86_64" or arch.startswith("armv") else f"-mcpu={arch}"


def missing_compiler() -> str | None:
    """Why no kernel can be compiled here, or None if one can."""
    return _probe(compiler_command(), "native")[1]


@functools.cache
def _probe(command: tuple[str, ...], arch: str) -> tuple[str, str | None]:
    """The compiler's predefined macros, which give its version and the CPU's features; or a complaint."""
    try:
        return _run([*command, _target_flag(arch), "-x", "c++", "-dM", "-E", os.devnull]), None
    except CompilerError as error:
        if arch != "native":
            return "", f"the compiler cannot build for {arch}: {error}"
        return "", (
            f"no working C++ compiler was found ({error}). Install one (`apt install g++`, "
            "`dnf install gcc-c++` or `conda install cxx-compiler`), or name yours in $CXX"
        )


def _macros(arch: str) -> str:
    macros, complaint = _probe(compiler_command(), arch)
    if complaint:
        raise CompilerError(complaint)
    return macros


def vector_bytes(arch: str = "native") -> int:
    """`VECTOR_BYTES` of lanes.h."""
    names = _macros(arch).split()
    return 64 if "__AVX512F__" in names else 32 if "__AVX__" in names else 16


def _run(command: Sequence[str]) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise CompilerError(f"cannot run {command[0]}: {error.strerror}") from error
    if done.returncode:
        raise CompilerError(f"{shlex.join(command)} failed:\n{done.stderr[-4000:]}")
    return done.stdout


def compile_object(source: str, flags: Sequence[str] = (), arch: str = "native") -> Path:
    return _build(source.encode(), "source.cpp", ".o", _object_flags(flags, arch), arch)


def object_key(source: str, flags: Sequence[str], arch: str) -> str:
    """A digest of all that decides what `compile_object` gives."""
    return _key(source.encode(), _object_flags(flags, arch), arch)


def _object_flags(flags: Sequence[str], arch: str) -> list[str]:
    return [*_FLAGS, _target_flag(arch), *flags, "-c"]


def compile_library(source: str, flags: Sequence[str] = (), objects: Iterable[Path] = ()) -> Path:
    """A shared library, linked from the same object file that an export would embed, and from other `objects`."""
    return _build(compile_object(source, flags).read_bytes(), "object.o", ".so", ["-shared", *map(str, objects)])


def link_archive(objects: Sequence[Path], archive: Path) -> None:
    archive.unlink(missing_ok=True)  # `ar` would add to it
    _run([os.environ.get("AR") or "ar", "rcs", str(archive), *map(str, objects)])


def _key(content: bytes, flags: Sequence[str], arch: str) -> str:
    setting = (compiler_command(), sorted(_macros(arch).splitlines()), flags)
    return hashlib.sha256(repr(setting).encode() + content).hexdigest()[:32]


def _build(content: bytes, name: str, suffix: str, flags: Sequence[str], arch: str = "native") -> Path:
    entry = cache_directory() / (_key(content, flags, arch) + suffix)
    if read_sealed(entry) is None:
        with tempfile.TemporaryDirectory(prefix="equi_export-") as folder:
            source, built = Path(folder, name), Path(folder, "built" + suffix)
            source.write_bytes(content)
            _run([*compiler_command(), *flags, str(source), "-o", str(built)])
            publish_sealed(entry, built.read_bytes())  # linkers and loaders ignore the seal
    return entry


@contextlib.contextmanager
def on_search_path(variable: str, folders: Sequence[Path]) -> Iterator[None]:
    """Within the block, a compiler looks in these folders first. `variable` is one that it reads, such as CPATH."""
    previous = os.environ.get(variable)
    os.environ[variable] = os.pathsep.join(map(str, filter(None, [*folders, previous])))
    try:
        yield
    finally:
        if previous is None:
            del os.environ[variable]
        else:
            os.environ[variable] = previous
