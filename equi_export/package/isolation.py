"""Running a package in a process of its own, where a fault in its compiled code cannot end the caller's."""

import contextlib
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from equi_export.package.machine import on_device
from equi_export.torch_private.core import package_runner

_GPU_IS_TAKEN = os.EX_UNAVAILABLE  # an exit status


class RunFailure(RuntimeError):
    """The message completes "the package ..."."""


class Child:
    """A process that runs one package. It starts at once, so that it imports torch while the caller works."""

    def __enter__(self) -> "Child":
        with contextlib.ExitStack() as stack:
            self.folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="equi_export-"))
            self.process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                cwd=self.folder,
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
            stack.enter_context(self.process)
            stack.callback(self.process.kill)
            self._endings = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._endings.close()

    def run(self, path: Path, device: torch.device, calls: Sequence[list[Tensor]]) -> list[list[Tensor]]:
        """Return the flat outputs of the package for each list of flat inputs.

        A GPU in exclusive-process mode admits no second process. There the package has to run in this one.
        """
        torch.save(list(calls), exchange := Path(self.folder, "tensors.pt"))
        index = -1 if device.type != "cuda" else torch.cuda.current_device() if device.index is None else device.index
        _, errors = self.process.communicate(
            json.dumps([str(path), str(exchange), index, torch.get_num_threads()]) + "\n"
        )
        if (status := self.process.returncode) == _GPU_IS_TAKEN:
            try:
                with on_device(device):
                    return _run(str(path), index, calls)
            except (RuntimeError, AssertionError) as error:
                raise RunFailure(f"failed: {_cause(str(error))}") from None
        if status < 0:
            raise RunFailure(f"crashed ({signal.strsignal(-status)}). {_cause(errors)}".strip())
        if status:
            raise RunFailure(f"failed: {_cause(errors)}")
        return torch.load(exchange, weights_only=True)


def run_isolated(path: Path, device: torch.device, calls: Sequence[list[Tensor]]) -> list[list[Tensor]]:
    with Child() as child:
        return child.run(path, device, calls)


def _cause(text: str) -> str:
    return re.sub(r"(?m)^frame #.*\n", "", text)[-1500:].strip()  # torch's C++ stack would crowd it out


def _run(path: str, device_index: int, calls: Sequence[list[Tensor]]) -> list[list[Tensor]]:
    runner, results = package_runner(path, device_index), []
    for inputs in calls:
        given = [x.clone() for x in inputs]
        results.append(runner.boxed_run(list(given)))
        torch.testing.assert_close(given, inputs, rtol=0, atol=0, equal_nan=True, msg="it wrote to an input")
    return results


def _serve(path: str, exchange: str, index: int, threads: int) -> None:
    torch.set_num_threads(threads)
    if index >= 0:
        try:
            torch.cuda.set_device(index)
            torch.empty(1, device="cuda")
        except RuntimeError:
            sys.exit(_GPU_IS_TAKEN)
    try:
        torch.save(_run(path, index, torch.load(exchange, weights_only=True)), exchange)
    except (RuntimeError, AssertionError) as error:
        sys.exit(str(error))


if __name__ == "__main__":
    _serve(*json.loads(input()))  # a line, and not all of stdin, which a forked copy of the parent may hold open
