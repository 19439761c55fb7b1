"""What is being exported: a potential under the common contract, or any module under its own signature."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from equi_export.compiler.inductor.cuda_files import check_headers
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.compiler.verification.source import SourceModel, moved
from equi_export.conversion.examples import example_arguments, placement
from equi_export.conversion.swap import Outcome, convert_with_outcomes
from equi_export.nn.segmented_polynomial import SegmentedPolynomial
from equi_export.package import fields
from equi_export.package.errors import ExportError
from equi_export.potentials.adapter import Adapter
from equi_export.potentials.choices import choose_elements, choose_outputs
from equi_export.potentials.contract import Potential, source_outputs
from equi_export.potentials.families import adapter_for
from equi_export.potentials.structures import tracing_graph
from equi_export.torch_private.core import pytree

_EXAMPLE_ROWS = 211


@dataclass(frozen=True)
class Subject:
    module: torch.nn.Module  # converted, cast and on the package's device
    signature: Signature
    axes: list[dict[int, Axis]]
    source: SourceModel
    device: torch.device
    dtype: torch.dtype
    precision: torch.dtype  # the narrowest float type in the source's arithmetic or the package's
    outcomes: list[Outcome]
    adapter: Adapter | None = None  # of a potential
    is_cast: bool = True  # if not, a module's inputs keep their own float types

    @property
    def potential(self) -> Potential:
        assert isinstance(self.module, Potential)
        return self.module

    def placed(self, graph: Sequence[Tensor], variant: int = 0) -> list[Tensor]:
        """Return a potential's arguments for a made-up graph. `variant` chooses the values of any extra inputs."""
        return _placed(self.potential, graph, variant, self.device, self.dtype)

    def reference(self, *args: Any, **kwargs: Any) -> Any:
        """Call the source model under the package's signature."""
        if (adapter := self.adapter) is None:
            return self.source.run(torch.nn.Module.__call__, args, kwargs, cast=self.is_cast)
        outputs = self.potential.extra_outputs
        return self.source.run(functools.partial(source_outputs, adapter, outputs=outputs), args, kwargs)


def _placed(
    potential: Potential, graph: Sequence[Tensor], variant: int, device: torch.device, dtype: torch.dtype
) -> list[Tensor]:
    extras = [one.made_up(len(graph[0]), variant) for one in potential.extra_inputs]
    return moved([*graph, *extras], device, dtype)


def prepare(
    model: torch.nn.Module,
    args: Sequence[Any] | Tensor | None,
    kwargs: Mapping[str, Any] | None,
    dynamic_shapes: Any,
    device: torch.device | str | None,
    dtype: torch.dtype | None,
    head: str | None,
    elements: Iterable[int | str] | None,
    outputs: Iterable[str] = (),
) -> Subject:
    if dtype not in (None, torch.float32, torch.float64):
        raise ValueError(f"dtype must be torch.float32 or torch.float64, got {dtype!r}")
    converted, outcomes = convert_with_outcomes(model)
    converted.eval().requires_grad_(False)
    family = adapter_for(model) if args is None and kwargs is None else None
    if family is None and (head is not None or elements is not None or outputs):
        raise ValueError(
            "head, elements and outputs apply only to a known potential, exported without example arguments"
        )
    if family is not None and dynamic_shapes is not None:
        raise ValueError("a potential's sizes are always dynamic: leave dynamic_shapes unset")

    given = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    own_device, own_dtype = placement(model)
    own_device = given[0].device if given and not list(model.parameters()) else own_device
    given_dtype = next((x.dtype for x in given if x.is_floating_point()), None)
    source = SourceModel(model, own_device, own_dtype or given_dtype or dtype or torch.get_default_dtype())
    target = _checked_device(own_device if device is None else device)
    precision = _narrowest([source.dtype, dtype, *_math_dtypes(model)])
    common = (source, target, dtype or source.dtype, precision, outcomes)

    if family is not None:
        try:
            adapter = _cast(family(converted, head), dtype)
        except AttributeError as failure:
            raise too_old(failure) from failure
        chosen = choose_elements(adapter.atomic_numbers, elements), choose_outputs(adapter.extra_outputs, outputs)
        module = Potential(adapter, *chosen).to(target)
        example = _placed(module, tracing_graph(target), 0, target, dtype or source.dtype)
        signature = Signature(module, example, {}, [one.name for one in adapter.extra_inputs])
        axes = [
            {field.axis: Axis(required=True, name=field.rows, without_ghosts=field.without_ghosts)}
            for field in fields.INPUTS
        ]
        axes += [{0: Axis(required=True, name=fields.ATOMS)} for _ in adapter.extra_inputs]
        return Subject(module, signature, axes, *common, adapter)

    if args is None and kwargs is None:
        args, kwargs = _made_up_example(converted, source.dtype, target)
    args = (args,) if isinstance(args, Tensor | Mapping) else tuple(args or ())
    signature = Signature(converted, *moved((args, dict(kwargs or {})), target, dtype))
    return Subject(
        _cast(converted, dtype).to(target), signature, signature.axes(dynamic_shapes), *common, None, dtype is not None
    )


def too_old(failure: AttributeError) -> ExportError:
    return ExportError(
        f"the model itself cannot run here: {failure}. If another release of its library saved it, load its weights "
        "into a model that this release has built, or export under that release."
    )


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


def _math_dtypes(model: torch.nn.Module) -> Iterator[Any]:
    """cuEquivariance computes in its `math_dtype`, even when that is narrower than its inputs."""
    for module in model.modules():
        dtype = getattr(module, "_math_dtype_orig", None)
        yield getattr(torch, dtype, None) if isinstance(dtype, str) else dtype


def _narrowest(dtypes: Iterable[torch.dtype | None]) -> torch.dtype:
    return max(filter(None, dtypes), key=lambda dtype: torch.finfo(dtype).eps)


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
