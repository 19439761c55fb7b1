"""Checks on a package's arguments. AOTInductor makes none of its own."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.package import fields
from equi_export.package.elements import symbols_of
from equi_export.package.extra_inputs import extra_inputs_of
from equi_export.package.manifest import Manifest
from equi_export.torch_private.core import pytree


def named_leaves(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Every leaf of the arguments under a name such as `x` or `data['positions']`."""
    return {
        name + pytree.keystr(path): leaf
        for name, value in arguments.items()
        for path, leaf in pytree.tree_flatten_with_path(value)[0]
    }


def named_outputs(outputs: Any) -> dict[str, Any]:
    return named_leaves(
        {str(key): value for key, value in outputs.items()} if isinstance(outputs, dict) else {"output": outputs}
    )


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def prepare_inputs(
    manifest: Manifest, device: torch.device, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Tensor]:
    """The tensors that the compiled code expects, in its order."""
    leaves = named_leaves(_bind(manifest["arguments"], args, kwargs))
    described = {field["name"]: field for field in manifest["inputs"]}
    constants = manifest["constants"]
    if unknown := [name for name in leaves if name not in described and name not in constants]:
        raise TypeError(f"the package has no input {unknown[0]}; it takes {', '.join([*described, *constants])}")
    for name, exported in constants.items():
        if name in leaves and repr(leaves[name]) != exported:
            raise ValueError(f"{name} was fixed at {exported} by the export, got {leaves[name]!r}")
    if missing := [name for name in described if name not in leaves]:
        raise TypeError(f"missing input {', '.join(missing)}")

    sizes: dict[str, tuple[int, str]] = {}
    tensors = [_conform(leaves[name], field, device, sizes) for name, field in described.items()]
    # Reading values back from a GPU would stall it; there the package's own assertions stand alone.
    if manifest["kind"] == "potential" and device.type == "cpu":
        check_values(manifest, tensors)
    return tensors


def _bind(names: Sequence[str], args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    if len(args) > len(names):
        raise TypeError(f"the package takes {len(names)} arguments ({', '.join(names)}), got {len(args)}")
    bound = dict(zip(names, args))
    if repeated := bound.keys() & kwargs.keys():
        raise TypeError(f"{', '.join(repeated)} was given twice")
    return {**bound, **kwargs}


def _conform(value: Any, field: Mapping[str, Any], device: torch.device, sizes: dict[str, tuple[int, str]]) -> Tensor:
    name, shape, dtype = field["name"], field["shape"], getattr(torch, field["dtype"])
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(value).__name__}")
    if value.dtype != dtype and not (dtype == torch.int64 and value.dtype == torch.int32):
        raise TypeError(f"{name} must be {field['dtype']}, got {dtype_name(value.dtype)}")
    if value.device != device:
        raise ValueError(f"{name} is on {value.device}, but the package runs on {device}")
    wrong_shape = f"{name} must have shape [{', '.join(map(str, shape))}], got {list(value.shape)}"
    if value.ndim != len(shape):
        raise ValueError(wrong_shape)
    for expected, size in zip(shape, value.shape):
        if isinstance(expected, int):
            if size != expected:
                raise ValueError(wrong_shape)
        elif size != (first := sizes.setdefault(expected, (size, name)))[0]:
            raise ValueError(f"{wrong_shape}: {first[1]} has {expected} = {first[0]}")
    return value.detach().to(dtype).contiguous()


def check_elements(elements: Sequence[int], atomic_numbers: Tensor, holder: str = "the structure") -> None:
    if unknown := sorted(set(atomic_numbers.tolist()).difference(elements)):
        raise ValueError(f"{holder} holds {symbols_of(unknown)}, which the model lacks. It has {symbols_of(elements)}.")


def check_values(manifest: Manifest, inputs: Sequence[Tensor]) -> None:
    """Refuse a potential's inputs if they would fail one of the package's assertions, or give no finite result."""
    given = fields.by_name(inputs)
    atomic_numbers, edge_index, edge_vectors = given["atomic_numbers"], given["edge_index"], given["edge_vectors"]
    check_elements(manifest["elements"], atomic_numbers, "atomic_numbers")
    for extra, values in zip(extra_inputs_of(manifest), fields.extras_of(inputs), strict=True):
        extra.check(values)
    if edge_index.numel():
        for extreme in map(int, torch.aminmax(edge_index)):
            if not 0 <= extreme < len(atomic_numbers):
                raise IndexError(f"edge_index holds {extreme}, out of range for {len(atomic_numbers)} atoms")
        shortest, longest = map(float, torch.aminmax(torch.linalg.vector_norm(edge_vectors, dim=1)))
        if not math.isfinite(longest):
            raise ValueError("edge_vectors holds values that are not finite")
        check_shortest_edge(manifest, shortest)


def shortest_allowed_edge(manifest: Manifest) -> float:
    """In Å. A GPU rounds lengths differently, so it gets a margin: an edge that passes here must pass there too."""
    shortest = manifest["tables"]["shortest"] if manifest["tables"] else 0.0
    return shortest * (1 + 1e-5) if manifest["device"] == "cuda" else shortest


def check_shortest_edge(manifest: Manifest, length: float) -> None:
    if length == 0:
        raise ValueError("edge_vectors holds a vector of length 0: two atoms are at the same position")
    if (tables := manifest["tables"]) and length < shortest_allowed_edge(manifest):
        raise ValueError(
            f"edge_vectors holds an edge of {length:.3g} Å, and this package's tables end at "
            f"{tables['shortest']:g} Å. Move the atoms apart, or export the model again with `tabulate` unset."
        )
