"""Loading and calling a package."""

from __future__ import annotations

import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Sequence
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import torch

from equi_export import ledger
from equi_export.files import replacing
from equi_export.package.archive import FLUX_MODEL, MAIN_MODEL, read_manifest
from equi_export.package.errors import PackageError, explain_lack_of_memory
from equi_export.package.forking import prepare_for_forks
from equi_export.package.inputs import prepare_inputs
from equi_export.package.isolation import RunFailure, run_isolated
from equi_export.package.known_answer import known_inputs, wrong_output
from equi_export.package.machine import is_from_another_torch, mismatch, on_device, refusal
from equi_export.package.manifest import Manifest
from equi_export.package.runners import runner_for
from equi_export.torch_private.core import pytree


class Package:
    """A compiled model, from `export` or `load`. Call it as the model was called; its inputs are checked first.

    A potential takes `atomic_numbers`, `edge_index`, `edge_vectors`, `owned` and then its extra inputs. It returns
    a dict of `energies`, `forces`, `virials` and `edge_gradients`. Threads may share a package, and it can be pickled.

    Attributes:
        path: Its file. After an `export` with no path, that is a temporary one: keep it with `save`.
        manifest: What it says about itself, such as its `cutoff`, `elements` and `inputs`.
        device: Where it runs, and where its inputs must be.

    Example:
        >>> package = equi_export.export(model)  # doctest: +SKIP
        >>> package(atomic_numbers, edge_index, edge_vectors, owned)["forces"]  # doctest: +SKIP
        >>> package.save("model.pt2")  # doctest: +SKIP
    """

    def __init__(self, path: Path, manifest: Manifest, device: torch.device, model: str = MAIN_MODEL) -> None:
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        self.path, self.manifest = path, manifest
        self.device = device if device.type == "cuda" else torch.device(device.type)
        self._hold_its_file()
        prepare_for_forks()
        self._runner = runner_for(self, path, manifest, self.device, model)
        self._is_temporary = False  # if so, its file is removed when it is dropped
        # Threads must wait here. Inside the runner they would wait with the GIL, which the running call may need.
        self._turn = threading.Lock()
        self._output_structure = pytree.treespec_loads(self._runner.get_call_spec()[1])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._structured(self._run(prepare_inputs(self.manifest, self.device, args, kwargs)))

    def _run(self, inputs: list[torch.Tensor]) -> list[torch.Tensor]:
        atoms = inputs[0].shape[0] if self.manifest["kind"] == "potential" else None  # the call empties the list
        try:
            with self._turn, on_device(self.device):  # the runner takes the current GPU's stream
                return self._runner.boxed_run(inputs)
        except (RuntimeError, MemoryError) as error:
            explain_lack_of_memory(error, atoms)
            raise

    def _structured(self, outputs: list[torch.Tensor]) -> Any:
        numbers = iter(field.get("number") for field in self.manifest["outputs"])
        leaves = [y.item() if y is not None and next(numbers) else y for y in outputs]
        return pytree.tree_unflatten(leaves, self._output_structure)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Copy the package to a file.

        Args:
            path: The file, by convention a `.pt2`. One that is already there stays whole if the copy fails.
        """
        with replacing(Path(path).expanduser()) as scratch:
            shutil.copyfile(self.path, scratch)
            if read_manifest(scratch) != self.manifest:
                raise PackageError(f"{self.path} was replaced after it was loaded, so it cannot be copied")

    def _hold_its_file(self) -> None:
        """Keep the cache from dropping the file, which `save`, a pickle and the workers of a pool read later."""
        if ledger.is_entry(self.path):
            ledger.mark_used(self.path)
            weakref.finalize(self, ledger.release, self.path)

    def _own_its_file(self) -> None:
        """Remove the folder that `temporary_path` made, when this package is dropped."""
        self._is_temporary = True
        weakref.finalize(self, _remove_folder, self.path.parent, os.getpid())

    def __copy__(self) -> Package:
        return self  # nothing in it changes

    def __deepcopy__(self, memo: Any) -> Package:
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle may be stored, so the cache must never drop the file that it names."""
        ledger.keep_for_good(self.path)
        return self._reduce_for_worker()

    def _reduce_for_worker(self) -> tuple[Any, ...]:
        """Name the file or, if that is a temporary one, hold it."""
        source = self.path.read_bytes() if self._is_temporary else str(self.path)
        return _reopen, (source, str(self.device), self.manifest["checksum"])

    def __repr__(self) -> str:
        return f"Package({str(self.path)!r}, {self.manifest['dtype']} on {self.device})"


ForkingPickler.register(Package, Package._reduce_for_worker)

# The workers of a pool may send back the same package thousands of times, and it is loaded only once.
_UNPICKLED: weakref.WeakValueDictionary[tuple[str, str], Package] = weakref.WeakValueDictionary()


def _reopen(source: str | bytes, device: str, checksum: str) -> Package:
    if (package := _UNPICKLED.get((checksum, device))) is not None:
        return package
    if isinstance(source, bytes):
        (path := temporary_path()).write_bytes(source)
        (package := load(path, device))._own_its_file()
    elif (package := load(source, device)).manifest["checksum"] != checksum:
        raise PackageError(f"{source} has been replaced by another package since this one was pickled")
    _UNPICKLED[checksum, device] = package
    return package


def temporary_path(parent: str | None = None) -> Path:
    return Path(tempfile.mkdtemp(prefix="equi_export-", dir=parent), "model.pt2")


def _remove_folder(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked worker has a copy of the package, and must leave the file to its parent
        shutil.rmtree(folder, ignore_errors=True)


def load(path: str | os.PathLike[str], device: torch.device | str | None = None) -> Package:
    """Open a package made by `export`. It holds native code: load only what you trust.

    Loading needs torch alone, and compiles nothing. A potential is tried on the small structure in its manifest.

    Args:
        path: The `.pt2` file.
        device: Where it runs, such as `"cuda:1"`. None: the CPU or the current GPU, whichever it was built for.

    Raises:
        PackageError: The file is damaged, or this machine cannot run it.

    Example:
        >>> package = equi_export.load("model.pt2")  # doctest: +SKIP
        >>> package.manifest["cutoff"]  # doctest: +SKIP
        6.0
    """
    path = Path(path).expanduser().absolute()
    manifest = read_manifest(path)
    device = torch.device(manifest["device"] if device is None else device)
    # Native code for another machine or another torch could crash this process, so both are checked before it loads.
    if fault := mismatch(manifest, device) or _fault_under_this_torch(path, manifest, device):
        raise refusal(path, manifest, device, fault)
    return _tried(Package(path, manifest, device))


def load_flux_model(package: Package) -> Package:
    """Open the second model of a package that was exported with `heat_flux=True`."""
    manifest = read_manifest(package.path, FLUX_MODEL)
    if manifest["checksum"] != package.manifest["checksum"]:
        raise PackageError(f"{package.path} was replaced after it was loaded, so its heat flux cannot be opened")
    return _tried(Package(package.path, manifest, package.device, FLUX_MODEL))


def _tried(package: Package) -> Package:
    if "known_answer" in (manifest := package.manifest):
        outputs = package._run(known_inputs(manifest, package.device))
        if fault := wrong_output(manifest, outputs):
            raise refusal(package.path, manifest, package.device, fault)
    return package


def _fault_under_this_torch(path: Path, manifest: Manifest, device: torch.device) -> str | None:
    """Try the known answer of a package from another torch in a child process, and say what went wrong."""
    if not is_from_another_torch(manifest):
        return None
    try:
        fault = wrong_output(manifest, *run_isolated(path, device, [known_inputs(manifest, device)]))
    except RunFailure as failure:
        fault = str(failure)
    return fault and f"was built with torch {manifest['torch']}, and under this torch {torch.__version__} it {fault}"


def call_from_host(package: Package, inputs: Sequence[torch.Tensor], wanted: Sequence[str]) -> list[torch.Tensor]:
    """Call a potential with tensors on the CPU, and return the `wanted` outputs there.

    The caller has checked them. On a GPU a bad value would fail an assertion, and end the CUDA context.
    """
    flat = package._run([x.to(package.device, non_blocking=True) for x in inputs])
    outputs = {field["name"]: y for field, y in zip(package.manifest["outputs"], flat)}
    return [outputs[name].cpu() for name in wanted]


def load_potential(package: Package | str | os.PathLike[str], device: torch.device | str | None = None) -> Package:
    package = package if isinstance(package, Package) else load(package, device)
    if device is not None and torch.empty(0, device=device).device != package.device:
        raise ValueError(f"the package is loaded on {package.device}: give its path to run it on {device}")
    if package.manifest["kind"] != "potential":
        raise ValueError(f"{package.path} is not a potential: export the model without example arguments")
    return package
