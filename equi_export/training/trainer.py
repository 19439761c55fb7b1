"""mace-torch's trainer, with each call of a model answered by its fused twin.

The trainer builds, optimises, checkpoints and saves a plain MACE, as it always does. So its files
are the usual ones, and a run can be restarted by either command.
"""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
import weakref
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from equi_export.package.errors import ExportError
from equi_export.training.adam import fused_adam_steps
from equi_export.training.allocator import keep_freed_memory
from equi_export.training.twin import Twin

_OTHER_KERNELS = ("enable_cueq", "only_cueq", "cueq_conv_fusion", "enable_oeq")


def run_trainer(arguments: Sequence[str]) -> None:
    """Do what `mace_run_train` does with these arguments."""
    if importlib.util.find_spec("mace") is None:
        raise ImportError("training needs mace-torch: install equi_export with its `mace` extra")
    build_parser, main = _from_mace("mace.tools", "build_default_arg_parser"), _from_mace("mace.cli.run_train", "main")
    with mock.patch.object(sys, "argv", ["equi-export train", *arguments]):
        options = build_parser().parse_args()
        for name in _OTHER_KERNELS:
            if getattr(options, name, False):
                raise ValueError(f"--{name} asks for another library's kernels: leave it out, or pass --{name}=False")
        keep_freed_memory()
        with calls_sent_to_twins(), fused_adam_steps():
            main()


@contextlib.contextmanager
def calls_sent_to_twins() -> Iterator[None]:
    """In this block, calling a MACE runs its twin, and an optimiser step without such a call is an error."""
    twins: weakref.WeakKeyDictionary[torch.nn.Module, Twin] = weakref.WeakKeyDictionary()
    called = False

    def call(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal called
        if model not in twins or twins[model].is_stale(model):
            twins[model] = Twin(model)
        called |= bool(kwargs.get("training"))
        return twins[model].run(model.training, *args, **kwargs)

    def check_step(*_: Any) -> None:
        nonlocal called
        if not called:
            raise ExportError(_does_not_fit("its trainer took a step without calling a known model for training"))
        called = False

    with contextlib.ExitStack() as stack:
        # Patch the class and not the model, which would be saved with its patch. Leave `forward` for TorchScript.
        for model_class in _model_classes():
            stack.enter_context(mock.patch.object(model_class, "__call__", call))
        stack.enter_context(register_optimizer_step_post_hook(check_step))
        yield


def _model_classes() -> list[type]:
    members = vars(_from_mace("mace", "modules")).values()
    return [one for one in members if isinstance(one, type) and "MACE" in one.__name__]


def _from_mace(module: str, name: str) -> Any:
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ExportError(_does_not_fit(f"{module}.{name} cannot be imported ({error})")) from error


def _does_not_fit(reason: str) -> str:
    return (
        f"mace-torch {importlib.metadata.version('mace-torch')} cannot be trained on the fused layers: {reason}. "
        "Install mace-torch 0.3.17, or use mace_run_train."
    )
