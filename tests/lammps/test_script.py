"""The pair style gives the model's own energy whatever else a script says, or stops with the cause."""

import re

import numpy as np
import pytest
from ase import Atoms, units
from ase.data import atomic_masses

from equi_export.lammps.masses import MASSES
from tests.lammps.launch import write_data
from tests.lammps.scripts import assert_recorded_matches, errors_of, needs_lammps, record, run, start
from tests.support import water
from tests.workloads import mace_calculator, perovskite

pytestmark = [needs_lammps, pytest.mark.slow]


@pytest.fixture(scope="module")
def reference(mace):
    return mace_calculator(mace("three layers"))


@pytest.fixture
def crystal(three_layers, tmp_path):
    """The start of a script for 40 atoms of SrTiO3."""
    write_data(tmp_path / "crystal", perovskite(2))
    return start(three_layers, "crystal")


def waters():
    atoms = Atoms(cell=[6.4, 6.6, 6.8], pbc=True)
    for number, corner in enumerate(np.ndindex(2, 2, 2)):
        molecule = water()
        molecule.rotate(50 * number, (1, 2, 3))
        molecule.translate(1.6 + 3.2 * np.array(corner))
        atoms += molecule
    return atoms


@pytest.fixture
def bonded(three_layers, tmp_path):
    """The start of a script for eight molecules of water, with their bonds. Type 1 is O."""
    atoms = waters()
    lines = ["", "24 atoms", "16 bonds", "2 atom types", "1 bond types"]
    lines += [f"0 {length} {axis}lo {axis}hi" for axis, length in zip("xyz", atoms.cell.lengths())]
    lines += ["\nMasses\n", "1 15.999", "2 1.008", "\nAtoms # full\n"]
    lines += [f"{i + 1} {i // 3 + 1} {1 + (i % 3 > 0)} 0 {x} {y} {z}" for i, (x, y, z) in enumerate(atoms.positions)]
    lines += ["\nBonds\n", *(f"{k + 1} 1 {k // 2 * 3 + 1} {k // 2 * 3 + 2 + k % 2}" for k in range(16))]
    (tmp_path / "water").write_text("\n".join(lines) + "\n")
    return start(three_layers, "water", "O H", before="atom_style full") + "bond_style zero\nbond_coeff *\n"


def test_bonded_atoms_see_each_other_and_other_styles_keep_their_exclusions(
    plugin, three_layers, bonded, reference, tmp_path
):
    stages = {
        "default": "",
        "amber": "special_bonds amber",
        "deleted": "group first molecule 1\ndelete_bonds first bond 1 remove special",
        "rigid": "neigh_modify exclude molecule/intra all",
    }
    script = bonded + "".join(f"{text}\n{record(name)}" for name, text in stages.items())
    script += f"""{bonded}pair_style hybrid/overlay equi_export soft 3\npair_coeff * * soft 1
pair_coeff * * equi_export {three_layers} O H\n{record("overlaid")}
pair_style soft 3\npair_coeff * * 1\n{record("soft")}special_bonds lj 1 1 1\n{record("soft-with-bonded")}"""
    run(2, plugin, script, tmp_path)
    for name in stages:
        assert_recorded_matches(tmp_path, name, reference, 1e-8, ("O", "H"))
    assert_recorded_matches(tmp_path, "overlaid", reference, 1e-8, ("O", "H"), extra="soft")
    assert np.loadtxt(tmp_path / "soft-with-bonded.totals")[0] > np.loadtxt(tmp_path / "soft.totals")[0] + 10


def test_a_frozen_substrate_and_other_settings_of_the_lists_change_nothing(plugin, crystal, reference, tmp_path):
    stages = {
        "frozen": "group fixed id 1:20\nneigh_modify exclude group fixed fixed",
        "type": "neigh_modify exclude none exclude type 1 1",
        "modified": "neigh_modify exclude none\npair_modify shift yes nofdotr\ncomm_modify cutoff 1",
        "multi": "neighbor 1 multi\ncomm_modify mode multi",
        "respa": "run_style respa 2 2\nfix 1 all nve",
    }
    script = crystal + "".join(f"{text}\n{record(name, steps=2)}" for name, text in stages.items())
    log = run(2, plugin, script, tmp_path)
    for name in stages:
        assert_recorded_matches(tmp_path, name, reference, 1e-8)
    assert log.count("`neigh_modify exclude` applies to other styles alone") == 2


def test_no_neighbour_is_missed_when_a_script_puts_off_rebuilding(plugin, crystal, reference, tmp_path):
    settings = {"once": "once yes", "delay": "delay 50", "every": "every 50 check no"}
    drift = "neighbor 0.2 bin\ngroup oxygen type 1\nfix 1 oxygen move linear 170 110 70\n"
    script = "".join(f"{crystal}{drift}neigh_modify {text}\n{record(name, steps=8)}" for name, text in settings.items())
    log = run(1, plugin, script, tmp_path)
    for name in settings:
        assert_recorded_matches(tmp_path, name, reference, 1e-8)
    assert log.count("uses `neigh_modify every 1 delay 0 once no`") == 3


def test_a_threaded_style_beside_the_model_keeps_its_threads(plugin, three_layers, crystal, reference, tmp_path):
    script = f"""package omp 2\nunits metal\nread_data crystal\npair_style hybrid/overlay equi_export soft/omp 4
pair_coeff * * soft/omp 1\npair_coeff * * equi_export {three_layers} O Ti Sr\n{record("overlaid")}
{crystal}pair_style soft 4\npair_coeff * * 1\n{record("soft")}"""
    run(1, plugin, script, tmp_path)
    assert_recorded_matches(tmp_path, "overlaid", reference, 1e-8, extra="soft")


def test_a_cluster_matches_when_an_atom_has_flown_far_away(plugin, three_layers, reference, tmp_path):
    atoms = perovskite(2) + Atoms("O", [(900, 800, 700)])
    atoms.translate([1, 1, 1])
    atoms.cell = [1000] * 3
    write_data(tmp_path / "data", atoms)
    script = start(three_layers, "data") + "neighbor 2 nsq\natom_modify sort 0 0\n"
    run(1, plugin, script + record("far"), tmp_path)
    assert_recorded_matches(tmp_path, "far", reference, 1e-8)


def test_gcmc_fills_a_box_as_an_ideal_gas_would(plugin, three_layers, reference, tmp_path):
    kelvin, side, expected = 2000, 500, 20
    lone = reference.get_potential_energy(Atoms("O"))
    assert abs(lone) > 3 * units.kB * kelvin
    wavelength = 1e10 * units._hplanck / np.sqrt(2 * np.pi * 15.999 * units._amu * units._k * kelvin)
    mu = lone + units.kB * kelvin * np.log(expected * (wavelength / side) ** 3)
    script = f"""units metal\nregion box block 0 {side} 0 {side} 0 {side}\ncreate_box 1 box\nmass 1 15.999
create_atoms 1 random {expected} 1 NULL\npair_style equi_export\npair_coeff * * {three_layers} O
neighbor 2 nsq\natom_modify sort 0 0\ngroup gas type 1\nfix 1 gas gcmc 1 50 0 1 7 {kelvin} {mu} 0
fix 2 all print 1 "$(atoms)" file counts screen no\nrun 120\n"""
    run(1, plugin, script, tmp_path)
    # The count has a spread of 4.5, and 6,000 trials hold about 40 independent ones: this is three standard errors.
    assert np.loadtxt(tmp_path / "counts").mean() == pytest.approx(expected, abs=2.1)


def trial(setup, fix, outcome, energy):
    """Prints the outcome of a move with mu 5% below `energy` and 5% above, at a temperature too low to blur that."""
    kelvin = abs(energy) / 600 / units.kB  # any lower, and LAMMPS's exp(mu / kT) would overflow
    fixes = (fix.format(kelvin=kelvin, mu=energy + excess * abs(energy)) for excess in (-0.05, 0.05))
    return "".join(f'{setup}\nfix 1 tried {one}\nrun 1\nprint "outcome $({outcome})"\n' for one in fixes)


def test_trial_moves_see_the_models_own_differences(plugin, crystal, reference, tmp_path):
    whole, swapped = perovskite(2), perovskite(2)
    first = list(whole.numbers).index(22)
    swapped.numbers[first] = 8
    added = whole + Atoms("O", [(1, 1.1, 0.2)])
    vacancy, swap, insertion = (
        reference.get_potential_energy(atoms) - reference.get_potential_energy(whole)
        for atoms in (whole[np.arange(40) != first], swapped, added)
    )
    setup = f"{crystal}group tried id {first + 1}"
    script = trial(setup, "gcmc 1 6 0 2 7 {kelvin} {mu} 0 max 0", "atoms", -vacancy)
    script += trial(setup, "atom/swap 1 1 7 {kelvin} semi-grand yes types 1 2 mu {mu} 0", "f_1[2]", swap)
    script += f"""{crystal}region spot block 1 1.0000001 1.1 1.1000001 0.2 0.2000001
fix 1 all widom 1 1 1 7 5000 region spot\nrun 1\nprint "outcome $(f_1[1])"\n"""
    found = [float(x) for x in re.findall(r"^outcome (\S+)", run(2, plugin, script, tmp_path), re.MULTILINE)]
    assert found == pytest.approx([39, 40, 0, 1, insertion], rel=1e-5)


def test_a_trial_deletion_takes_a_whole_molecule_out(plugin, bonded, reference, tmp_path):
    (tmp_path / "template").write_text("\n3 atoms\n\nCoords\n\n1 0 0 0\n2 1 0 0\n3 0 1 0\n\nTypes\n\n1 1\n2 2\n3 2\n")
    binding = reference.get_potential_energy(waters()) - reference.get_potential_energy(waters()[3:])
    setup = f"{bonded}molecule water template\ngroup tried molecule 1"
    log = run(1, plugin, trial(setup, "gcmc 1 6 0 0 7 {kelvin} {mu} 0 mol water max 0", "atoms", binding), tmp_path)
    assert re.findall(r"^outcome (\S+)", log, re.MULTILINE) == ["21", "24"]


def test_what_a_many_body_model_cannot_do_stops_with_the_cause(plugin, three_layers, crystal, bonded, tmp_path):
    halves = "group low id 1:20\ngroup high id 21:40\n"
    first = start(three_layers, "crystal", before="atom_modify first low") + halves
    hybrid = f"{crystal}pair_style hybrid equi_export zero 3\npair_coeff * * equi_export {three_layers} O Ti "
    flux = "compute k all ke/atom\ncompute p all pe/atom\ncompute s all {} NULL virial\ncompute j all heat/flux k p s"
    scripts = {
        "cannot obey `neigh_modify exclude group low high`": crystal + halves + "neigh_modify exclude group low high",
        "cannot obey `neigh_modify exclude group low all`": crystal + halves + "neigh_modify exclude group low all",
        "cannot obey `neigh_modify exclude type 1 2`": crystal + "neigh_modify exclude type 1 2",
        "cannot obey `neigh_modify exclude molecule/inter all`": bonded + "neigh_modify exclude molecule/inter all",
        "`neigh_modify include` follows only a group": first + "neigh_modify include low",
        "`comm_modify group` sends only some": first + "comm_modify group low",
        "`comm_modify reduce/multi` sends": crystal + "neighbor 1 multi\ncomm_modify mode multi reduce/multi",
        "a later pair_coeff took 1 3 away": hybrid + "Sr\npair_coeff 1 3 zero",
        "cannot serve a tally compute": crystal + "compute t all pe/tally all",
        "does not support compute group/group": crystal + "compute t all group/group all",
        "does not support rRESPA inner": crystal + "run_style respa 2 2 inner 1 3 4 outer 2",
        # An exclusion is no fault where it concerns the types of another style.
        "^$": hybrid + "NULL\npair_coeff * 3 zero\ngroup sr type 3\nneigh_modify exclude type 1 3 exclude group sr all",
        "needs centroid/stress/atom in `compute heat/flux`": crystal + flux.format("stress/atom"),
        "centroid/stress/atom` with this package.*--heat-flux": crystal + flux.format("centroid/stress/atom"),
    }
    errors = errors_of(2, plugin, [f"{script}\nrun 0" for script in scripts.values()], tmp_path)
    assert [(cause, error) for cause, error in zip(scripts, errors) if not re.search(cause, error)] == []


def test_elements_in_another_order_than_the_masses_are_refused_and_isotopes_run(
    plugin, three_layers, crystal, bonded, tmp_path
):
    wrong = [
        bonded.replace(" O H", " H O"),
        bonded + "mass 1 1\nmass 2 16",
        start(three_layers, "crystal", "Sr O Ti"),
        start(three_layers, "crystal", "O Sr Ti"),
    ]
    right = [
        bonded + "mass 1 17.999\nmass 2 2.014",
        bonded + "mass * 1",
        start(three_layers, "crystal", "O C H") + "mass 1 11.967\nmass 2 12.011\nmass 3 3.024",  # H takes mass from O
    ]
    errors = errors_of(1, plugin, [f"{script}\nrun 0" for script in wrong + right], tmp_path)
    assert "Type 1 is named H, and its mass of 15.999 fits O. Type 2 is named O" in errors[0]
    assert all("in another order than the masses" in error for error in errors[: len(wrong)])
    assert errors[len(wrong) :] == [""] * len(right)
    assert np.abs(MASSES - atomic_masses)[1:].max() < 0.0051
