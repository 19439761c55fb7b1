"""The calculator inside a user's program: with forked workers, too little memory, and values from a config file."""

import numpy as np
import pytest
from mace.calculators import MACECalculator

import equi_export
from equi_export.ase import Calculator
from tests.support import assert_matches, run_python, water
from tests.workloads import perovskite

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    "flag", ["dispersion", "tabulate", "compute_atomic_stresses", "compute_stress", "progress", "enable_cueq"]
)
def test_a_flag_that_is_no_bool_is_refused(flag, package):
    with pytest.raises(TypeError, match=f"{flag} must be True or False, got 'False'"):
        Calculator(package, **{flag: "False"})
    Calculator(package, **{flag: np.bool_(flag == "tabulate")})


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"skin": True}, "skin must be a distance"),
        ({"dispersion": True, "dispersion_cutoff": "9"}, "dispersion_cutoff must be a distance"),
        ({"elements": "CO"}, "elements must be a list"),
        ({"outputs": "descriptors"}, "outputs must be a list"),
        ({"head": "Default", "modal": "mpa"}, "modal is another name for head"),
        ({"dispersion": True, "damping": "zero", "dispersion_damping": "bj"}, "another name for dispersion_damping"),
        ({"modal": "mpa"}, "exported with head='Default'"),
    ],
)
def test_no_other_argument_is_taken_for_what_it_is_not(keywords, message, package):
    with pytest.raises((TypeError, ValueError), match=message):
        Calculator(package, **keywords)


def test_ases_get_properties_works(package):
    atoms = perovskite(1)
    atoms.calc = Calculator(package, compute_atomic_stresses=True)
    found = atoms.get_properties(["forces", "stresses"])
    assert_matches([found["forces"], found["stresses"]], [atoms.get_forces(), atoms.get_stresses()])


def test_it_has_the_attributes_of_maces_calculator(package_file, mace, float64):
    ours = Calculator([package_file("mp0")] * 2, modal="Default")
    theirs = MACECalculator(models=[mace("mp0")] * 2, default_dtype="float64")
    for name in ("r_max", "head", "available_heads", "num_models"):
        assert getattr(ours, name) == getattr(theirs, name), name
    tables = [(one.zs, len(one), one.z_to_index(8), one.index_to_z(3)) for one in (ours.z_table, theirs.z_table)]
    assert tables[0] == tables[1]
    assert ours.get_potential_energy(water()) == pytest.approx(theirs.get_potential_energy(water()), abs=1e-9)


def test_it_names_all_heads_of_a_model_that_has_several(package_file, mace):
    ours = Calculator(package_file("multi-head"))
    assert (ours.head, ours.available_heads) == ("second", list(mace("multi-head").heads))


def test_export_takes_no_text_for_a_flag(mace):
    with pytest.raises(TypeError, match="tabulate must be True or False"):
        equi_export.export(mace("mp0"), tabulate="False")


IN_A_POOL = """
import multiprocessing, numpy, torch
from tests.workloads import perovskite
from equi_export.ase import Calculator

torch.set_num_threads(2)
calculator = Calculator(sys.argv[1])

def work(seed):
    return calculator.get_forces(perovskite(4 if seed else 1, seed)), torch.get_num_threads()

for _ in range(2):  # before and after the parent has computed
    with multiprocessing.get_context("fork").Pool(2) as pool:
        results = pool.map_async(work, range(2)).get(timeout=60)
    for seed, (forces, threads) in enumerate(results):
        assert numpy.allclose(forces, work(seed)[0], rtol=0, atol=1e-10) and threads == torch.get_num_threads() == 2
"""


def test_a_calculator_with_two_threads_works_in_forked_workers(package):
    run_python(IN_A_POOL, package.path)


WITH_LITTLE_MEMORY = """
import numpy, resource, torch
from tests.memory import resident_bytes
from tests.workloads import perovskite
from equi_export.ase import Calculator

torch.set_num_threads(1)
calculator, small, large = Calculator(sys.argv[1]), perovskite(1), perovskite(17)
forces = calculator.get_forces(small)
for room in (20e6, 300e6):  # the neighbour list fails first, then an allocation inside the package
    resource.setrlimit(resource.RLIMIT_AS, (int(resident_bytes("VmSize") + room), -1))
    try:
        calculator.get_forces(large)
    except MemoryError as error:
        print(error)
    resource.setrlimit(resource.RLIMIT_AS, (-1, -1))
    assert numpy.allclose(calculator.get_forces(small), forces, rtol=0, atol=1e-12)
"""


def test_too_little_memory_is_a_memory_error_that_says_what_to_do(package):
    lines = run_python(WITH_LITTLE_MEMORY, package.path).stdout.splitlines()
    assert len(lines) == 2
    assert all("24,565 atoms" in line and "tabulate=True" in line for line in lines)
