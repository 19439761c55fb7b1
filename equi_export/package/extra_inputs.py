"""A potential's inputs besides its graph, such as the total charge."""

import dataclasses
import keyword
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.package import fields
from equi_export.package.manifest import Manifest


@dataclasses.dataclass(frozen=True)
class Input:
    """An input of a potential besides its structure, such as the total charge or an electric field.

    An `Adapter` lists its inputs, and its `forward` gets each one by name, as floats with a row for each atom.
    `Input("positions", 3, per_atom=True)` and `Input("cell", 9)` are the structure's own, and its forces and stress
    include what the energy owes to them.

    Args:
        name: That of the argument of `forward`, and the key in `atoms.info` or `atoms.arrays`.
        width: None for one number, which gives the shape [N]. Otherwise the shape is [N, width].
        per_atom: Whether it comes from `atoms.arrays`. Otherwise `atoms.info` has one value for the structure.
        default: The value for a structure that gives none. None: such a structure is an error.
        limits: The least and the greatest value that the model takes. The package refuses any other.
        integer: Whether it takes only whole numbers.
        key: Another name that it may have in `atoms.info` or `atoms.arrays`.

    Example:
        >>> from equi_export import Input
        >>> Input("total_charge", default=0, limits=(-5, 5), integer=True, key="charge").requirement
        'total_charge must be a whole number from -5 to 5'
    """

    name: str
    width: int | None = None
    per_atom: bool = False
    default: float | None = None
    limits: Sequence[float] | None = None
    integer: bool = False
    key: str | None = None

    def __post_init__(self) -> None:
        taken = {"self", "source", "species", "centres", "neighbours", "vectors", "inside"}
        taken |= {field.name for field in fields.INPUTS}
        if not (self.name.isascii() and self.name.isidentifier()) or keyword.iskeyword(self.name) or self.name in taken:
            raise ValueError(f"an input needs an identifier of its own as its name, got {self.name!r}")
        if self.width is not None and self.width < 1:
            raise ValueError(f"the width of {self.name} must be None, or 1 or more, got {self.width}")
        if self.limits is not None and not -torch.inf < self.limits[0] <= self.limits[1] < torch.inf:
            raise ValueError(f"the limits of {self.name} must be finite and in order, got {self.limits}")

    @property
    def row_shape(self) -> tuple[int, ...]:
        return () if self.width is None else (self.width,)

    @property
    def is_geometry(self) -> bool:
        return (self.name, self.width, self.per_atom) in (("positions", 3, True), ("cell", 9, False))

    @property
    def requirement(self) -> str:
        kind = "a whole number" if self.integer else "a finite number"
        return f"{self.name} must be {kind}" + (" from {:g} to {:g}".format(*self.limits) if self.limits else "")

    def allows(self, values: Tensor) -> Tensor:
        allowed = (values >= self.limits[0]) & (values <= self.limits[1]) if self.limits else values.abs() < torch.inf
        return allowed & (values == values.round()) if self.integer else allowed

    def check(self, values: Tensor) -> None:
        if not (allowed := self.allows(values)).all():
            raise ValueError(f"{self.requirement} for this model, got {float(values[~allowed][0]):g}")

    def made_up(self, atoms: int, variant: int) -> Tensor:
        """Return allowed values for a test, in float64. Variant 0 starts with the default, 1 and 2 with the limits."""
        if self.is_geometry:  # no two atoms may coincide, and a cell needs a volume
            generator = torch.Generator().manual_seed(variant)
            noise = torch.rand(max(atoms, 3), 3, generator=generator, dtype=torch.float64, device="cpu")
            cell = noise[:3] + 8 * torch.eye(3, device="cpu")
            return 8 * noise[:atoms] - 4 if self.per_atom else cell.flatten().repeat(atoms, 1)
        usual = self.default or 0.0
        low, high = self.limits or (usual - 1, usual + 2)
        choices = [min(max(usual, low), high), high, low, low + 0.6 * (high - low), low + 0.3 * (high - low)]
        rows = torch.arange(atoms, device="cpu")[:, None] * self.per_atom
        picks = (variant + rows + torch.arange(self.width or 1, device="cpu")) % len(choices)
        values = torch.tensor(choices, dtype=torch.float64, device="cpu")[picks].view(atoms, *self.row_shape)
        return values.round() if self.integer else values

    def described(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "limits": self.limits and list(map(float, self.limits))}


def extra_inputs_of(manifest: Manifest) -> list[Input]:
    return [Input(**one) for one in manifest.get("extra_inputs", [])]
