"""Exported MACE models against MACECalculator."""

import numpy as np
import pytest
import torch
from ase import Atoms
from ase.calculators.calculator import PropertyNotImplementedError
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

import equi_export
from equi_export.ase import Calculator
from equi_export.potentials.contract import source_outputs
from equi_export.potentials.mace import MaceAdapter
from tests.support import assert_matches, graph, properties, properties_of_outputs, run_python, structures, water
from tests.workloads import mace_calculator, perovskite

PACKAGES = {"mp0": (None, 1e-9), "cuet": (None, 1e-9), "multi-head": ("second", 5e-5)}

STOCK_LOADER = """
import sys, torch, torch._inductor.codecache
package = torch._inductor.aoti_load_package(sys.argv[1])
results = []
for inputs in torch.load(sys.argv[2]):
    try:
        results.append(package(*inputs))
    except RuntimeError:
        results.append("error")
torch.save(results, sys.argv[2])
"""


def run_with_torch_alone(path, calls, folder):
    torch.save(calls, folder / "calls.pt")
    blocked = ["equi_export", "e3nn", "cuequivariance", "cuequivariance_torch", "mace"]
    done = run_python(STOCK_LOADER, path, folder / "calls.pt", blocked=blocked)
    return torch.load(folder / "calls.pt"), done.stderr


@pytest.mark.parametrize("name", PACKAGES)
def test_matches_mace_through_the_stock_loader_and_the_calculator(name, mace, package_file, tmp_path):
    head, tolerance = PACKAGES[name]
    reference, ours = mace_calculator(mace(name), head=head), Calculator(package_file(name))
    manifest = ours.package.manifest
    cases = [*structures().values(), Atoms()]
    # The wider list adds edges past the cutoff, which must not count.
    calls = [graph(atoms, manifest["cutoff"] + 0.7, getattr(torch, manifest["dtype"])) for atoms in cases]
    (*results, empty), _ = run_with_torch_alone(package_file(name), calls, tmp_path)
    assert [tuple(y.shape) for y in empty.values()] == [(0,), (0, 3), (0, 3, 3), (0, 3)]
    assert list(empty) == ["energies", "forces", "virials", "edge_gradients"]
    assert np.abs(reference.get_forces(perovskite(1))).max() > 0.5
    for atoms, outputs in zip(cases, results):
        expected = properties(reference, atoms)
        assert_matches(properties_of_outputs(outputs, atoms), expected, tolerance)
        assert_matches(properties(ours, atoms), expected, tolerance)
        assert_matches(ours.results["energies"], reference.results["energies"], tolerance)


def test_forces_and_stress_agree_with_finite_differences(package):
    atoms = water()
    atoms.calc = Calculator(package)
    assert np.abs(atoms.get_forces()).max() > 0.1
    assert_matches(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), 1e-6)
    for name in ("thin cell", "triclinic", "slab", "outside the cell"):
        atoms = structures()[name]
        atoms.calc = Calculator(package)
        assert_matches(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-6), 1e-6)


def test_isolated_atoms_feel_exactly_no_force(package):
    both = package(*graph(structures()["far apart"], 25.0))
    alone = [package(*graph(Atoms(symbol), 6.0)) for symbol in ("O", "Ti")]
    assert_matches(both["energies"], torch.cat([outputs["energies"] for outputs in alone]))
    assert not any(
        outputs[name].any() for outputs in (both, *alone) for name in ("forces", "virials", "edge_gradients")
    )


def test_exactly_one_edge(package, mace):
    numbers, edge_index, vectors, owned = graph(Atoms("OTi", positions=[(0, 0, 0), (1.1, 0.5, -0.9)]), 6.0)
    inputs = (numbers, edge_index[:, :1], vectors[:1], owned)
    expected = source_outputs(MaceAdapter(mace("mp0"), None), mace("mp0"), *inputs)
    assert expected["forces"].abs().max() > 1e-3
    assert_matches(package(*inputs), expected)


def test_only_ghosts_give_zeros(package):
    *inputs, owned = graph(perovskite(1), 6.0)
    assert not any(y.any() for y in package(*inputs, ~owned).values())


def test_two_domains_sum_to_the_whole(package):
    *inputs, owned = graph(perovskite((2, 1, 1)), 6.0)
    left = torch.arange(len(owned)) < 4
    parts = [package(*inputs, mask) for mask in (left, ~left)]
    assert_matches({name: parts[0][name] + parts[1][name] for name in parts[0]}, package(*inputs, owned))


def awkward_calls():
    numbers, edge_index, vectors, owned = graph(perovskite(1), 6.0)
    return [
        (numbers, edge_index, vectors, owned),
        (numbers, edge_index.T.contiguous().T, vectors.T.contiguous().T, owned),
        (numbers, edge_index, vectors, torch.tensor([True]).expand(5)),
        (numbers.int(), edge_index.int(), vectors, owned),
    ]


def bad_calls():
    numbers, edge_index, vectors, owned = graph(perovskite(2), 6.0)
    spot, kept = torch.arange(edge_index.shape[1]) == 100, edge_index[0] < len(numbers) - 1
    return [
        ("edge_index", (numbers, torch.where(spot, -1, edge_index), vectors, owned)),
        ("edge_index", (numbers, torch.where(spot, len(numbers), edge_index), vectors, owned)),
        ("edge_index", (numbers[:0], edge_index, vectors, owned[:0])),
        ("edge_vectors must have shape", (numbers, edge_index, vectors[1:], owned)),
        ("edge_vectors must be float64", (numbers, edge_index, vectors.float(), owned)),
        ("edge_index must be int64", (numbers, edge_index.double(), vectors, owned)),
        ("owned must have shape", (numbers, edge_index[:, kept].contiguous(), vectors[kept], owned[1:])),
        *(
            ("atomic_numbers holds", (torch.where(numbers == 22, z, numbers), edge_index, vectors, owned))
            for z in (26, -8, 500)
        ),
    ]


def test_strides_and_int32_give_the_clean_result(package, tmp_path):
    clean, *awkward = awkward_calls()
    stock, _ = run_with_torch_alone(package.path, awkward, tmp_path)
    for inputs, stock_outputs in zip(awkward, stock):
        assert_matches([package(*inputs), stock_outputs], [package(*clean)] * 2)


def test_bad_input_is_named_by_both_loaders(package, tmp_path):
    for message, inputs in bad_calls():
        with pytest.raises((ValueError, TypeError, IndexError), match=message):
            package(*inputs)
    results, log = run_with_torch_alone(package.path, [inputs for _, inputs in bad_calls()], tmp_path)
    assert results == ["error"] * len(results)
    complaints = [line for line in log.splitlines() if line.startswith("Error: ")]
    for (message, _), complaint in zip(bad_calls(), complaints, strict=True):
        assert message in complaint


def test_a_wrong_device_and_values_that_are_not_finite_are_named(package):
    numbers, edge_index, vectors, owned = graph(water(), 6.0)
    for bad, message in [
        (vectors.to("meta"), "edge_vectors is on meta"),
        (vectors.index_fill(0, torch.tensor(2), torch.nan), "edge_vectors holds values that are not finite"),
        (vectors.index_fill(0, torch.tensor(2), torch.inf), "edge_vectors holds values that are not finite"),
        (vectors.index_fill(0, torch.tensor(2), 0), "edge_vectors holds a vector of length 0"),
    ]:
        with pytest.raises(ValueError, match=message):
            package(numbers, edge_index, bad, owned)


def test_repeated_calls_give_identical_bits(package):
    inputs = graph(perovskite(2), 6.0)
    first = package(*inputs)
    for _ in range(19):
        torch.testing.assert_close(package(*inputs), first, rtol=0, atol=0)


def test_the_kernels_are_inside(package):
    backends = package.manifest["backends"]
    assert [backend for name, backend in backends.items() if "conv_tp" in name or name.endswith("contractions.f")] == [
        "cpp"
    ] * 4


def test_the_neighbour_list_follows_the_structure(package):
    kept, atoms = Calculator(package, skin=0.6), perovskite((2, 1, 1))
    changes = [
        lambda: atoms.rattle(0.02, seed=1),
        lambda: atoms.rattle(0.3, seed=2),
        lambda: atoms.set_cell(atoms.cell * 0.99, scale_atoms=True),
        lambda: atoms.set_cell(atoms.cell * 0.85, scale_atoms=True),
        lambda: atoms.set_pbc((True, False, True)),
        lambda: atoms.set_atomic_numbers(atoms.numbers[::-1]),
        lambda: atoms.wrap(),
        lambda: atoms.pop(),
    ]
    for change in changes:
        change()
        assert_matches(properties(kept, atoms), properties_of_outputs(package(*graph(atoms, 6.0)), atoms))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("atoms", "message"),
    [
        (Atoms("Au"), "the structure holds Au"),
        (Atoms("OH", positions=[(0, 0, 0), (np.nan, 0, 0)]), r"atoms \[1\] are not finite"),
        (Atoms("OH", positions=[(1, 0, 0), (1, 0, 0)]), "same position"),
        (Atoms("O", pbc=True), "cell lacks a vector"),
    ],
)
def test_the_calculator_names_what_is_wrong(atoms, message, package_file):
    with pytest.raises(ValueError, match=message):
        Calculator(package_file("multi-head")).get_potential_energy(atoms)


def test_a_molecule_has_no_stress_and_no_atoms_have_no_energy(package):
    with pytest.raises(PropertyNotImplementedError, match="needs a cell"):
        Calculator(package).get_stress(water())
    assert Calculator(package).get_potential_energy(Atoms()) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "several heads: choose one of first, second"),
        ({"head": "third"}, "no head 'third'"),
        ({"head": "first", "elements": ["Fe"]}, "lacks Fe"),
        ({"head": "first", "elements": ["Qq"]}, "not a chemical symbol"),
    ],
)
def test_bad_heads_and_elements_are_named(options, message, mace):
    with pytest.raises(ValueError, match=message):
        equi_export.export(mace("multi-head"), **options)
