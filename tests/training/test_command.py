"""`equi-export train` against `mace_run_train`."""

import contextlib
import copy
import logging
import shlex

import ase.io
import numpy as np
import pytest
import torch
from ase import Atoms
from mace import modules
from mace.cli import run_train
from mace.modules.lora import inject_LoRAs

import equi_export
from equi_export import cli
from equi_export.training.adam import fused_adam_steps
from equi_export.training.pairs import find_pairs
from equi_export.training.trainer import calls_sent_to_twins
from tests.support import assert_matches, properties, run_python, small_mace, snippets, structures, water
from tests.training.running import COMMANDS, batch_of, labelled, logged_steps, run_command
from tests.training.test_converted import training_step
from tests.workloads import mace_calculator, perovskite

# The same shape in every test that compiles kernels, so that they are compiled once.
HIDDEN, MAX_ELL = "4x0e+4x1o", 2


def tiny_mace(family="mpa0", **options):
    return small_mace(family, HIDDEN, max_ell=MAX_ELL, r_max=4.5, **options)


@pytest.fixture(scope="module")
def foundation():
    return tiny_mace()


def write_data(path, seeds):
    ase.io.write(path, [labelled(perovskite(1, seed)) for seed in seeds])


@pytest.fixture
def train(monkeypatch, tmp_path):
    """Runs the command in this process, and undoes what MACE's trainer does to the process's logging."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("equi_export.training.trainer.keep_freed_memory", lambda: None)
    root = logging.getLogger()
    level = root.level

    def run(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(root, "handlers", [])
            patch.setattr(root, "filters", [])
            return cli.main(["train", *arguments])

    yield run
    root.setLevel(level)


def from_scratch(folder):
    write_data(folder / "train.xyz", range(6))
    return shlex.split(
        f"--name=small --train_file={folder / 'train.xyz'} --valid_fraction=0.34 --E0s=average --r_max=4.5 "
        f"--hidden_irreps={HIDDEN} --max_ell={MAX_ELL} --radial_MLP=[16,16] --batch_size=2 --max_num_epochs=4 "
        "--interaction_first=RealAgnosticDensityInteractionBlock "
        "--interaction=RealAgnosticDensityResidualInteractionBlock "
        "--loss=stress --ema --stage_two --start_stage_two=2 --default_dtype=float64 --device=cpu --plot=False"
    )


@pytest.mark.slow
def test_both_commands_train_the_same_model(tmp_path):
    arguments = from_scratch(tmp_path)
    folders = [tmp_path / "theirs", tmp_path / "ours"]
    theirs, ours = (run_command([*one, *arguments], folder, 1) for one, folder in zip(COMMANDS.values(), folders))
    assert len(theirs.losses) == 8
    np.testing.assert_allclose(ours.losses, theirs.losses, rtol=1e-8)
    names = [{path.relative_to(folder) for path in folder.rglob("*")} for folder in folders]
    assert names[0] == names[1]
    log = (folders[1] / "logs/small_run-123.log").read_text()
    assert log.count("runs on the cpp kernels, with 2 fused convolutions, of which 2 compute") == 1
    expected, actual = (torch.load(next(folder.glob("checkpoints/*_swa.pt")), weights_only=False) for folder in folders)
    assert actual["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert actual["model"].keys() == expected["model"].keys()

    stages = []
    for name in ("small.model", "small_stagetwo.model"):
        expected, actual = (torch.load(folder / name, weights_only=False) for folder in folders)
        torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=1e-6)
        assert_matches(*(properties(mace_calculator(one), perovskite(1, 9)) for one in (actual, expected)), 1e-6)
        stages.append(actual.interactions[1].linear.weight)
    assert (stages[0] - stages[1]).abs().max() > 1e-4
    code = "import mace, torch; torch.load(sys.argv[1], weights_only=False)"
    run_python(code, folders[1] / "small.model", blocked=["equi_export"])


@pytest.mark.slow
def test_the_tutorial_fine_tunes_two_heads_restarts_and_exports(train, foundation, tmp_path):
    page = "docs/tutorials/3-fine-tuning.md"
    torch.save(foundation, "foundation.model")
    write_data("train.xyz", range(5))
    write_data("replay.xyz", range(5, 10))
    (tmp_path / "finetune.yaml").write_text(snippets(page, "yaml"))
    first, restart, *others = (shlex.split(line)[1:] for line in snippets(page, "sh").splitlines())

    assert train(*first[1:]) == 0
    before = logged_steps(tmp_path)
    assert train(*restart[1:]) == 0
    resumed = logged_steps(tmp_path)[len(before) :]
    assert [step["epoch"] for step in before] == [0, 0, 1, 1]
    assert [step["epoch"] for step in resumed] == [1, 1, 2, 2, 3, 3]  # MACE repeats the checkpoint's epoch
    # The loader shuffles as it did at first, so these are the same batches, on the checkpoint's weights.
    assert resumed[0]["loss"] < before[0]["loss"]

    assert [cli.main(command) for command in others] == [0, 0]
    model = torch.load("finetuned.model", weights_only=False)
    assert model.heads == ["pt_head", "Default"]
    errors = []
    for atoms in ase.io.read("predicted.extxyz", ":"):
        expected, other_head = (mace_calculator(model, head=head).get_forces(atoms) for head in ("Default", "pt_head"))
        assert abs(expected).max() > 0.1
        assert abs(expected - other_head).max() > 1e-5
        np.testing.assert_allclose(atoms.get_forces(), expected, rtol=0, atol=1e-6)  # the file has 8 decimals
        errors.append(expected - atoms.arrays["REF_forces"])
    exec(snippets(page), tutorial := {})
    assert tutorial["rmse"] == pytest.approx(np.sqrt(np.square(errors).mean()), abs=1e-6)


def gradients(model, batch):
    """Energies, forces and stress, and the gradients of a loss on all three."""
    outputs = model(dict(batch), training=True, compute_stress=True)
    results = [outputs[name] for name in ("energy", "forces", "stress")]
    weights = [weight for weight in model.parameters() if weight.requires_grad and weight.numel()]
    return results, torch.autograd.grad(sum(x.sin().sum() for x in results), weights, materialize_grads=True)


def assert_twin_matches(model, batch, backend):
    expected = gradients(model, batch)
    assert expected[0][1].abs().max() > 0.1
    with calls_sent_to_twins(), equi_export.backend(backend), torch.profiler.profile() as profile:
        assert_matches(gradients(model, batch), expected)
    assert (backend == "cpp") == any(event.name == "equi_export::cpp_polynomial" for event in profile.events())


@pytest.mark.slow
def test_a_step_matches_on_a_batch_of_every_kind_of_structure(foundation, float64):
    assert_twin_matches(foundation, batch_of(foundation, list(structures().values())), "cpp")


def with_lora():
    model = inject_LoRAs(tiny_mace("mp0"), rank=2)
    for name, weight in model.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(weight, std=0.01)
    return model


NONLINEAR = dict.fromkeys(["interaction_cls_first", "interaction_cls"], "RealAgnosticResidualNonLinearInteractionBlock")
MODELS = {
    "LoRA": with_lora,
    "envelope after the network": lambda: tiny_mace("off23", apply_cutoff=False),
    "nonlinear": lambda: tiny_mace(use_agnostic_product=True, **NONLINEAR),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_step_matches_for_other_blocks(name, float64):
    model = MODELS[name]()
    assert_twin_matches(model, batch_of(model, [perovskite(1), water()]), "aten")


class LeansOnSender(modules.radial.AgnesiTransform):
    def forward(self, x, node_attrs, edge_index, atomic_numbers):
        return super().forward(x, node_attrs, edge_index, atomic_numbers) * (1 + node_attrs[edge_index[0], 2:3] / 10)


def test_a_radial_basis_that_tells_the_two_edges_apart_is_not_shared(foundation, float64, monkeypatch):
    model, warnings = copy.deepcopy(foundation), []
    model.radial_embedding.distance_transform.__class__ = LeansOnSender
    monkeypatch.setattr(logging, "warning", warnings.append)
    assert_twin_matches(model, batch_of(model, [perovskite(1)]), "aten")
    assert ["share no weights" in text for text in warnings] == [True]


def test_pairs_are_an_edge_and_its_reverse_even_where_other_edges_are_as_long(foundation):
    batch = batch_of(
        foundation, [Atoms("O", cell=[2.0] * 3, pbc=True), Atoms("O2", [(0, 0, 0), (1, 1, 1)], cell=[2] * 3, pbc=True)]
    )
    edge_index, shifts = batch["edge_index"][:, 1:], batch["unit_shifts"][1:]  # one edge loses its reverse
    kept, pair = find_pairs(edge_index, shifts)
    assert sorted(pair.bincount().tolist()) == [1] + [2] * (len(pair) // 2)
    others = (kept[pair] != torch.arange(len(pair))).nonzero()[:, 0]
    assert torch.equal(edge_index[:, others], edge_index[:, kept[pair[others]]].flip(0))
    assert torch.equal(shifts[others], -shifts[kept[pair[others]]])


def test_the_twin_follows_changes_to_its_model_and_keeps_each_edges_force(foundation, float64):
    model = copy.deepcopy(foundation)
    batch = batch_of(model, [perovskite(1)])

    def assert_follows(**options):
        actual, expected = (call(dict(batch), **options) for call in (model, model.forward))
        assert_matches(*([x for x in one.values() if x is not None] for one in (actual, expected)))

    with calls_sent_to_twins(), equi_export.backend("aten"):
        assert_follows(compute_edge_forces=True)
        model.products[0].symmetric_contractions.contractions[0].U_matrix_2.mul_(2)
        assert_follows()
        model.readouts[0].linear.weight = torch.nn.Parameter(2 * model.readouts[0].linear.weight)
        assert_follows()


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_a_step_matches_on_cuda(float64):
    model = small_mace("mpa0", "2x0e+2x1o", max_ell=1, correlation=2)
    expected = gradients(model, batch_of(model, [water()]))
    assert expected[0][1].abs().max() > 0.1
    model.to("cuda")
    with calls_sent_to_twins():
        assert_matches(gradients(model, batch_of(model, [water()])), expected)
        optimiser = torch.optim.Adam(model.parameters(), lr=1e-3)
        assert training_step(model, optimiser, batch_of(model, [water()])) > 0


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.AdamW])
def test_fused_adam_carries_on_from_plain_adam(kind, float64):
    def trained(later_steps):
        torch.manual_seed(0)
        weights = [torch.randn(3, 5).requires_grad_(), torch.randn(4, 2).T.requires_grad_()]
        optimiser = kind([{"params": [weight]} for weight in weights], lr=0.1, weight_decay=0.1, amsgrad=True)
        for steps in (contextlib.nullcontext(), later_steps):
            with steps, torch.profiler.profile() as profile:
                for _ in range(3):
                    for weight in weights:
                        weight.grad = weight.detach().sin().contiguous()
                    optimiser.step()
        return weights, sum("_fused_adam" in event.name for event in profile.events())

    (expected, plain_count), (actual, fused_count) = trained(contextlib.nullcontext()), trained(fused_adam_steps())
    assert (plain_count, fused_count) == (0, 3)
    assert_matches(actual, expected)


def test_a_trainer_that_goes_round_the_twin_is_an_error(train, foundation, monkeypatch, capsys):
    def other_release():
        model = copy.deepcopy(foundation)
        model.forward(batch_of(model, [water()]), training=True)["energy"].sum().backward()
        torch.optim.SGD(model.parameters()).step()

    monkeypatch.setattr(run_train, "main", other_release)
    assert train("--name=x") == 1
    assert "took a step without calling a known model" in capsys.readouterr().err
    monkeypatch.delattr(run_train, "main")
    assert train("--name=x") == 1
    assert "mace.cli.run_train.main cannot be imported" in capsys.readouterr().err
    assert "__call__" not in vars(modules.MACE)


class OtherBlock(modules.RealAgnosticDensityResidualInteractionBlock):
    def forward(self, *args, **kwargs):
        return super().forward(*args, **kwargs)


def test_what_would_run_on_e3nn_or_without_kernels_is_an_error(foundation, monkeypatch):
    batch = batch_of(foundation, [water()])
    unknown, hooked = copy.deepcopy(foundation), copy.deepcopy(foundation)
    unknown.interactions[1].__class__ = OtherBlock
    hooked.products[0].linear.register_forward_hook(lambda *_: None)
    with calls_sent_to_twins():
        with pytest.raises(equi_export.ExportError, match=r"interactions.1 \(OtherBlock\) has no fused form"):
            unknown(batch)
        with pytest.raises(equi_export.ExportError, match=r"left products\.0\.linear"):
            hooked(batch)
        monkeypatch.setenv("CXX", "no-such-compiler")
        with pytest.raises(equi_export.ExportError, match="no working C"):
            foundation(batch)


def test_arguments_reach_maces_parser(train, tmp_path, capsys):
    (tmp_path / "cueq.yaml").write_text("name: x\nenable_cueq: true\n")
    assert train("--config", "cueq.yaml") == 1
    assert "--enable_cueq asks for another library's kernels" in capsys.readouterr().err
    for arguments, text in [(["--help"], "--foundation_model"), (["--name=x", "--no_such"], "unrecognized arguments")]:
        with pytest.raises(SystemExit):
            train(*arguments)
        assert text in "".join(capsys.readouterr())
