"""A hash of a model in memory. Its state dict is not enough, since numbers such as a normalisation are attributes."""

from __future__ import annotations

import hashlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

# These differ between two processes that load one file: addresses, and the numbers that torch gives to classes.
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|___torch_mangle_\d+|torch_package_\d+")


def fingerprint(model: torch.nn.Module) -> str:
    digest = hashlib.sha256()
    for name, module in model.named_modules():
        parts = {"name": name, "class": type(module), **dict(module.named_parameters(recurse=False))}
        parts |= dict(module.named_buffers(recurse=False))
        if not isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):  # e3nn makes those from attributes
            parts |= {key: value for key, value in vars(module).items() if key not in ("training", "_modules")}
        for piece in pieces_of(parts):
            digest.update(piece)
    return digest.hexdigest()


def pieces_of(value: Any) -> Iterator[bytes]:
    """Yield bytes that stand for `value`, and are the same in every process."""
    if isinstance(value, Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        yield value.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist()).encode()
    elif isinstance(value, Mapping | list | set | frozenset) or type(value) is tuple:
        items = (
            value.items()
            if isinstance(value, Mapping)
            else sorted(map(repr, value))
            if isinstance(value, set | frozenset)
            else value
        )
        yield f"[{len(value)}".encode()
        for item in items:
            yield from pieces_of(item)
    else:
        yield _INCIDENTAL.sub("", repr(value)).encode(errors="backslashreplace") + b"\0"
