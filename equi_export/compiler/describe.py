"""Writing down what a package is, as its manifest."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import equi_export
from equi_export.compiler.subject import Subject
from equi_export.compiler.tracing.trace import OUTPUT_TYPES, Traced, number_dtype
from equi_export.nn.evaluator import Evaluator
from equi_export.package.archive import FORMAT_VERSION
from equi_export.package.inputs import dtype_name, named_outputs
from equi_export.package.machine import requirements
from equi_export.package.manifest import Description, Manifest
from equi_export.potentials.hashing import weights_hash


def describe(subject: Subject, traced: Traced, facts: Manifest) -> Manifest:
    """Return the manifest of a package that has not been verified yet. `facts` are those of the passes."""

    def description(name: str, value: Any, shape: Sequence[Any]) -> Description:
        if not isinstance(value, Tensor):
            return {"name": name, "dtype": dtype_name(number_dtype(value)), "shape": [], "number": True}
        return {"name": name, "dtype": dtype_name(value.dtype), "shape": traced.describe(shape)}

    signature, model = subject.signature, subject.reference.model
    outputs = {name: y for name, y in named_outputs(traced.outputs).items() if isinstance(y, OUTPUT_TYPES)}
    return {
        "format": FORMAT_VERSION,
        "version": equi_export.__version__,
        "source": {"name": f"{type(model).__module__}.{type(model).__qualname__}", "sha256": weights_hash(model)},
        **facts,
        "backends": _backends(subject.module, subject.target.backend),
        **requirements(subject.device, subject.options.cpu_arch),
        "dtype": dtype_name(subject.dtype),
        "arguments": signature.positional,
        "inputs": [description(name, x, shape) for (name, x), shape in zip(signature.tensors.items(), traced.shapes)],
        "constants": {name: repr(value) for name, value in signature.constants.items()},
        "outputs": [description(name, y, getattr(y, "shape", ())) for name, y in outputs.items()],
        "size_limits": traced.describe(traced.assumptions),
        "verified": None,
    }


def _backends(module: torch.nn.Module, backend: str) -> dict[str, str]:
    return {
        name.removeprefix("energy.adapter.model."): "matmul" if layer.dense else backend if layer.has_kernel else "aten"
        for name, layer in module.named_modules()
        if isinstance(layer, Evaluator)
    }
