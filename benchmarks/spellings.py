"""A user's own MACE-style model, with each spelling of its convolution: python -m benchmarks.spellings"""

import functools

import torch

import equi_export
from benchmarks.timing import interleaved_medians, machine_name
from equi_export.structures.neighbours import edges_once
from tests.own_convolutions import OwnPotential, WithForces
from tests.workloads import perovskite_of

CPU = torch.device("cpu")
# Each with the layout of the model that passes its indices and is otherwise the same.
SPELLINGS = {
    ("ir_mul", "x[senders]", "index_add"): "ir_mul",
    ("ir_mul", "index_select", "scatter_add"): "ir_mul",
    ("e3nn", "x[senders]", "scatter_add"): "mul_ir",
}


def main() -> None:
    atoms = perovskite_of(320)
    numbers, (edge_index, vectors) = torch.tensor(atoms.numbers), map(torch.tensor, edges_once(atoms, 6.0, "float32"))
    own_arguments = (
        torch.searchsorted(torch.tensor(OwnPotential.elements), numbers),
        *map(torch.clone, edge_index),
        vectors,
    )
    print(f"{machine_name(CPU)}, µs per atom")
    for kind in ("with an adapter", "under its own signature"):
        steps = {}
        for spelling in [*((layout,) for layout in dict.fromkeys(SPELLINGS.values())), *SPELLINGS]:
            model = OwnPotential(*spelling, channels=128, degree=3)
            if kind == "with an adapter":
                package, arguments = equi_export.export(model), (numbers, edge_index, vectors, numbers > 0)
            else:
                package, arguments = equi_export.export(WithForces(model), own_arguments), own_arguments
            steps[spelling] = functools.partial(package, *arguments)
        seconds = interleaved_medians(steps, CPU, 15, 0.2)
        for spelling, layout in SPELLINGS.items():
            ours, theirs = (1e6 * seconds[one] / len(atoms) for one in (spelling, (layout,)))
            print(f"{kind}, {', '.join(spelling)}: {ours:.0f}, {ours / theirs:.2f} times the {theirs:.0f} with indices")


if __name__ == "__main__":
    torch.serialization.add_safe_globals([slice])
    main()
