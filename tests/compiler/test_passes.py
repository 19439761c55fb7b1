"""The rewrites of a frozen potential, run without a compile, against the model as it is."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import equi_export
from equi_export.compiler.radial import knots, tables
from equi_export.kernels.distinct import find_distinct
from tests.kernels.block_cases import assert_product_is_right, block_matrices
from tests.support import assert_matches, frozen_subject
from tests.toy_potential import ToyPotential, toy_graph


@pytest.mark.sanitized
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@given(matrix=block_matrices(), rows=st.sampled_from([0, 1, 5, 7, 2000]))
def test_a_block_product_equals_the_whole_matrix(dtype, matrix, rows):
    assert_product_is_right(matrix, dtype, rows, "cpu")


@pytest.mark.sanitized
@given(st.lists(st.tuples(st.sampled_from([0.5, 1.0, 1.5, 2.25]), st.integers(0, 2)), max_size=40), st.booleans())
def test_edges_share_a_row_only_if_length_and_pair_are_equal(edges, wide):
    lengths = torch.tensor([length for length, _ in edges], dtype=torch.float64 if wide else torch.float32)
    pairs = torch.tensor([pair for _, pair in edges], dtype=torch.int64)
    kept_lengths, kept_pairs, which = find_distinct(lengths, pairs)
    assert list(zip(kept_lengths[which].tolist(), kept_pairs[which].tolist())) == edges
    assert len(kept_lengths) == max(2, len(set(edges)))


class Varied(ToyPotential):
    """The toy, with another input to its radial network."""

    def __init__(self, embed):
        super().__init__()
        self.embed = embed

    def forward(self, species, centres, neighbours, vectors):
        lengths = vectors.norm(dim=1, keepdim=True)
        weights = self.radial(self.embed(lengths, species, centres, neighbours, vectors))
        weights = weights * (1 - lengths / self.cutoff).clamp(min=0) ** 3
        x, harmonics = self.embedding(species), self.harmonics(vectors)
        messages = self.convolution(x, harmonics, weights, neighbours, None, centres, species.shape[0])
        return self.contraction(self.mix(messages), species).sum(1)


def coordination(lengths, species, centres, *_):
    near = (1 - lengths / 4).clamp(min=0) ** 3
    return lengths + (near.new_zeros(species.shape[0], 1).index_add(0, centres, near)[centres] - 9).relu()


RADIAL = {
    "length": (lambda lengths, *_: lengths, 1),
    "unordered pair": (lambda lengths, species, i, j, _: lengths * (1 + species[i] + species[j])[:, None], 3),
    "ordered pair": (lambda lengths, species, i, j, _: lengths * (1 + 2 * species[i] + species[j])[:, None], 4),
}
NOT_RADIAL = {
    "direction": lambda lengths, species, i, j, vectors: lengths + vectors[:, :1],
    "coordination, though only when crowded": coordination,
    "composition": lambda lengths, species, *_: lengths + species.sum() / 50,
}


def assert_frozen_matches(subject, tolerance):
    numbers, edge_index, vectors, owned = toy_graph(40)
    for scale in (1.0, 0.4):
        inputs = (numbers, edge_index, scale * vectors.double(), owned)
        assert_matches(subject.module(*inputs), subject.reference(*inputs), tolerance)


@pytest.mark.parametrize("name", RADIAL)
def test_radial_functions_are_shared_and_tabulated_by_the_pairs_that_they_tell_apart(name):
    embed, pairs = RADIAL[name]
    model = Varied(embed).double()
    exact, _ = frozen_subject(model)
    assert any(type(module).__name__ == "SharedFunctions" for module in exact.module.modules())
    assert_frozen_matches(exact, 1e-10)
    tabulated, manifest = frozen_subject(model, tabulate=True)
    facts = manifest["tables"]
    assert facts["pairs"] == pairs
    assert 0 < facts["value_error"] < facts["slope_error"] <= facts["tolerance"]
    assert_frozen_matches(tabulated, 1e-5)


@pytest.mark.parametrize("name", NOT_RADIAL)
def test_other_functions_of_an_edge_stay_as_they_are(name):
    model = Varied(NOT_RADIAL[name]).double()
    assert_frozen_matches(frozen_subject(model)[0], 1e-10)
    with pytest.raises(equi_export.ExportError, match="no learned function of an edge's length"):
        frozen_subject(model, tabulate=True)


def test_a_function_with_a_jump_is_not_tabulated():
    with pytest.raises(equi_export.ExportError, match=r"not smooth between 2\.2 and 2\.3 Å"):
        frozen_subject(Varied(lambda lengths, *_: lengths + (lengths > 2.2345)).double(), tabulate=True)


def pair_of(subject, distance):
    vectors = distance * torch.tensor([[0.6, 0, 0.8], [-0.6, 0, -0.8]], dtype=torch.float64)
    return subject.placed(
        [torch.tensor([1, 8]), torch.tensor([[0, 1], [1, 0]]), vectors, torch.ones(2, dtype=torch.bool)]
    )


@pytest.mark.parametrize("cutoff", [4.0, 3.84, 3.87])
def test_tables_take_every_distance_down_to_zero(cutoff):
    model = Varied(lambda lengths, *_: torch.sin(3 * lengths) / lengths + lengths).double()
    model.cutoff = cutoff
    subject, manifest = frozen_subject(model, tabulate=True)
    assert manifest["tables"]["shortest"] == 0

    @given(st.floats(-7, 0.3))
    def matches(exponent):
        inputs = pair_of(subject, 10**exponent)
        ours, theirs = subject.module(*inputs), subject.reference(*inputs)
        assert_matches([ours["energies"], ours["forces"]], [theirs["energies"], theirs["forces"]], 5e-5)

    matches()


def test_tables_that_were_asked_for_end_before_a_pole_and_refuse_shorter_edges():
    model = Varied(lambda lengths, *_: lengths.log()).double()
    with pytest.warns(UserWarning, match=r"not smooth between 0\.0 and 0\.1 Å.*refuses edges under 0\.2 Å"):
        subject, manifest = frozen_subject(model, tabulate=True)
    assert manifest["tables"]["shortest"] == 0.2
    assert_matches(subject.module(*pair_of(subject, 0.21)), subject.reference(*pair_of(subject, 0.21)), 1e-5)
    with pytest.raises(RuntimeError, match="where the tables end"):
        subject.module(*pair_of(subject, 0.19))


def test_many_pairs_are_fitted_as_a_few_are(monkeypatch):
    model = Varied(RADIAL["ordered pair"][0]).double()
    _, together = frozen_subject(model, tabulate=True)
    for module in (tables, knots):
        monkeypatch.setattr(module, "PAIRS_AT_A_TIME", 1)
    threads = torch.get_num_threads()
    subject, apart = frozen_subject(model, tabulate=True)
    assert apart["tables"] == pytest.approx(together["tables"], rel=1e-3)
    assert torch.get_num_threads() == threads
    assert_frozen_matches(subject, 1e-5)


@pytest.mark.parametrize("name", RADIAL)
def test_rows_that_each_call_computes_equal_the_stored_ones(name, monkeypatch):
    model = Varied(RADIAL[name][0]).double()
    stored, of_stored = frozen_subject(model, tabulate=True)
    monkeypatch.setattr(tables, "MAX_STORED_BYTES", 0)
    computed, of_computed = frozen_subject(model, tabulate=True)
    assert of_stored["tables"]["stored"]
    assert of_computed["tables"] == {**of_stored["tables"], "stored": False}
    for atoms in (40, 1, 2):
        inputs = [x.double() if x.is_floating_point() else x for x in toy_graph(atoms)]
        assert_matches(computed.module(*inputs), stored.module(*inputs), 1e-11)


@pytest.mark.sanitized
@pytest.mark.parametrize("tabulate", [False, True])
def test_channels_that_fill_whole_vectors_are_laid_out_in_runs(tabulate):
    assert_frozen_matches(frozen_subject(ToyPotential(32).double(), tabulate)[0], 1e-5 if tabulate else 1e-10)


def test_the_dump_has_the_graph_after_each_pass_in_order(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUI_EXPORT_DUMP", str(tmp_path / "not yet there"))
    frozen_subject(ToyPotential())
    [folder] = (tmp_path / "not yet there").iterdir()
    graphs = {path.stem[3:]: path.read_text("utf-8") for path in sorted(folder.iterdir())}
    assert list(graphs).index("fold_species") < list(graphs).index("share_radial_functions")
    assert "aten.embedding" in graphs["drop_passing_checks"]
    assert "aten.embedding" not in graphs["fold_species"]
