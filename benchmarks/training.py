"""A MACE training step on energies and forces: e3nn beside the converted model.

python -m benchmarks.training
"""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import torch
from ase import Atoms

import equi_export
from benchmarks.timing import interleaved_medians
from benchmarks.workloads import mace_model, perovskite


def batch_of(model: Any, structures: Sequence[Atoms]) -> dict[str, Any]:
    """MACE's own batch of the structures, on the model's device and in its type."""
    from mace import data, tools

    table = tools.AtomicNumberTable(model.atomic_numbers.tolist())
    weight = next(model.parameters())
    with tools.torch_tools.default_dtype(weight.dtype):
        graphs = [
            data.AtomicData.from_config(data.config_from_atoms(one), table, model.r_max.item()) for one in structures
        ]
    return tools.torch_geometric.Batch.from_data_list(graphs).to(weight.device).to_dict()


def training_step(model: torch.nn.Module, optimiser: torch.optim.Optimizer, batch: dict[str, Any]) -> float:
    """One step toward made-up labels. Returns the loss."""
    optimiser.zero_grad()
    outputs = model(dict(batch), training=True)
    atoms = batch["ptr"].diff()
    loss = (outputs["energy"] / atoms + 1).square().mean() + (
        outputs["forces"] - batch["positions"].detach().sin()
    ).square().mean()
    loss.backward()
    optimiser.step()
    return loss.item()


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--structures", type=int, default=4, help="of 40 atoms each")
    options = parser.parse_args(argv)
    source = mace_model().float().to(options.device)
    batch = batch_of(source, [perovskite(2, seed) for seed in range(options.structures)])
    steps, losses = {}, []
    for name, model in {"e3nn": source, "equi_export": equi_export.convert(source)}.items():
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-4)
        steps[name] = lambda model=model, optimiser=optimiser: training_step(model, optimiser, batch)
        losses.append(steps[name]())
    torch.testing.assert_close(losses[1], losses[0], rtol=1e-4, atol=0)
    seconds = interleaved_medians(steps, torch.device(options.device), rounds=3)
    for name, value in seconds.items():
        print(f"{name:12} {value:7.3f} s a step, {seconds['e3nn'] / value:5.1f} times e3nn's speed")


if __name__ == "__main__":
    main()
