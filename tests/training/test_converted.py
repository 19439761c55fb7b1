"""Training a converted MACE, and its other derivatives."""

import copy
import json

import pytest
import torch

import equi_export
from tests.support import assert_matches, graph, properties, properties_of_outputs, run_python, water
from tests.training.running import batch_of
from tests.workloads import mace_calculator, perovskite


def training_step(model, optimiser, batch):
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


def losses(model, batch):
    optimiser = torch.optim.Adam(model.parameters(), lr=2e-3)
    return [training_step(model, optimiser, batch) for _ in range(20)]


@pytest.fixture(scope="module")
def source_losses(mace):
    model = mace("mp0")
    found = losses(model, batch_of(model, [perovskite(1, seed) for seed in range(2)]))
    assert found[-1] < 0.8 * found[0]
    return found


@pytest.mark.slow
def test_follows_the_e3nn_models_loss_and_its_weights_go_back(mace, source_losses):
    source = mace("mp0")
    model = equi_export.convert(source)
    found = losses(model, batch_of(model, [perovskite(1, seed) for seed in range(2)]))
    torch.testing.assert_close(found, source_losses, rtol=1e-9, atol=0)
    source.load_state_dict(model.state_dict())
    assert_matches(
        properties(mace_calculator(source), water()), properties(mace_calculator(copy.deepcopy(model)), water())
    )


TWO_PROCESSES = """
import json, os, sys, torch, mace, equi_export
from tests.training.running import batch_of
from tests.workloads import perovskite
from tests.training.test_converted import losses
torch.set_num_threads(1)
child = os.fork()
rank = int(child == 0)
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", init_method="file://" + sys.argv[2], rank=rank, world_size=2)
model = equi_export.convert(torch.load(sys.argv[1], weights_only=False))
parallel = torch.nn.parallel.DistributedDataParallel(model)
found = torch.tensor(losses(parallel, batch_of(model, [perovskite(1, rank)])), dtype=torch.float64)
torch.distributed.all_reduce(found)
torch.distributed.destroy_process_group()
if child:
    assert os.waitpid(child, 0)[1] == 0
    print(json.dumps((found / 2).tolist()))
"""


@pytest.mark.slow
def test_follows_it_on_two_processes(model_file, source_losses, tmp_path):
    printed = run_python(TWO_PROCESSES, model_file("mp0"), tmp_path / "rendezvous").stdout
    torch.testing.assert_close(json.loads(printed.splitlines()[-1]), source_losses, rtol=1e-9, atol=0)


def test_the_hessian_of_water_by_vmap_equals_the_loop(mace):
    from mace.modules.utils import compute_hessians_loop

    source = mace("mp0")
    batch = batch_of(source, [water()])
    looped = compute_hessians_loop(source(batch, training=True)["forces"], batch["positions"])
    model = equi_export.convert(source)
    forces = model(batch, training=True)["forces"]
    rows = torch.vmap(lambda v: torch.autograd.grad(-forces, batch["positions"], v.view(3, 3), retain_graph=True)[0])
    assert_matches(rows(torch.eye(9).double()), looped)


@pytest.mark.slow
def test_cuets_checkpoint_loads_into_a_converted_model(mace):
    source = mace("cuet")
    model = equi_export.convert(source)
    source.products[0].linear.weight.data *= 2
    model.load_state_dict(source.state_dict(), strict=True)
    assert_matches(properties(mace_calculator(model), water()), properties(mace_calculator(source), water()))


@pytest.mark.gpu
def test_forces_on_the_triton_kernels(mace):
    pytest.importorskip("triton")
    from tests.support import DEVICE, subject_of, to_device

    model = mace("mp0")
    with equi_export.backend("triton"):
        outputs = subject_of(model, device=DEVICE).module(*to_device(graph(water(), 6.0)))
    expected = properties(mace_calculator(model), water())
    assert abs(expected["forces"]).max() > 0.1
    assert_matches(properties_of_outputs(outputs, water()), expected)
