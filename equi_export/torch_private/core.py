"""What layers and the loader need of torch's private names."""

import contextlib
import ctypes
import functools
import logging
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._C import _functorch
from torch._subclasses.fake_tensor import is_fake

# A package records its arguments and results as pytrees.
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

# The one assertion on a tensor's value that survives tracing, and that does not wait for a GPU.
assert_async = torch._assert_async
ASSERT_OP = torch.ops.aten._assert_async.msg
# Tells a tracer that two sizes are equal, without a branch.
check_sizes = torch._check
# `is_grads_batched` still uses torch's old vmap, which has no public test.
is_legacy_batched = _functorch.is_legacy_batchedtensor
is_under_a_transform = _functorch.is_functorch_wrapped_tensor


def whole_batch(x: Tensor) -> Tensor:
    """Return the tensor beneath any `vmap` and `grad`. No public function reaches it."""
    while _functorch.is_batchedtensor(x) or _functorch.is_gradtrackingtensor(x):
        x = _functorch.get_unwrapped(x)
    return x


@contextlib.contextmanager
def real_tensors() -> Iterator[None]:
    """Compute on real values inside a trace or a transform, which does not see it."""
    with _disable_current_modes(), torch._C._DisableFuncTorch():
        yield


def version_of(x: Tensor) -> int:
    """Return how often `x` was changed in place. Comparing its values would wait for a GPU."""
    return x._version


@functools.cache
def address_of_c_function(name: str) -> int | None:
    """Find a function of torch's stable C interface, through the extension module that links to it."""
    return ctypes.cast(getattr(ctypes.CDLL(torch._C.__file__), name), ctypes.c_void_p).value


def hush_absent_triton() -> None:
    """Defining a Triton op logs a warning where Triton is absent, as it usually is without a GPU."""
    logging.getLogger("torch._library.triton").addFilter(lambda line: "Triton not available" not in line.getMessage())


def package_runner(path: str, device_index: int, model: str = "model") -> Any:
    """Load a package. torch's Python wrapper around this class probes the CPU with a compiler, which may be absent."""
    return torch._C._aoti.AOTIModelPackageLoader(path, model, False, 1, device_index)
