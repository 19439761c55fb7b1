"""torch's runners of packages, which are used again once their `Package` has been dropped.

A package's library is never unloaded. So each fresh load would leave one more copy in the process, with its arena.
"""

import contextlib
import ctypes
import weakref
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from equi_export.package.machine import on_device
from equi_export.package.manifest import Manifest
from equi_export.torch_private.core import package_runner, real_tensors

# An arena counts its calls in periods of 16, and shrinks after a period in which all were small.
_CALLS_TO_SHRINK = 33
_IDLE: dict[tuple[str, str], list[Any]] = defaultdict(list)  # by checksum and model


def runner_for(owner: object, path: Path, manifest: Manifest, device: torch.device, model: str) -> Any:
    """Return a runner that is `owner`'s alone for as long as that lives."""
    if device.type == "cuda":  # a GPU's memory is freed with the runner
        with on_device(device):  # the loader would leave its GPU as the current one
            return package_runner(str(path), device.index, model)
    try:
        runner = _IDLE[manifest.get("checksum", ""), model].pop()
    except IndexError:
        runner = package_runner(str(path), -1, model)
    weakref.finalize(owner, _retire, runner, manifest, model).atexit = False
    return runner


def _retire(runner: Any, manifest: Manifest, model: str) -> None:
    """Keep a runner for the next load, after empty calls have made it give back its working memory."""
    if "checksum" not in manifest:  # the export failed, perhaps because its code crashes
        return
    if manifest["kind"] == "potential":
        with real_tensors():  # the collector may run in the middle of a trace
            nothing = []
            for one in manifest["inputs"]:
                shape = [size if isinstance(size, int) else 0 for size in one["shape"]]
                nothing.append(torch.zeros(shape, dtype=getattr(torch, one["dtype"]), device="cpu"))
            with contextlib.suppress(RuntimeError):  # a user's own model may need an atom or an edge
                for _ in range(_CALLS_TO_SHRINK):
                    runner.boxed_run(list(nothing))
    _IDLE[manifest["checksum"], model].append(runner)
    ctypes.CDLL(None).malloc_trim(0)  # what outgrew the arena came from malloc, which would keep the pages
