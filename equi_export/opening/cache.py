"""Packages that a front has exported, kept by the model's content and code, the options and the machine."""

import contextlib
import hashlib
import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import filelock
import torch

from equi_export import ledger
from equi_export.files import source_digest
from equi_export.kernels.cache import cache_directory, size_limit
from equi_export.opening.user_code import LIBRARIES, user_code_digest
from equi_export.package.errors import PackageError
from equi_export.package.loader import Package, load_potential
from equi_export.package.machine import requirements
from equi_export.potentials.hashing import fingerprint
from equi_export.potentials.model_files import is_name, load_model
from equi_export.structures.eager import Runner

Progress = Callable[[str], object] | bool | None


class Options(NamedTuple):
    """Those of `export`. None leaves one to the model, or to the package."""

    device: torch.device | str | None
    dtype: str | None
    head: str | None
    elements: Sequence[int] | None
    outputs: Sequence[str]
    tabulate: bool | None
    heat_flux: bool = False


def cached_package(source: Path | torch.nn.Module, options: Options, progress: Progress) -> Runner:
    """Export `source` unless that has been done, or cannot be. Processes that start together wait for the first."""
    if not isinstance(source, Path | torch.nn.Module):
        raise TypeError(f"expected a package, a model, a file or a name, got {type(source).__name__}")
    weight = None if isinstance(source, Path) else next(source.parameters(), None)
    device = torch.device(options.device or ("cpu" if weight is None else weight.device))
    if device.type == "cuda" and not torch.cuda.is_available():
        raise ValueError("the device is cuda, and torch finds no GPU")
    options = options._replace(device=device)
    setting = (options._replace(device=device.type), requirements(device), _software())
    if not isinstance(source, Path):
        return _package_of(source, None, setting, options, progress)

    # The file is read once, because a running training may replace it at any time.
    content = None if is_name(source) else source.read_bytes()
    by_file = _entry(str(source) if content is None else hashlib.sha256(content).hexdigest(), setting)
    # Opening the model means importing its library, which takes longer than all the rest of a start.
    with _holding(by_file):
        if not _may_have_patches() and (package := _opened(by_file, device)) is not None:
            return package
    # A NequIP's checkpoint does not hold its model. It names code, and perhaps other files, that build it.
    is_whole = source.suffix != ".ckpt"
    return _package_of(load_model(source, content), by_file if is_whole else None, setting, options, progress)


def _package_of(
    model: torch.nn.Module, by_file: Path | None, setting: object, options: Options, progress: Progress
) -> Runner:
    """`by_file` is the entry under the hash of the model's file. That hash does not cover any code of the user's."""
    from equi_export.compiler.verification.recheck import gives_known_answer
    from equi_export.opening.eager import eager_model
    from equi_export.potentials.eager import EagerAdapter
    from equi_export.potentials.families import adapter_for

    if (family := adapter_for(model)) is None:
        raise ValueError(f"{type(model).__name__} is not a known potential: it needs an equi_export.Adapter")
    if issubclass(family, EagerAdapter):
        return eager_model(model, family, options)
    code = user_code_digest(model, family)
    path = by_file if by_file and code is None else _entry(fingerprint(model), code, setting)

    def usable() -> Package | None:
        package = _opened(path, options.device)
        # No hash sees all that a user's code depends on, such as a file that it reads.
        return package if package and (path == by_file or gives_known_answer(model, package.manifest)) else None

    return _once(path, usable, lambda: _export(model, family, path, options, progress))


def _once(path: Path, usable: Callable[[], Package | None], export: Callable[[], Package]) -> Package:
    """Export under a lock, unless the entry is usable or another process has written it while we waited."""
    lock = path.with_suffix(".lock")
    with _holding(path), _holding(lock):
        stale = _stamp(path)
        if (package := usable()) is not None:
            return package
        ledger.enter(lock)
        with filelock.FileLock(lock):
            if _stamp(path) != stale and (package := usable()) is not None:
                return package
            ledger.enter(path)
            (package := export())._hold_its_file()
        ledger.trim(path.parent, size_limit())
        return package


@contextlib.contextmanager
def _holding(path: Path) -> Iterator[None]:
    """Keep an entry in the cache during a block. After that, its `Package` does."""
    ledger.mark_used(path)
    try:
        yield
    finally:
        ledger.release(path)


def _entry(*key: object) -> Path:
    return cache_directory() / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.pt2"


def _stamp(path: Path) -> int | None:
    return path.stat().st_mtime_ns if path.exists() else None


def _may_have_patches() -> bool:
    """Whether this process can have replaced a method of a library's layer, or defined an adapter."""
    return any(sys.modules.get(name) for name in (*LIBRARIES, "equi_export.potentials.adapter"))


def _software() -> str:
    """Return a hash of our files and the libraries'. A version would not do: people edit their clone of MACE."""
    theirs = [path for folder in _library_folders() for path in sorted(folder.rglob("*.py"))]
    digest = source_digest() + hashlib.sha256(b"".join(path.read_bytes() for path in theirs)).hexdigest()
    # A notebook goes on running the code that it imported. Its packages must not pass for those of the edited files.
    started = _start_of_process()
    is_stale = _may_have_patches() and any(started < path.stat().st_mtime <= time.time() for path in theirs)
    return f"{digest} {os.getpid()}" if is_stale else digest


def _start_of_process() -> float:
    ticks_after_boot = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[19])
    return time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + ticks_after_boot / os.sysconf("SC_CLK_TCK")


def _library_folders() -> Iterator[Path]:
    """Find the installed libraries as `import` would, without importing them."""
    for name in LIBRARIES:
        spec = next(filter(None, (finder.find_spec(name, None) for finder in sys.meta_path)), None)
        # A folder with no __init__.py, such as one named `mace` that holds a user's results, has no origin.
        if spec and spec.origin:
            yield from map(Path, spec.submodule_search_locations or ())


def _opened(path: Path, device: torch.device | str | None) -> Package | None:
    if not path.exists():
        return None
    try:
        return load_potential(path, device)
    except PackageError as error:
        warnings.warn(f"equi_export exports the model again, because its cached package {error}", stacklevel=2)
        return None


def _export(model: torch.nn.Module, family: Any, path: Path, options: Options, progress: Progress) -> Package:
    from equi_export import export

    given = options._asdict()
    given["dtype"] = options.dtype and getattr(torch, options.dtype)
    given["outputs"] = [*options.outputs, *["descriptors"] * family.has_descriptors]
    return export(model, path=path, progress=progress, **given)
