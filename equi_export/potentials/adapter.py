"""What a model family has to provide to be exported as a potential."""

import abc
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from equi_export.package import fields
from equi_export.package.extra_inputs import Input


class Adapter(torch.nn.Module, abc.ABC):
    """Tells :func:`export` how to get each atom's energy from a model. Defining a subclass registers it.

    `export` builds it as ``Subclass(converted_model, head)``.

    Args:
        model: Kept as `self.model`.
        cutoff: In Å.
        layers: The number of message passes: an atom's energy depends on ``layers * cutoff`` around it.
        atomic_numbers: Of species 0, 1, and so on.
        head: The name of the head in use, for the manifest.
        reference_energies: For each species, an energy that is added in float64.
        inputs: What `forward` takes by keyword, besides the graph.
        outputs: The names of what `forward` gives besides `energies`. It then returns a dict.
        properties: Those outputs that every package has, because the model is made to predict them.
        totals: Those outputs that belong to the structure, such as a dipole. Their rows are the atoms' shares.
        has_energy: False for a model that only predicts properties. Its `forward` gives no `energies`.

    Example:
        >>> class MyAdapter(equi_export.Adapter):  # doctest: +SKIP
        ...     @staticmethod
        ...     def recognises(model):
        ...         return isinstance(model, MyModel)
        ...     def __init__(self, model, head):
        ...         super().__init__(model, cutoff=5.0, layers=2, atomic_numbers=[1, 8])
        ...     def forward(self, species, centres, neighbours, vectors, inside):
        ...         return self.model(species, centres, neighbours, vectors)  # whose envelope is 0 past the cutoff
    """

    # Of an output called `descriptors`: for each layer, its width and how many of its first columns are invariant.
    descriptor_layers: list[list[int]] | None = None
    # Whether the fronts ask for that output when they export the model.
    has_descriptors = False
    # All the heads that the model has.
    heads: Sequence[str] = ()
    # False says that atoms affect each other at any distance, so `export` need not warn when it finds that.
    local = True

    def __init__(
        self,
        model: torch.nn.Module,
        *,
        cutoff: float,
        layers: int,
        atomic_numbers: Sequence[int],
        head: str | None = None,
        reference_energies: Sequence[float] | None = None,
        inputs: Sequence[Input] = (),
        outputs: Sequence[str] = (),
        properties: Sequence[str] = (),
        totals: Sequence[str] = (),
        has_energy: bool = True,
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.cutoff, self.layers, self.head = float(cutoff), int(layers), head
        self.atomic_numbers = [int(number) for number in atomic_numbers]
        given = [0.0] * len(atomic_numbers) if reference_energies is None else reference_energies
        self.reference_energies = [float(energy) for energy in given]
        if len(set(self.atomic_numbers)) != len(self.reference_energies):
            raise ValueError("an adapter needs distinct atomic numbers, and one reference energy for each")
        self.extra_inputs, self.extra_outputs = list(inputs), list(outputs)
        for names in ([one.name for one in inputs], [*(field.name for field in fields.OUTPUTS), *outputs]):
            if len(set(names)) < len(names):
                raise ValueError(f"an adapter's inputs and outputs need distinct names, got {', '.join(names)}")
        self.properties, self.totals, self.has_energy = list(properties), list(totals), has_energy
        if not {*properties, *totals} <= set(outputs) or not (has_energy or properties):
            raise ValueError("an adapter's properties and totals must be outputs, and it needs an energy or a property")

    @staticmethod
    @abc.abstractmethod
    def recognises(model: torch.nn.Module) -> bool:
        """Whether this adapter is the one for `model`."""

    @abc.abstractmethod
    def forward(self, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, inside: Tensor) -> Any:
        """Each atom's energy in eV, without its reference energy. With `outputs`, a dict of those and `energies`.

        Args:
            species: [atoms], positions in `atomic_numbers`.
            centres, neighbours: [edges], the atom that receives each edge's message and the one that sends it.
            vectors: [edges, 3], from centre to neighbour.
            inside: [edges], False for an edge past the cutoff, which must contribute nothing.
        """

    def source_energies(
        self, source: Any, species: Tensor, centres: Tensor, neighbours: Tensor, vectors: Tensor, **inputs: Tensor
    ) -> Any:
        """Each atom's whole energy from a copy of the unconverted model, which the package is verified against.

        Every edge is inside the cutoff. By default this is `forward` on that copy. Going through
        the model's own entry point instead checks the adapter as well.
        """
        subclass: Any = type(self)
        unconverted = subclass(source, self.head)
        inside = torch.ones_like(centres, dtype=torch.bool)
        results = by_name(unconverted(species, centres, neighbours, vectors, inside, **inputs))
        if self.has_energy:
            references = vectors.new_tensor(self.reference_energies, dtype=torch.float64)[species]
            results["energies"] = results["energies"].double() + references
        return results if self.extra_outputs else results["energies"]

    def cast(self, dtype: torch.dtype) -> None:
        """Make the model compute in `dtype`."""
        self.to(dtype)


def by_name(results: Tensor | Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return what an adapter gave, as a dict."""
    return {"energies": results} if isinstance(results, Tensor) else dict(results)
