"""The graph of a package's model for the heat flux, against finite differences of the source's atomic energies."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import equi_export
from equi_export.compiler.subjects.flux import flux_subjects
from tests.compiler.small_potentials import GLOBAL_STEPS, LOCAL_STEPS, Assembled, convolution, onto_neighbours, summed
from tests.flux_support import energies_by, flux_of_outputs, flux_systems, potential_flux
from tests.mace_models import VARIANTS
from tests.own_convolutions import OwnPotential
from tests.support import DEVICE, assert_matches, graph, subject_of

pytestmark = pytest.mark.usefixtures("float64")
ELEMENTS = (8, 22, 38)


def _both_ways(m, x, e):
    messages = x[torch.cat([e.j, e.i])] * m.radial(e.lengths).repeat(2, 1)
    return summed(x, torch.cat([e.i, e.j]), messages * 0.3)


def _both_ends_at_once(m, x, e):
    of_centres, of_neighbours = x[torch.stack([e.i, e.j])]
    return summed(x, e.i, of_centres.cos() * of_neighbours * m.radial(e.lengths))


def _along_columns(m, x, e):
    return summed(x, e.i, x.T.index_select(1, e.j).T * m.radial(e.lengths))


def _largest_of_neighbours(m, x, e):
    messages = x[e.i] * m.radial(e.lengths)
    return x.abs().scatter_reduce(0, e.j[:, None].expand_as(messages), messages, "amax").tanh()


STEPS = {
    **LOCAL_STEPS,
    "onto neighbours": (onto_neighbours, 2),
    "both ways": (_both_ways, 2),
    "both ends at once": (_both_ends_at_once, 1),
    "along columns": (_along_columns, 1),
    "largest of neighbours": (_largest_of_neighbours, 2),
}


class OntoNeighbours(OwnPotential):
    """Its kernels read the centres, and sum onto the neighbours."""

    def forward(self, species, centres, neighbours, vectors):
        return super().forward(species, neighbours, centres, vectors) * 1e4


def flux_model(model, backend="cpp", tabulate=False, **options):
    with equi_export.backend(backend), torch.no_grad():
        device = DEVICE if backend == "triton" else "cpu"
        subject = subject_of(model, heat_flux=True, tabulate=tabulate, device=device, **options)
        [of_flux] = flux_subjects(subject)
        return of_flux, *of_flux.frozen()


def assert_exact(model, names=("cluster", "box"), backend="cpp", tolerance=1e-6, **options):
    subject, module, facts = flux_model(model, backend, **options)
    for atoms in map(flux_systems().get, names):
        expected = potential_flux(energies_by(subject_of(model, **options)), atoms, facts["layers"] * module.cutoff)
        with equi_export.backend(backend):
            outputs = module(*subject.placed(graph(atoms, module.cutoff + 0.5)))
        assert abs(expected).max() > 1e-4
        assert_matches(flux_of_outputs(outputs, atoms), expected, tolerance)
        total = outputs["centroid_virials"].sum(0)
        assert_matches((total + total.T) / 2, outputs["virials"].sum(0), 1e-9)


def assembled(names):
    steps, hops = zip(*map(STEPS.get, names))
    torch.manual_seed(0)
    return Assembled(convolution, *steps, layers=1 + sum(hops), elements=ELEMENTS)


@pytest.mark.filterwarnings("ignore:.*cannot follow")
@pytest.mark.parametrize("name", [name for name, (_, hops) in STEPS.items() if hops])
def test_each_spelling_of_a_hop_adds_its_vector(name):
    assert_exact(assembled([name]), ["cluster" if "largest" in name else "box"])  # an atom's images would tie


@pytest.mark.filterwarnings("ignore:.*cannot follow")
@settings(max_examples=4, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from(sorted(STEPS)), min_size=2, max_size=4))
def test_any_sequence_of_local_steps_has_the_exact_flux(names):
    assert_exact(assembled(names), ["cluster"])


def test_a_model_of_one_layer_has_the_exact_flux():
    assert_exact(Assembled(convolution, elements=ELEMENTS))


@pytest.mark.slow
@pytest.mark.parametrize(("backend", "tabulate"), [("cpp", True), ("aten", False)])
def test_kernels_that_sum_onto_neighbours_have_the_exact_flux(backend, tabulate):
    with pytest.warns(match="needs 3 layers"):
        assert_exact(OntoNeighbours(degree=1), ["cluster"], backend, 5e-5 if tabulate else 1e-6, tabulate=tabulate)


@pytest.mark.slow
def test_a_mace_with_attention_has_the_exact_flux():
    assert_exact(VARIANTS["attention"](), ["cluster"])


def test_the_sources_centroid_virials_that_verify_a_package_are_exact():
    model, atoms = assembled(["attention"]), flux_systems()["cluster"]
    subject, *_ = flux_model(model)
    outputs = subject.reference(*subject.placed(graph(atoms, model.cutoff)))
    assert_matches(flux_of_outputs(outputs, atoms), potential_flux(energies_by(subject_of(model)), atoms, 0), 1e-6)


def test_a_model_that_is_not_local_has_no_flux():
    with pytest.warns(match="not local"), pytest.raises(equi_export.ExportError, match="needs a local model"):
        flux_model(Assembled(convolution, GLOBAL_STEPS["mean"]))


def test_the_flux_of_a_model_with_an_unknown_op_is_exact_and_must_be_verified():
    model = Assembled(convolution, lambda m, x, e: torch.renorm(x, 2, 0, 0.5), convolution, layers=2, elements=ELEMENTS)
    with pytest.warns(match="cannot follow"):
        assert_exact(model, ["cluster"])
        with pytest.raises(equi_export.ExportError, match="needs verify=True"):
            flux_model(model, verify=False)


def test_a_module_has_no_flux():
    with pytest.raises(ValueError, match="heat_flux apply only to a known potential"):
        equi_export.export(torch.nn.Linear(2, 2), torch.ones(3, 2), heat_flux=True)
