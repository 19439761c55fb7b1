"""What an adapter provides for a model that cannot go into a package, and so runs converted, in eager mode."""

import abc
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

import numpy as np
from torch import Tensor

from equi_export.package.errors import ExportError
from equi_export.potentials.adapter import Adapter


class Structure(NamedTuple):
    """One whole structure. The first five are as for `Adapter.forward`, with every edge inside the cutoff."""

    species: Tensor
    centres: Tensor
    neighbours: Tensor
    vectors: Tensor
    inputs: dict[str, Tensor]
    positions: np.ndarray
    cell: np.ndarray
    pbc: tuple[bool, bool, bool]


class EagerAdapter(Adapter):
    reason: ClassVar[str]  # why no package can hold the model
    local = False
    has_atomic_virials = has_hessian = True

    @classmethod
    def refusal(cls, model: Any) -> ExportError:
        return ExportError(
            f"{type(model).__name__} cannot go into a package, because {cls.reason}. Give the model itself to "
            "equi_export.ase.Calculator or to `equi-export run`, which run it in eager mode."
        )

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        raise self.refusal(self.model)

    def configure(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Apply those of a calculator's settings that the model has, and return the others."""
        return dict(settings)

    @abc.abstractmethod
    def results(self, structure: Structure, with_virials: bool) -> dict[str, Tensor]:
        """Return `energy`, `energies`, `forces`, `virial` and the outputs. Each total is summed over the atoms.

        `with_virials` adds `virials`, with a row for each atom.
        """

    def polarizability(self, structure: Structure, method: str) -> Tensor:
        """Return the derivative of the dipole by the electric field."""
        raise NotImplementedError(f"{type(self.model).__name__} does not respond to an electric field")
