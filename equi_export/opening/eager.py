"""Opening a model that cannot go into a package."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch

from equi_export.conversion.examples import placement
from equi_export.conversion.swap import convert
from equi_export.package import fields
from equi_export.package.inputs import dtype_name
from equi_export.package.manifest import Manifest
from equi_export.potentials.choices import choose_elements, choose_outputs
from equi_export.potentials.eager import EagerAdapter
from equi_export.potentials.hashing import weights_hash
from equi_export.potentials.model_files import without_script_warnings
from equi_export.structures.eager import EagerModel


def eager_model(model: torch.nn.Module, family: Any, options: Any) -> EagerModel:
    """`options` are those of an export, with a device."""
    if options.tabulate or options.heat_flux:
        raise ValueError(f"tables and the heat flux need a package. {family.refusal(model)}")
    dtype: Any = getattr(torch, options.dtype) if options.dtype else placement(model)[1]
    with without_script_warnings():
        adapter = family(convert(model).eval().requires_grad_(False), options.head)
    adapter.cast(dtype)
    choose_outputs(adapter.extra_outputs, options.outputs)
    manifest = _manifest(model, adapter, choose_elements(adapter.atomic_numbers, options.elements))
    manifest |= {"dtype": dtype_name(dtype), "device": options.device.type}
    warnings.warn(
        f"equi_export runs {type(model).__name__} converted, in eager mode, and not as a package, because "
        f"{family.reason}. Its layers run on fused kernels, which its first call compiles",
        stacklevel=2,
    )
    return EagerModel(adapter.to(options.device), manifest, options.device)


def _manifest(model: torch.nn.Module, adapter: EagerAdapter, elements: Sequence[int]) -> Manifest:
    references = dict(zip(adapter.atomic_numbers, adapter.reference_energies))
    return {
        "kind": "potential",
        "source": {"name": f"{type(model).__module__}.{type(model).__qualname__}", "sha256": weights_hash(model)},
        "cutoff": adapter.cutoff,
        "local": False,
        "elements": list(elements),
        "head": adapter.head,
        "heads": list(adapter.heads),
        "tables": None,
        "reference_energies": [references[number] for number in elements],
        "extra_inputs": [one.described() for one in adapter.extra_inputs],
        "outputs": [{"name": name} for name in (*(field.name for field in fields.OUTPUTS), *adapter.extra_outputs)],
        "properties": adapter.properties,
        "totals": adapter.totals,
    }
