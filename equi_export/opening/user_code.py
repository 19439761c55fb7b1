"""Finding the user's own code in a model, so that an edit of it gives the model another key in the cache."""

import dis
import gc
import hashlib
import logging
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch

from equi_export.potentials.hashing import pieces_of

# The libraries that models are built from, by the names that they are imported by. The cache hashes their files.
LIBRARIES = ("mace", "sevenn", "nequip", "allegro", "e3nn", "cuequivariance", "cuequivariance_torch")
_BENEATH_THEM = ("equi_export", "torch", "numpy", "opt_einsum_fx", "pybind11_builtins", "sympy", "typing_extensions")
_NOT_THE_USERS = {*LIBRARIES, *_BENEATH_THEM, *sys.stdlib_module_names}
# Python generates the first kind of module. The second holds code from inside a NequIP's file.
_GENERATED = ("namedtuple_", "<torch_package")


def user_code_digest(*roots: Any) -> str | None:
    """Return a hash of the user's classes and functions that `roots` can reach, or None if they reach none.

    It is of the code that is loaded and not of its file, so other edits of the same script change nothing.
    """
    pending, seen, digests = list(roots), {}, set()
    while pending:
        if id(one := pending.pop()) in seen:
            continue
        seen[id(one)] = one  # which keeps its id from being used again
        if isinstance(one, type | FunctionType) and _is_users(one):
            parts = _installed_file(one) or (_parts_of_class(one) if isinstance(one, type) else _parts_of_function(one))
            digests.add(hashlib.sha256(b"".join(pieces_of([one.__qualname__, parts]))).digest())
            pending += parts
        pending += _neighbours(one)
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest() if digests else None


def _is_users(one: Any) -> bool:
    if isinstance(one, FunctionType):  # `functools.wraps` would give a user's function a library's `__module__`
        return _is_users_module(one.__globals__.get("__name__", "builtins"))
    return _is_users_module(one.__module__ if isinstance(one, type) else one.__name__)


def _is_users_module(name: str) -> bool:
    return name.partition(".")[0] not in _NOT_THE_USERS and not name.startswith(_GENERATED)


def _neighbours(one: Any) -> list[Any]:
    """Return what to look at next. That is never a Python module or a logger, which would lead to everything."""
    if isinstance(one, type):
        # A user may have replaced a method of a library's layer.
        methods = vars(one).values() if issubclass(one, torch.nn.Module) else ()
        return [*one.__bases__, *(method for method in methods if isinstance(method, FunctionType))]
    if isinstance(one, FunctionType):
        return _enclosed(one)  # a library's decorator may hold a user's function
    return [] if isinstance(one, ModuleType | logging.Logger) else [type(one), *gc.get_referents(one)]


def _enclosed(function: FunctionType) -> list[Any]:
    return gc.get_referents(*function.__closure__ or ())


def _installed_file(one: Any) -> list[bytes]:
    """Return the file's content for code from some other installed package, whose calls are not followed."""
    path = Path(getattr(sys.modules.get(one.__module__), "__file__", None) or "")
    is_installed = {"site-packages", "dist-packages"} & set(path.parts) and path.is_file()
    return [path.read_bytes()] if is_installed else []


def _parts_of_class(kind: type) -> list[Any]:
    """Return its methods and constants. Python's own entries, such as the docstring, do not count."""
    return [(name, x) for name, x in vars(kind).items() if callable(x) or not name.startswith(("__", "_abc_"))]


def _parts_of_function(function: FunctionType) -> list[Any]:
    """Return its instructions, and the values that they name."""
    parts: list[Any] = [function.__defaults__, function.__kwdefaults__, _enclosed(function)]
    for code in _nested(function.__code__):
        names = [step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL"]
        values = [function.__globals__.get(name) for name in names]
        modules = [value for value in values if isinstance(value, ModuleType) and _is_users(value)]
        values += [vars(module).get(name) for module in modules for name in code.co_names]
        constants = [constant for constant in code.co_consts if not isinstance(constant, CodeType)]
        parts += [code.co_code, code.co_names, constants, values]
    return parts


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)
