"""The dependence analysis, and the rewrites and the reach that follow from it, without a compile."""

import numpy as np
import pytest
import torch
from ase import Atoms
from hypothesis import given
from hypothesis import strategies as st

from equi_export.compiler.analysis.dependence import Dependence
from equi_export.compiler.radial import pairs
from equi_export.potentials.structures import chain, cluster
from equi_export.structures.evaluation import evaluate, graph_of
from equi_export.structures.neighbours import NeighbourList
from tests.compiler.small_potentials import (
    GLOBAL_STEPS,
    LOCAL_STEPS,
    Assembled,
    by_largest_embedding,
    convolution,
    onto_neighbours,
    summed,
)
from tests.support import assert_matches, frozen_subject

pytestmark = pytest.mark.usefixtures("float64")


def assert_rewritten_matches(subject, elements=(1, 8), tolerance=1e-10):
    inputs = cluster(14, 1.5, elements, 4.0)
    expected = subject.reference(*inputs)
    assert expected["forces"].abs().max() > 1e-3
    assert_matches(subject.module(*inputs), expected, tolerance)


def kinds_of_modules(subject):
    return {type(module).__name__ for module in subject.module.modules()}


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:equi_export.export")
@given(
    st.lists(st.sampled_from(list(LOCAL_STEPS)), min_size=1, max_size=3),
    st.none() | st.sampled_from(list(GLOBAL_STEPS)),
    st.integers(0, 4),
)
def test_a_random_potential_is_rewritten_exactly_and_gets_its_reach(names, global_name, place):
    torch.manual_seed(0)
    steps = [convolution, *(LOCAL_STEPS[name][0] for name in names)]
    steps[place:place] = [GLOBAL_STEPS[global_name]] if global_name else []
    subject, manifest = frozen_subject(Assembled(*steps))
    for elements in [(1, 8), (8,)]:
        assert_rewritten_matches(subject, elements)
    assert manifest["local"] == (global_name is None)
    if manifest["local"]:
        _, edge_index, *_ = inputs = chain((1, 8), 4.0, 8)
        felt = subject.reference(*inputs)["edge_gradients"].any(1)
        assert manifest["layers"] == 1 + sum(LOCAL_STEPS[name][1] for name in names) == 1 + edge_index[0, felt].max()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:equi_export.export")
@pytest.mark.parametrize("name", LOCAL_STEPS)
def test_each_local_step_is_followed(name):
    step, hops = LOCAL_STEPS[name]
    subject, manifest = frozen_subject(Assembled(step, *[convolution] * (not hops)))
    assert (manifest["local"], manifest["layers"]) == (True, 1)
    assert ("SharedFunctions" in kinds_of_modules(subject)) == (name != "direction")
    assert_rewritten_matches(subject)


@pytest.mark.parametrize("name", GLOBAL_STEPS)
def test_each_global_step_is_found(name):
    with pytest.warns(UserWarning, match="every atom can affect every other, through .*not local"):
        subject, manifest = frozen_subject(Assembled(GLOBAL_STEPS[name], convolution, layers=2))
    assert not manifest["local"]
    assert_rewritten_matches(subject, (8,))


@pytest.mark.filterwarnings("ignore:equi_export.export")
def test_a_radial_network_that_sees_the_composition_is_right_on_one_element(monkeypatch):
    model = Assembled(by_largest_embedding)
    model.embedding.weight.data[:, 0] = torch.tensor([1.0, 0.3])
    assert_rewritten_matches(frozen_subject(model)[0], (8,))
    # Samples alone let it pass, since each of them has both elements.
    monkeypatch.setattr(Dependence, "mixed", lambda self, cause: self)
    unchecked, _ = frozen_subject(model)
    assert_rewritten_matches(unchecked)
    with pytest.raises(AssertionError, match="not close"):
        assert_rewritten_matches(unchecked, (8,))


class EagerPackage:
    device = torch.device("cpu")

    def __init__(self, subject, manifest):
        self.module, self.manifest = subject.module, {**manifest, "dtype": "float64", "device": "cpu"}

    def _run(self, inputs):
        outputs = self.module(*inputs)
        self.manifest["outputs"] = [{"name": name} for name in outputs]
        return list(outputs.values())


def test_structures_of_a_model_that_is_not_local_are_computed_alone():
    with pytest.warns(UserWarning, match=r"aten\.mean"):
        package = EagerPackage(*frozen_subject(Assembled(convolution, GLOBAL_STEPS["mean"])))
    molecules = [Atoms(symbols, positions=[(0, 0, 0), (1.2, 0, 0)]) for symbols in ("H2", "O2")]
    graphs = [graph_of(atoms, package, NeighbourList(4.0, 0)) for atoms in molecules]
    alone = [evaluate(package, [one])[0] for one in graphs]
    assert_matches(evaluate(package, graphs), alone, 1e-12)
    package.manifest["local"] = True
    assert abs(evaluate(package, graphs)[0]["energy"] - alone[0]["energy"]) > 0.01


@pytest.mark.parametrize("steps", [(convolution, convolution), (onto_neighbours,)])
def test_the_reach_is_derived_where_the_adapter_claims_too_little(steps):
    with pytest.warns(UserWarning, match="needs 2 layers of edges, where its adapter says 1"):
        subject, manifest = frozen_subject(Assembled(*steps, layers=1))
    positions = np.arange(7)[:, None] * [2.1, 0.3, 0.0]  # only adjacent atoms are within the cutoff

    def energy_of_first_atom(layers):
        edge_index = np.array([(i, j) for i in range(layers) for j in (i - 1, i + 1) if j >= 0]).T
        vectors = positions[edge_index[1]] - positions[edge_index[0]]
        inputs = map(torch.tensor, (np.full(layers + 1, 8), edge_index, vectors, np.arange(layers + 1) == 0))
        return subject.module(*inputs)["energies"][0].item()

    assert energy_of_first_atom(manifest["layers"]) == pytest.approx(energy_of_first_atom(6), abs=1e-13)
    assert energy_of_first_atom(1) != pytest.approx(energy_of_first_atom(6), abs=1e-4)


@pytest.mark.parametrize(
    ("step", "outcome", "local"),
    [
        (lambda m, x, e: x.flip(0).sin().flip(0), "aten.flip. A test on a chain of atoms bears out layers=1", True),
        (lambda m, x, e: x + x.flip(0), "aten.flip. It is not within layers=1. The package is marked", False),
        (lambda m, x, e: x + x.roll(-1, 0), "aten.roll. It is not within layers=1", False),
        (lambda m, x, e: x + (x @ x.T).sin() @ x, "It is not within layers=1", False),
    ],
)
def test_after_an_unknown_op_the_claim_stands_only_if_a_test_bears_it_out(step, outcome, local):
    with pytest.warns(UserWarning, match=outcome):
        subject, manifest = frozen_subject(Assembled(convolution, step))
    assert (manifest["local"], manifest["layers"]) == (local, 1)
    assert_rewritten_matches(subject)


def symmetric_when_close(m, x, e):
    return summed(x, e.i, x[e.j] * m.radial(e.lengths, e.lengths + (e.lengths - 3).relu() ** 4 * e.species[e.i, None]))


@pytest.mark.parametrize("tabulate", [False, True])
def test_a_function_that_is_symmetric_only_at_short_distances_keeps_both_orders(tabulate, monkeypatch):
    model, tolerance = Assembled(symmetric_when_close), 1e-5 if tabulate else 1e-10
    assert_rewritten_matches(frozen_subject(model, tabulate)[0], tolerance=tolerance)
    monkeypatch.setattr(pairs, "_pair_values", lambda part, count, grid: grid.sort(dim=1).values)
    with pytest.raises(AssertionError, match="not close"):
        assert_rewritten_matches(frozen_subject(model, tabulate)[0], tolerance=tolerance)


LINEAR_STEPS = {
    "layer": lambda m, x, e: m.mix(x),
    "narrow and wide": lambda m, x, e: x @ m.mix.weight[:, :1] @ m.mix.weight[:1],
    "scale": lambda m, x, e: x * m.mix.bias / 3,
    "element's bias": lambda m, x, e: x + m.embedding(e.species),
    "element's factor": lambda m, x, e: x * m.embedding(e.species),
    "row's factor": lambda m, x, e: x / (2 + x[:, :1].tanh()),
    "skip": lambda m, x, e: x + m.mix(x),
    "transpose": lambda m, x, e: x.view(-1, 2, 2).transpose(1, 2).reshape(-1, 4),
    "cut and join": lambda m, x, e: torch.cat([x[:, 3:], m.mix(x)[:, 1:3], x[:, :1]], 1),
    "broadcast": lambda m, x, e: x[:, None, :2].expand(-1, 2, -1).flatten(1),
    "gate": lambda m, x, e: x.sin(),
}


@pytest.mark.slow
@given(st.lists(st.sampled_from(list(LINEAR_STEPS)), min_size=3, max_size=7))
def test_a_random_stretch_of_linear_ops_is_folded_exactly(names):
    torch.manual_seed(0)
    model = Assembled(convolution, LINEAR_STEPS["layer"], *map(LINEAR_STEPS.get, names))
    for weight in model.mix.parameters():  # of order 1, so that the forces stay so
        weight.data += weight.sign()
    subject, _ = frozen_subject(model)
    assert "aten.addmm" not in subject.module.energy.code
    assert_rewritten_matches(subject)
