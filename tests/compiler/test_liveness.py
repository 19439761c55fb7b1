"""No work for what zero weights discard, and no change in any result."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from equi_export.compiler.graph import Kernel
from equi_export.kernels.registry import lookup
from equi_export.kernels.selection import backend
from tests.support import assert_matches, frozen_subject, graph, small_mace
from tests.toy_potential import ToyPotential, toy_graph
from tests.workloads import perovskite, with_idle_columns


def assert_exact(subject, inputs):
    with backend("cpp"):
        assert_matches(subject.module(*inputs), subject.reference(*inputs))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "outputs", "narrowed"), [("mp0", [], [0, 1]), ("mpa0", ["descriptors"], [1])])
def test_the_zeros_of_mp0_medium_drop_paths_and_channels_wherever_those_lie(family, outputs, narrowed):
    """In MPA-0's first block, another layer mixes the channels again before the contraction."""
    model = with_idle_columns(small_mace(family, "32x0e+32x1o", max_ell=2), shuffled=True)
    subject, manifest = frozen_subject(model, outputs=outputs)
    assert manifest["dropped"] == {"interactions.1.conv_tp.f": "5 of 7 paths"}
    assert manifest["narrowed"].keys() == {f"products.{i}.symmetric_contractions.f" for i in narrowed}
    kernels = [lookup(one.name) for one in subject.module.energy.children() if isinstance(one, Kernel)]
    widths = [one.terms[0][0].channels for one in kernels]
    assert (len(widths), sum(widths)) == (1 + len(narrowed), 64)  # the first contraction is cut in two, or left whole
    assert_exact(subject, graph(perovskite(1), 6.5))


def test_a_model_with_no_zero_keeps_all_its_work():
    _, manifest = frozen_subject(ToyPotential())
    assert manifest["dropped"] == manifest["narrowed"] == {}


@pytest.mark.parametrize(
    ("survivor", "dropped"), [(0.0, "2 of 3 paths"), (1e-40, "2 of 3 paths"), (1e-12, "1 of 3 paths")]
)
def test_one_weight_that_matters_keeps_its_path(survivor, dropped):
    model = ToyPotential(4).double()
    blocks = model.mix.weight.data.view(3, 4, 4)
    blocks[1:] = 0
    blocks[2, 3, 1] = survivor
    subject, manifest = frozen_subject(model)
    assert list(manifest["dropped"].values()) == [dropped]
    assert_exact(subject, subject.placed(toy_graph(12)))


@pytest.mark.slow
@settings(max_examples=6)
@given(
    st.lists(
        st.tuples(st.integers(0, 2), st.booleans(), st.sets(st.integers(0, 15), min_size=9)), min_size=1, max_size=4
    )
)
def test_any_rows_and_columns_of_zeros_leave_the_results_as_they_are(zeros):
    torch.manual_seed(0)
    model = ToyPotential(16).double()
    for block, are_rows, channels in zeros:
        matrix = model.mix.weight.data.view(3, 16, 16)[block]
        (matrix if are_rows else matrix.T)[sorted(channels)] = 0
    subject, _ = frozen_subject(model)
    assert_exact(subject, subject.placed(toy_graph(12)))
