"""The pair style's heat flux, against finite differences of MACECalculator's atomic energies, and its `units real`."""

import numpy as np
import pytest
from ase import units

from equi_export.ase import Calculator
from tests.flux_support import assert_lammps_has_the_flux, exact_fluxes, flux_systems
from tests.lammps.launch import write_data
from tests.lammps.scripts import needs_lammps, record, run, start, without_exchanges
from tests.support import assert_matches, snippets
from tests.workloads import mace_calculator

pytestmark = [needs_lammps, pytest.mark.slow]
COMPUTES = snippets("docs/heat-flux.md", "lammps")


@pytest.fixture(scope="module")
def expected(mace):
    reference = mace_calculator(mace("three layers"))
    return exact_fluxes(lambda atoms: reference.get_property("energies", atoms), 18)


@pytest.mark.parametrize("ranks", [1, 2])
def test_three_layers_have_the_exact_flux(ranks, plugin, flux_package, expected, tmp_path):
    assert_lammps_has_the_flux(ranks, plugin, flux_package, expected, tmp_path)


def test_a_shell_of_ghosts_gives_the_same_flux(plugin, flux_package, expected, tmp_path):
    assert_lammps_has_the_flux(2, plugin, without_exchanges(flux_package, tmp_path), expected, tmp_path)


def test_steps_with_and_without_the_flux_make_one_trajectory_also_in_a_hybrid(plugin, flux_package, tmp_path):
    write_data(tmp_path / "box", atoms := flux_systems()["box"])
    hybrid = f"pair_style hybrid/overlay equi_export zero 3\npair_coeff * * equi_export {flux_package} O Ti Sr\n"
    sampling = f"pair_coeff * * zero\n{COMPUTES}fix log all ave/time 3 1 3 c_j[*] file flux format ' %.17g'\n"
    steps = "fix nve all nve\nrun 6\nwrite_dump all custom {} id x y z vx vy vz modify sort id format float %.17g\n"
    setup = start(flux_package, "box")
    run(2, plugin, setup + steps.format("plain") + setup + hybrid + sampling + steps.format("sampled"), tmp_path)
    plain, sampled = (np.loadtxt(tmp_path / name, skiprows=9)[:, 1:] for name in ("plain", "sampled"))
    assert_matches(sampled, plain, 1e-10)
    atoms.positions = sampled[:, :3]
    atoms.set_velocities(sampled[:, 3:] / (1000 * units.fs))
    last = np.loadtxt(tmp_path / "flux")[-1, 1:4] / (1000 * units.fs)
    assert_matches(last, Calculator(flux_package).get_property("heat_flux", atoms), 1e-6)


def test_units_real_gives_the_same_physics_as_units_metal(plugin, flux_package, expected, tmp_path):
    write_data(tmp_path / "box", flux_systems()["box"])
    metal = start(flux_package, "box")
    run(2, plugin, metal + record("metal") + metal.replace("units metal", "units real") + record("real"), tmp_path)
    kcal_per_mol, atmosphere = units.kcal / units.mol, 1.01325
    for kind, skipped, energies in (("dump", 9, slice(5, 9)), ("totals", 0, slice(0, 1))):
        in_metal, in_real = (np.loadtxt(tmp_path / f"{name}.{kind}", skiprows=skipped) for name in ("metal", "real"))
        assert_matches(in_real[..., energies] * kcal_per_mol, in_metal[..., energies], 1e-7)
        assert_matches(in_real[..., -6:] * atmosphere, in_metal[..., -6:], 1e-6)
    assert_lammps_has_the_flux(2, plugin, flux_package, expected, tmp_path, "real")
