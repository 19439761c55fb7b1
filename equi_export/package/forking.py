"""Keeping packages usable in a forked process, such as a worker of `multiprocessing.Pool`.

A fork copies OpenMP's record of its threads, but not the threads. The child would wait for them for ever.
"""

import ctypes
import functools
import os

import torch

from equi_export.torch_private.core import address_of_c_function

_OMP_PAUSE_SOFT = 1


@functools.cache
def prepare_for_forks() -> None:
    """From now on, end OpenMP's idle threads before each fork. Both processes start new ones when they need them."""
    try:
        address = address_of_c_function("omp_pause_resource_all")
    except AttributeError:  # an OpenMP from before version 5 cannot do that, so the child must do without threads
        os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
    else:
        pause = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int)(address or 0)
        os.register_at_fork(before=lambda: pause(_OMP_PAUSE_SOFT))
