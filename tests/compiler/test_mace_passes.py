"""MACE after the rewrites for frozen weights."""

import numpy as np
import pytest
import torch
from ase import Atoms

import equi_export
from equi_export.ase import Calculator
from equi_export.compiler.graph import Layer
from tests.mace_models import VARIANTS
from tests.support import (
    assert_matches,
    frozen_subject,
    fused_convolutions,
    graph,
    properties,
    properties_of_outputs,
    small_mace,
)
from tests.workloads import mace_calculator, mace_of_shape, perovskite, with_idle_paths


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(VARIANTS.keys() - {"mp0", "cuet", "omol"}))  # those are exported whole
def test_the_rewrites_are_exact(name, mace):
    model, atoms = mace(name), perovskite((2, 1, 1))
    subject, _ = frozen_subject(model, head=model.heads[-1])
    assert fused_convolutions(subject) == len(model.interactions) - (name == "attention")
    expected = properties(mace_calculator(model, head=model.heads[-1]), atoms)
    assert_matches(properties_of_outputs(subject.module(*graph(atoms, 6.7)), atoms), expected)


@pytest.mark.slow
def test_no_linear_layer_or_transpose_is_left_and_elements_prune_the_weights(mace):
    energies = [frozen_subject(mace("mp0"), elements=elements)[0].module.energy for elements in (None, ["O"])]
    assert not any(isinstance(module, Layer) and module.evaluator.dense for module in energies[0].modules())
    assert not any(word in energies[0].code for word in ("transpose", "permute", "cat.", "argmax"))
    everything, oxygen = (sum(x.nbytes for x in energy.buffers(recurse=False)) for energy in energies)
    assert oxygen < everything / 3


@pytest.mark.slow
def test_attention_weights_stay_untabulated_with_a_warning(mace):
    with pytest.warns(UserWarning, match=r"interactions\.1\.conv_tp.* untabulated"):
        subject, _ = frozen_subject(mace("attention"), tabulate=True)
    inputs = graph(perovskite(1), 6.7)
    assert_matches(subject.module(*inputs), subject.reference(*inputs), 2e-5)


@pytest.mark.slow
@pytest.mark.filterwarnings("error:equi_export.export")
def test_a_block_that_joins_two_tensors_and_slices_them_apart_is_tabulated_whole():
    model = small_mace("mh1", "4x0e+4x1o", max_ell=1, correlation=2, radial_MLP=[8])
    subject, manifest = frozen_subject(model, tabulate=True, elements=["O", "Ti"])
    assert (manifest["tables"]["pairs"], manifest["layers"]) == (4, 2)
    inputs = graph(Atoms("OTiO", positions=[(0, 0, 0), (1.9, 0, 0), (2.5, 1.7, 0.3)]), 6.7)
    assert_matches(subject.module(*inputs), subject.reference(*inputs), 2e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factor", "dtype", "tabulate", "idle"),
    [
        (0.0, torch.float64, False, True),
        (1e-41, torch.float32, True, True),
        (1e-20, torch.float64, False, False),
    ],
)
def test_idle_paths_are_dropped_and_no_denormal_is_left(factor, dtype, tabulate, idle):
    model = with_idle_paths(mace_of_shape("mp0", "toy"), factor)
    model.interactions[0].linear.weight.data[:3] = 1e-41
    subject, manifest = frozen_subject(model, tabulate, dtype=dtype)
    assert manifest["dropped"] == ({"interactions.1.conv_tp.f": "2 of 4 paths"} if idle else {})
    assert "spread" not in subject.module.energy.code  # the next layer reads the live columns alone
    for x in subject.module.energy.state_dict().values():
        assert not x.is_floating_point() or (x[x != 0].abs() >= torch.finfo(x.dtype).tiny).all()
    inputs = graph(perovskite(1), 6.7, dtype)
    assert_matches(subject.module(*inputs), subject.reference(*inputs), 2e-5 if tabulate else 1e-10)


def dimer(distance):
    return Atoms("OTi", positions=[(0, 0, 0), distance * np.array([2, 3, 6]) / 7])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["mp0", "multi-head"])
def test_tables_are_smooth_and_right_down_to_short_distances(name, mace):
    model = mace(name)
    subject, _ = frozen_subject(model, head=model.heads[-1], tabulate=True, elements=["O", "Ti"])

    def energy_and_force(distance, function=subject.module):
        outputs = function(*graph(dimer(distance), 7.0))
        return outputs["energies"].sum().item(), outputs["forces"][1].numpy() @ np.array([2, 3, 6]) / 7

    distances = [0.02, 0.1, 0.21, 0.3, 0.33, 0.47, 0.8, 1.0, 1.57, 2.0, 3.21]
    exact = np.abs([energy_and_force(distance, subject.reference)[1] for distance in distances])
    for i, distance in enumerate(distances):  # the round ones are knots
        force = energy_and_force(distance)[1]
        assert force == pytest.approx(energy_and_force(distance, subject.reference)[1], abs=5e-5 * exact[i:].max())
        (before, pull), (after, push) = (energy_and_force(distance + step) for step in (-1e-7, 1e-7))
        assert (before - after) / 2e-7 == pytest.approx(force, abs=1e-7 + 1e-7 * exact[i:].max())
        assert pull == pytest.approx(push, abs=1e-4 * exact[i:].max())
    assert energy_and_force(6 - 1e-9) == pytest.approx(energy_and_force(6.5), abs=1e-11)


@pytest.mark.slow
def test_tables_match_on_a_pair_at_a_tenth_of_an_angstrom(package_file, mace):
    package = equi_export.load(package_file("multi-head"))
    assert package.manifest["tables"]["pairs"] == 14  # of 15: the radii of H and Sr add up to those of O and Ti
    assert package.manifest["fallback_ops"].keys() == {"aten.exp.default"}
    source = mace_calculator(mace("multi-head"), head="second")
    for distance in (0.16, 0.1, 0.01):
        assert_matches(Calculator(package).get_forces(dimer(distance)), source.get_forces(dimer(distance)), 5e-5)


@pytest.mark.slow
def test_a_stored_package_whose_tables_end_refuses_a_shorter_edge(package_file):
    with pytest.raises(ValueError, match=r"edge of 0\.15 Å.*tables end at 0\.2 Å"):
        Calculator(package_file("short-tables")).get_forces(dimer(0.15))
