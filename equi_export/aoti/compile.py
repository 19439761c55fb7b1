"""From a traced graph to AOTInductor's archive."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from equi_export.aoti.cpu_arch import inductor_options
from equi_export.aoti.native import NativeCode, accept
from equi_export.aoti.signature import Signature
from equi_export.aoti.trace import OUTPUT_TYPES, Traced


class _Entry(torch.nn.Module):
    """The flat graph under the model's own signature, behind the package's input checks."""

    def __init__(self, traced: Traced, signature: Signature) -> None:
        super().__init__()
        self.body = traced.graph
        self.names, self.shapes, self.bounds = list(signature.tensors), traced.shapes, traced.bounds
        leaves, self.structure = pytree.tree_flatten(traced.outputs)
        self.fixed = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, OUTPUT_TYPES)}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        sizes: dict[Any, Any] = {}
        for expression, size in zip(itertools.chain(*self.shapes), itertools.chain(*(x.shape for x in inputs))):
            sizes.setdefault(expression, size)
        accepted = [
            accept(
                x,
                [int(e) if e.is_number else sympy_interp(PythonReferenceAnalysis, sizes, e) for e in shape],
                [self.bounds.get(e, (0, None)) for e in shape],
                name,
            )
            for x, shape, name in zip(inputs, self.shapes, self.names)
        ]
        outputs = iter(self.body(*accepted))
        leaves = [self.fixed[i] if i in self.fixed else next(outputs) for i in range(self.structure.num_leaves)]
        return pytree.tree_unflatten(leaves, self.structure)


def _entry_for(traced: Traced, signature: Signature) -> tuple[_Entry, list[str]]:
    """torch.export matches dynamic sizes to parameters by name, and its releases disagree on *args."""
    names = [*(f"positional_{i}" for i in range(len(signature.args))), *signature.kwargs]

    class Entry(_Entry):
        def forward(self, *args: Any, **kwargs: Any) -> Any:
            return self.run(*args, **kwargs)

    parameters = [inspect.Parameter(name, inspect.Parameter.POSITIONAL_OR_KEYWORD) for name in ["self_", *names]]
    Entry.forward.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return Entry(traced, signature), names


def compile_graph(traced: Traced, signature: Signature, native: NativeCode, library: str, folder: Path) -> Path:
    """`library` is the name of a static library in `folder`."""
    args, kwargs = signature.call_with(
        [x.new_zeros(hints) for x, hints in zip(signature.tensors.values(), traced.hints)]
    )
    entry, names = _entry_for(traced, signature)
    shapes = iter(traced.shapes)

    def axes(leaf: Any) -> Any:
        sizes = next(shapes) if isinstance(leaf, Tensor) else []
        return {dim: torch.export.Dim.DYNAMIC for dim, size in enumerate(sizes) if not size.is_number} or None

    dynamic = dict(zip(names, pytree.tree_map(axes, [*args, *kwargs.values()])))
    options = {
        "aot_inductor.custom_ops_to_c_shims": native.declarations,
        "aot_inductor.custom_op_libs": [library],
        # Otherwise the thread count of this process is compiled in.
        "cpp.dynamic_threads": True,
        # Planning for one thread, Inductor leaves serial code unguarded in parallel regions, where it races.
        "cpp.threads": max(2, torch.get_num_threads()),
        **inductor_options(native.arch, folder),
    }
    if native.has_loops:
        # A loop that never runs returns its inputs' memory, which Inductor takes to be free by then.
        options |= {"allow_buffer_reuse": False, "inplace_buffers": False}
    with torch.no_grad(), _on_link_path(folder), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*LeafSpec", FutureWarning)  # torch's own use of it
        program = torch.export.export(entry, args, kwargs, dynamic_shapes=dynamic)
        path = str(folder / "compiled.pt2")
        return Path(torch._inductor.aoti_compile_and_package(program, package_path=path, inductor_configs=options))


@contextlib.contextmanager
def _on_link_path(folder: Path) -> Iterator[None]:
    """Inductor takes library names but no folders to find them in."""
    previous = os.environ.get("LIBRARY_PATH")
    os.environ["LIBRARY_PATH"] = os.pathsep.join(filter(None, [str(folder), previous]))
    try:
        yield
    finally:
        if previous is None:
            del os.environ["LIBRARY_PATH"]
        else:
            os.environ["LIBRARY_PATH"] = previous
