"""Hashes of a model: of its weights, for a manifest, and of all that it holds, for the calculator's cache."""

import hashlib
import re
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from torch import Tensor

# These differ between two processes that load one file: addresses, and the numbers that torch gives to classes.
_INCIDENTAL = re.compile(r"0x[0-9a-f]+|___torch_mangle_\d+|torch_package_\d+")


def weights_hash(model: torch.nn.Module) -> str:
    """Return the SHA-256 of the state dict. Manifests record it, so it is the same on every device and release."""
    digest = hashlib.sha256()
    for name, x in sorted(model.state_dict().items()):
        if isinstance(x, Tensor):
            digest.update(f"\0{name} {x.dtype} {list(x.shape)}\0".encode())
            digest.update(_bytes_of(x))
    return digest.hexdigest()


def fingerprint(model: torch.nn.Module) -> str:
    """Return a hash of classes, tensors and attributes. A state dict lacks numbers such as a normalisation."""
    digest = hashlib.sha256()
    for name, module in model.named_modules():
        parts = {"name": name, "class": type(module), **dict(module.named_parameters(recurse=False))}
        parts |= dict(module.named_buffers(recurse=False))
        if not isinstance(module, torch.jit.ScriptModule | torch.fx.GraphModule):  # e3nn makes those from attributes
            parts |= {key: value for key, value in vars(module).items() if key not in ("training", "_modules")}
        for piece in pieces_of(parts):
            digest.update(piece)
    return digest.hexdigest()


def pieces_of(value: object) -> Iterator[bytes]:
    """Yield bytes that stand for `value`, and are the same in every process."""
    if isinstance(value, Tensor):
        yield f"{value.dtype} {list(value.shape)}".encode()
        yield _bytes_of(value)
    elif isinstance(value, bytes):
        yield value
    elif isinstance(value, np.ndarray):
        yield repr(value.tolist()).encode()
    elif isinstance(value, Mapping):
        yield from pieces_of(list(value.items()))
    elif isinstance(value, set | frozenset):
        yield from pieces_of(sorted(map(repr, value)))
    elif isinstance(value, list) or type(value) is tuple:
        yield f"[{len(value)}".encode()
        for item in value:
            yield from pieces_of(item)
    else:
        yield _INCIDENTAL.sub("", repr(value)).encode(errors="backslashreplace") + b"\0"


def _bytes_of(x: Tensor) -> bytes:
    return x.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
