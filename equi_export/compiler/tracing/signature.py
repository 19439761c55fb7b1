"""A model's example arguments, flattened, and which of their sizes may change."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.package.inputs import named_leaves
from equi_export.torch_private.core import pytree


class Axis(NamedTuple):
    """A size that may change."""

    required: bool = False  # it is an error if the model fixes it
    name: str | None = None  # axes of one name are equal
    lower: int = 0
    upper: int | None = None
    without_ghosts: bool = False  # under a host it may be shorter than the others of its name


class Signature:
    def __init__(
        self, model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any], starred: Sequence[str] = ()
    ) -> None:
        """`starred` names the arguments that go to the model's `*args`."""
        self.args, self.kwargs = tuple(args), dict(kwargs)
        parameters = inspect.signature(model.forward)
        try:
            parameters.bind(*self.args, **self.kwargs)
        except TypeError as error:
            raise TypeError(f"the example arguments do not fit {type(model).__name__}.forward: {error}") from None
        positional = [p.name for p in parameters.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positional += starred
        names = [positional[i] if i < len(positional) else f"args[{i}]" for i in range(len(self.args))]
        self.arguments = {**dict(zip(names, self.args)), **self.kwargs}
        # Those that a caller of the package may give by position.
        self.positional = positional if len(positional) > len(names) else names
        self.leaves = named_leaves(self.arguments)
        self.tensors = {name: leaf for name, leaf in self.leaves.items() if isinstance(leaf, Tensor)}
        self.constants = {name: leaf for name, leaf in self.leaves.items() if name not in self.tensors}
        for name, leaf in self.constants.items():
            if not isinstance(leaf, bool | int | float | str | None):
                raise TypeError(
                    f"{name} is a {type(leaf).__name__}. A package takes tensors, numbers, strings and None, "
                    "alone or in lists, tuples and dicts."
                )

    def call_with(self, tensors: Sequence[Tensor]) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """The example's (args, kwargs), with `tensors` in the place of its own."""
        remaining = iter(tensors)
        return pytree.tree_map_only(Tensor, lambda _: next(remaining), (self.args, self.kwargs))

    def axes(self, dynamic_shapes: Any) -> list[dict[int, Axis]]:
        """For each tensor, its changeable axes. `dynamic_shapes` is written as for `torch.export`."""
        if dynamic_shapes is None:
            return [dict.fromkeys(range(x.ndim), Axis()) for x in self.tensors.values()]
        if not isinstance(dynamic_shapes, Mapping):
            if len(dynamic_shapes) != len(self.arguments):
                raise ValueError(f"dynamic_shapes needs one entry for each of {', '.join(self.arguments)}")
            dynamic_shapes = dict(zip(self.arguments, dynamic_shapes))
        return _match(self.arguments, dynamic_shapes, "dynamic_shapes")


def _match(value: Any, spec: Any, where: str) -> list[dict[int, Axis]]:
    if spec is None:
        return [{} for leaf in pytree.tree_leaves(value) if isinstance(leaf, Tensor)]
    entries = dict(spec) if isinstance(spec, Mapping) else dict(enumerate(spec))
    if isinstance(value, Tensor):
        if outside := [dim for dim in entries if not -value.ndim <= dim < value.ndim]:
            raise ValueError(f"{where} names axis {outside[0]} of a tensor with {value.ndim}")
        return [{dim % value.ndim: axis for dim, entry in entries.items() if (axis := _axis(entry))}]
    children = value if isinstance(value, Mapping) else dict(enumerate(value))
    if unknown := [key for key in entries if key not in children]:
        raise ValueError(f"{where} has an entry {unknown[0]!r}, which the example arguments lack")
    return [axes for key, child in children.items() for axes in _match(child, entries.get(key), f"{where}[{key!r}]")]


def _axis(entry: Any) -> Axis | None:
    if entry is None or isinstance(entry, int):
        return None
    hint = getattr(getattr(entry, "type", None), "name", None)  # of Dim.AUTO, Dim.DYNAMIC or Dim.STATIC
    if hint == "STATIC":
        return None
    upper = entry.max if isinstance(entry.max, int) else None
    return Axis(hint != "AUTO", None if hint else entry.__name__, entry.min or 0, upper)
