"""Keeping a model's library from changing the settings and the random state of the user's program."""

import contextlib
import random
from collections.abc import Iterator
from unittest import mock

import numpy as np
import torch


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    previous = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(previous)


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Building a model draws its first weights at random, and may seed the generators for that."""
    of_python, of_numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)


@contextlib.contextmanager
def as_nequip_needs() -> Iterator[None]:
    """Give NequIP, for a while, the settings that it builds a model under.

    Its own `set_global_state` cannot be undone. It seeds every generator with 123, and changes a dozen settings.
    """
    import e3nn
    from nequip.utils import global_state

    previous = e3nn.get_optimization_defaults()
    e3nn.set_optimization_defaults(specialized_code=True, optimize_einsums=True, jit_mode="eager")
    try:
        with default_dtype(torch.float64), mock.patch.object(global_state, "_GLOBAL_STATE_INITIALIZED", True):
            yield
    finally:
        e3nn.set_optimization_defaults(**previous)
