"""The forms of a convolution, the choice among them, and a package's products. No package is compiled."""

import functools
from unittest import mock

import pytest
import torch

import equi_export
from equi_export.compiler.inductor import tuning
from equi_export.compiler.inductor.products import keep_products_exact
from equi_export.compiler.source import SourceModel
from equi_export.compiler.subjects import potential
from equi_export.compiler.tracing.rewrites import simplify
from equi_export.compiler.tracing.signature import Axis, Signature
from equi_export.compiler.tracing.trace import trace
from equi_export.kernels.triton import launch
from equi_export.kernels.triton.passes import FORMS
from equi_export.torch_private.inductor import avoiding_spills
from tests.gpu_support import ON_A_GPU, allowing_tf32, recording, simulated_only
from tests.nn.layer_cases import convolution
from tests.support import assert_matches, frozen_subject, to_device
from tests.toy_potential import ToyPotential, toy_graph

pytestmark = ON_A_GPU


class Wide(ToyPotential):
    """One convolution, of scalars and vectors that depend on the positions, with enough channels for every form."""

    def __init__(self):
        super().__init__(channels=1)
        self.convolution = convolution(equi_export, "128x0e+128x1o", "0e+1o+2e")
        self.embedding = torch.nn.Embedding(2, self.convolution.irreps_in1.dim)
        self.radial[-1] = torch.nn.Linear(6, self.convolution.weight_numel, bias=False)

    def forward(self, species, centres, neighbours, vectors):
        lengths = vectors.norm(dim=1, keepdim=True)
        envelope = (1 - lengths / self.cutoff).clamp(min=0) ** 3
        crowding = envelope.new_zeros(species.shape[0], 1).index_add(0, centres, envelope)
        x, weights = self.embedding(species) * crowding, self.radial(lengths) * envelope
        messages = self.convolution(x, self.harmonics(vectors), weights, neighbours, None, centres, species.shape[0])
        return messages.sin().sum(1)


@functools.cache
def wide_subject():
    with pytest.warns(UserWarning, match="layers of edges"):  # the toy's adapter says 1
        return frozen_subject(Wide(), tabulate=True, backend="triton")[0]


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_every_form_matches_the_source_with_edges_past_the_cutoff(form, monkeypatch):
    monkeypatch.setattr(launch, "PLAINEST_FORM", form)
    subject, inputs = wide_subject(), to_device(toy_graph(12))
    assert (inputs[2].norm(dim=1) > subject.module.cutoff).any()
    assert_matches(subject.module(*inputs), subject.reference(*inputs), 2e-5)


def traced_wide():
    subject = wide_subject()
    with equi_export.backend("triton"), torch.no_grad():
        module = trace(subject.module, subject.signature, subject.axes).graph
    simplify(module)
    return module


def test_the_fastest_form_is_chosen_and_recorded(monkeypatch):
    import triton.testing

    monkeypatch.setenv(tuning.BUDGET_VARIABLE, "600")
    monkeypatch.setattr(tuning, "_FEWEST_ROWS", 100)
    monkeypatch.setattr(potential, "_TYPICAL_ATOMS", 20)
    times = iter(range(100, 0, -10))  # each form is faster than the one before
    monkeypatch.setattr(triton.testing, "do_bench", lambda run, *_, **__: (run(), next(times))[1])
    module, subject, inputs = traced_wide(), wide_subject(), to_device(toy_graph(12))
    choices = tuning.choose_forms(module, subject.typical_inputs, str)["kernel_forms"]
    assert [choice["chosen_by"] for choice in choices] == ["time", "time"]
    for choice in choices:
        timed = {form: facts["microseconds"] for form, facts in choice["tried"].items() if "microseconds" in facts}
        assert choice["form"] == min(timed, key=timed.get) != str(FORMS[0])
    forms = [node.args[-1] for node in module.graph.nodes if "triton_polynomial" in node.name and node.args[6] >= 0]
    assert ["{}x{}".format(*form) for form in forms] == [choice["form"] for choice in choices]
    assert_matches(module(*inputs), list(subject.reference(*inputs).values()), 2e-5)


def test_with_no_budget_the_first_form_that_fits_the_registers_is_chosen(monkeypatch):
    monkeypatch.setenv(tuning.BUDGET_VARIABLE, "0")
    monkeypatch.setattr(tuning, "MOST_REGISTERS", 100)
    choices = tuning.choose_forms(traced_wide(), pytest.fail, str)["kernel_forms"]
    for choice in choices:
        *refused, chosen = choice["tried"].values()
        assert (choice["chosen_by"], choice["form"]) == ("count", list(choice["tried"])[-1])
        assert chosen["registers"] <= 100
        assert all(facts["registers"] > 100 or facts["spilled_bytes"] for facts in refused)
    assert len(choices[-1]["tried"]) > 1
    monkeypatch.setenv(tuning.BUDGET_VARIABLE, "a minute")
    with pytest.raises(ValueError, match="must be a number of seconds"):
        tuning.choose_forms(traced_wide(), pytest.fail, str)


class Products(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.thin = torch.nn.Linear(30, 70), torch.nn.Linear(30, 1, bias=False)

    def forward(self, x):
        small, large = x.view(-1, 6, 5), x[:, :, None] * x[:, None, :]
        scaled = torch.baddbmm(small[:, :, :1], small, small.mT, beta=0.5, alpha=2)
        return self.wide(x), self.thin(x), x.T @ x, scaled, large @ large


def test_no_product_of_a_package_or_of_its_reference_follows_the_tf32_setting():
    model, x = Products().cuda().requires_grad_(False), torch.randn(50, 30, device="cuda")
    module = trace(model, Signature(model, (x,), {}), [{0: Axis(required=True, name="N")}]).graph
    simplify(module)
    keep_products_exact(module)
    expected = Products().double().cuda()
    expected.load_state_dict(model.state_dict())
    expected = expected(x.double())
    with allowing_tf32():
        assert_matches(module(x), expected, 1e-6)
        assert_matches(SourceModel(model, x.device, x.dtype)(x), expected, 1e-6)
        with pytest.raises(AssertionError):
            assert_matches(model(x), expected, 1e-5)


@simulated_only
def test_a_kernel_with_a_sine_is_timed_though_it_always_takes_stack():
    from torch._inductor.runtime.benchmarking import benchmarker

    from tests.simulated_gpu.launching import as_on_a_real_gpu

    x, options = torch.randn(100_000, device="cuda"), {"triton.spill_threshold": 0, "autotune_local_cache": False}
    with as_on_a_real_gpu(), mock.patch.object(benchmarker, "benchmark", return_value=1.0) as timer:
        torch.compile(torch.cos, options=options)(x)
        assert timer.call_count == 0  # by Inductor's own option
        with avoiding_spills():
            assert_matches(torch.compile(torch.sin, options=options)(x), x.cpu().sin())
        assert timer.call_count > 1


@simulated_only
def test_the_simulated_gpu_pads_a_product():
    a, b = torch.randn(50, 30, device="cuda"), torch.randn(30, 7, device="cuda")
    with recording() as activity:
        assert_matches(torch.compile(torch.mm)(a, b), a.cpu() @ b.cpu())
    assert activity.triton_launches  # which copy the two into larger ones


@simulated_only
def test_the_simulated_gpu_refuses_a_grid_past_cudas_limits():
    name = equi_export.SphericalHarmonics([1]).f.m.kernel_name
    kernel, _ = launch.kernel_of(name, (-1, -1), torch.float32, -1, FORMS[0])
    with pytest.raises(RuntimeError, match="has a grid of"):
        kernel[1, 65536](torch.ones(16, 3, device="cuda"), torch.ones(16, 3, device="cuda"), 16)
