"""The files that NequIP's own commands write, through `equi-export compile`."""

import subprocess
import sys
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase.calculators.singlepoint import SinglePointCalculator

from equi_export import cli
from equi_export.ase import Calculator
from tests.support import assert_matches, properties, run_python
from tests.workloads import nequip_calculator, perovskite

CONFIG = """
run: [train]
data:
  _target_: nequip.data.datamodule.ASEDataModule
  seed: 1
  split_dataset: {file_path: data.extxyz, train: 0.5, val: 0.5}
  transforms:
    - {_target_: nequip.data.transforms.ChemicalSpeciesToAtomTypeMapper, model_type_names: [O, Ti, Sr]}
    - {_target_: nequip.data.transforms.NeighborListTransform, r_max: 4.0}
  train_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: 1}
  val_dataloader: {_target_: torch.utils.data.DataLoader, batch_size: 1}
trainer:
  _target_: lightning.Trainer
  accelerator: cpu
  max_epochs: 1
  logger: false
  callbacks: [{_target_: lightning.pytorch.callbacks.ModelCheckpoint, dirpath: ., filename: model}]
training_module:
  _target_: nequip.train.EMALightningModule
  loss: {_target_: nequip.train.EnergyForceLoss}
  val_metrics: {_target_: nequip.train.EnergyForceMetrics}
  optimizer: {_target_: torch.optim.Adam}
  model:
    _target_: nequip.model.NequIPGNNModel
    seed: 1
    model_dtype: float64
    type_names: [O, Ti, Sr]
    r_max: 4.0
    num_layers: 2
    l_max: 1
    num_features: 4
    radial_mlp_width: 8
    avg_num_neighbors: 3.0
    per_type_energy_scales: 20.0
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, frames = tmp_path_factory.mktemp("nequip"), [perovskite(1, seed) for seed in (1, 2)]
    for atoms in frames:
        atoms.calc = SinglePointCalculator(atoms, energy=-1.0, forces=np.zeros((5, 3)))
    ase.io.write(folder / "data.extxyz", frames)
    (folder / "config.yaml").write_text(CONFIG)
    for command in (f"nequip-train -cp {folder} -cn config.yaml", "nequip-package build model.ckpt model.nequip.zip"):
        program, *arguments = command.split()
        done = subprocess.run([Path(sys.executable).with_name(program), *arguments], cwd=folder, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()[-3000:]
    return folder


def test_opening_a_model_changes_no_global_state(folder):
    """In a new process, since NequIP seeds the generators only once in each."""
    code = """
import pathlib, nequip.model, nequip.train, sevenn.util
from equi_export.potentials.model_files import load_model
from tests.global_state import global_state

before = global_state()
for source in sys.argv[1:]:
    load_model(pathlib.Path(source))
    changed = [name for name, value in global_state().items() if value != before[name]]
    assert not changed, (source, changed)
"""
    run_python(code, folder / "model.ckpt", folder / "model.nequip.zip", "7net-0")


@pytest.mark.parametrize("name", ["model.ckpt", "model.nequip.zip"])
def test_the_command_takes_the_file(name, folder, float64):
    from nequip.model.saved_models.load_utils import load_saved_model
    from nequip.utils.global_state import set_global_state

    assert cli.main(["compile", str(folder / name), "-o", str(folder / "model.pt2"), "-q"]) == 0
    ours, atoms = Calculator(folder / "model.pt2"), perovskite(1, seed=3)
    assert [backend for layer, backend in ours.package.manifest["backends"].items() if "tp_scatter" in layer] == [
        "cpp"
    ] * 2
    set_global_state()
    expected = properties(nequip_calculator(load_saved_model(folder / name).eval()), atoms)
    assert np.abs(expected["forces"]).max() > 0.3
    assert_matches(properties(ours, atoms), expected, 1e-9)
