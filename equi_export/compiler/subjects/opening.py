"""From what a user gives to `export`, to a subject of one kind or the other."""

import dataclasses
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.compiler.graph import Target
from equi_export.compiler.inductor.cuda_files import check_headers
from equi_export.compiler.log import warn
from equi_export.compiler.options import Options
from equi_export.compiler.radial_form import first_choice
from equi_export.compiler.source import SourceModel, moved, placed
from equi_export.compiler.subject import Subject
from equi_export.compiler.subjects.module import ModuleSubject
from equi_export.compiler.subjects.potential import PotentialSubject, too_old
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.conversion.examples import example_arguments, placement
from equi_export.conversion.swap import convert_with_outcomes
from equi_export.kernels.cpp.compiler import vector_bytes
from equi_export.kernels.selection import chosen_backend, default_backend
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.package import fields
from equi_export.package.errors import ExportError
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.choices import choose_elements, choose_outputs, output_names
from equi_export.potentials.contract import Potential, source_outputs
from equi_export.potentials.eager import EagerAdapter
from equi_export.potentials.families import adapter_for
from equi_export.potentials.sources import model_of
from equi_export.potentials.structures import tracing_graph
from equi_export.torch_private.core import pytree

_EXAMPLE_ROWS = 211


def open_subject(
    given: Any, options: Options, args: Sequence[Any] | Tensor | None = None, kwargs: Mapping[str, Any] | None = None
) -> Subject:
    """A model of a known family is a potential, unless it comes with an example call."""
    model, head = model_of(given, options.head)
    options = dataclasses.replace(options, head=head)
    options.log.stage("converting the model")
    converted, outcomes = convert_with_outcomes(model, for_export=True)
    converted.eval().requires_grad_(False)
    for outcome in outcomes:
        if outcome.needs_warning:
            warn(str(outcome))

    example = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    device, dtype = placement(model)
    device = example[0].device if example and not list(model.parameters()) else device
    dtype = dtype or next((x.dtype for x in example if x.is_floating_point()), options.dtype)
    source = SourceModel(model, device, dtype or torch.get_default_dtype())
    target = _target(_checked_device(device if options.device is None else options.device), options.cpu_arch)
    family = adapter_for(model) if args is None and kwargs is None else None
    if options.tabulate and (family is None or target.backend == "aten"):
        raise ValueError("tabulate applies only to a known potential with fused kernels, without example arguments")
    if family is not None and issubclass(family, EagerAdapter):
        raise family.refusal(model)
    if family is not None:
        return _open_potential(family, converted, source, target, options)
    if args is None and kwargs is None:
        args, kwargs = _made_up_example(converted, source.dtype, target.device)
    args = (args,) if isinstance(args, Tensor | Mapping) else tuple(args or ())
    return _open_module(converted, (args, dict(kwargs or {})), source, target, options)


def _open_potential(
    family: Callable[..., Adapter], converted: torch.nn.Module, source: SourceModel, target: Target, options: Options
) -> PotentialSubject:
    if options.dynamic_shapes is not None:
        raise ValueError("a potential's sizes are always dynamic: leave dynamic_shapes unset")
    try:
        adapter = _cast(family(converted, options.head), options.dtype)
    except AttributeError as failure:
        raise too_old(failure) from failure
    elements = choose_elements(adapter.atomic_numbers, options.elements)
    outputs = output_names([*adapter.properties, *choose_outputs(adapter.extra_outputs, options.outputs)])
    if options.heat_flux and not adapter.has_energy:
        raise ValueError("the model has no energy, and so no heat flux")
    module, dtype = Potential(adapter, elements, outputs).to(target.device), options.dtype or source.dtype
    example = placed(tracing_graph(target.device), module, dtype)
    signature = Signature(module, example, {}, [one.name for one in adapter.extra_inputs])
    axes = [{one.axis: Axis(required=True, name=one.rows, without_ghosts=one.without_ghosts)} for one in fields.INPUTS]
    axes += [{0: Axis(required=True, name=fields.ATOMS)} for _ in adapter.extra_inputs]
    reference = dataclasses.replace(source, call=functools.partial(source_outputs, adapter, outputs=outputs))
    precision = _precision(source, dtype)
    form = first_choice(options.tabulate, dtype, target.backend)
    return PotentialSubject(module, signature, axes, reference, target, dtype, precision, options, adapter, form)


def _open_module(
    converted: torch.nn.Module, example: tuple[Any, Any], source: SourceModel, target: Target, options: Options
) -> ModuleSubject:
    if options.head is not None or options.elements is not None or options.outputs or options.heat_flux:
        raise ValueError(
            "head, elements, outputs and heat_flux apply only to a known potential, exported without example arguments"
        )
    signature = Signature(converted, *moved(example, target.device, options.dtype))
    module, dtype = _cast(converted, options.dtype).to(target.device), options.dtype or source.dtype
    axes = signature.axes(options.dynamic_shapes)
    reference = dataclasses.replace(source, casts_inputs=options.dtype is not None)
    return ModuleSubject(module, signature, axes, reference, target, dtype, _precision(source, dtype), options)


def _target(device: torch.device, cpu_arch: str) -> Target:
    backend = chosen_backend() or default_backend(device.type)
    return Target(backend, device, vector_bytes(cpu_arch) if backend == "cpp" else 0)


def _checked_device(given: torch.device | str) -> torch.device:
    device = torch.device(given)
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"a package runs on cpu or cuda, not {device.type}")
    if device.type == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise ExportError("an export for cuda needs a GPU, and torch finds none")
    check_headers()
    return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)


def _precision(source: SourceModel, dtype: torch.dtype) -> torch.dtype:
    """Return the narrowest float type in use. cuEquivariance's `math_dtype` can be narrower than its inputs."""
    of_layers = [getattr(module, "_math_dtype_orig", None) for module in source.model.modules()]
    dtypes = [source.dtype, dtype, *(getattr(torch, one, None) if isinstance(one, str) else one for one in of_layers)]
    return max(filter(None, dtypes), key=lambda one: torch.finfo(one).eps)


def _cast(module: Any, dtype: torch.dtype | None) -> Any:
    if dtype is None:
        return module
    for layer in module.modules():
        if isinstance(layer, SegmentedPolynomial):
            layer.math_dtype = None
    if isinstance(module, Adapter):
        module.cast(dtype)
        return module
    return module.to(dtype)


def _made_up_example(
    model: torch.nn.Module, dtype: torch.dtype, device: torch.device
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    arguments = example_arguments(model, _EXAMPLE_ROWS, dtype, device) or {}
    parameters = inspect.signature(model.forward).parameters
    needed = [p.name for p in parameters.values() if p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD]
    if missing := [name for name in needed if name not in arguments]:
        raise ValueError(
            f"{type(model).__name__} is not a known potential or a single layer, so it needs an example: "
            f"export(model, ({', '.join(missing)},))"
        )
    leading = list(itertools.takewhile(arguments.__contains__, parameters))
    return tuple(arguments.pop(name) for name in leading), arguments
