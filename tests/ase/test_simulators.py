"""The manual's recipes for OpenMM and i-PI, against MACE's own calculator."""

import os
import subprocess
import sys
import time
from pathlib import Path

import ase.io
import numpy as np
import pytest
from ase import Atoms, units

from tests.recipes import recipe_in
from tests.support import assert_matches, structures
from tests.workloads import mace_calculator

KJ_PER_MOL = units.kJ / units.mol
ML_ATOMS = [3, 4, 5, 9, 10, 11, 12, 13, 14]


@pytest.fixture
def reference(mace, package, tmp_path, monkeypatch):
    """MACE's calculator. Its package is `model.pt2` in the working directory, as the recipes expect."""
    monkeypatch.chdir(tmp_path)
    package.save("model.pt2")
    return mace_calculator(mace("mp0"))


@pytest.fixture
def openmm():
    pytest.importorskip("openmmml")
    return pytest.importorskip("openmm")


def water_box(periodic):
    """Eight molecules, as a topology, a force field's system and ASE's atoms."""
    from openmm import app, unit

    topology, rng = app.Topology(), np.random.default_rng(0)
    chain, positions = topology.addChain(), []
    for corner in np.ndindex(2, 2, 2):
        residue = topology.addResidue("HOH", chain)
        oxygen, *hydrogens = (topology.addAtom(n, app.Element.getBySymbol(n[0]), residue) for n in ("O", "H1", "H2"))
        for hydrogen in hydrogens:
            topology.addBond(oxygen, hydrogen)
        positions += list(3.2 * np.array(corner) + [(0, 0, 0), (0.76, 0.59, 0), (-0.76, 0.59, 0)])
    atoms = Atoms("OHH" * 8, positions + rng.normal(0, 0.05, (24, 3)), pbc=periodic)
    if periodic:
        atoms.cell = [(6.6, 0, 0), (0.8, 6.5, 0), (0.4, -0.6, 6.7)]
        topology.setPeriodicBoxVectors(atoms.cell.array * unit.angstrom)
    method = app.PME if periodic else app.NoCutoff
    system = app.ForceField("tip3p.xml").createSystem(topology, method, 0.3 * unit.nanometer, rigidWater=False)
    return topology, system, atoms


def by_recipe(topology, mm_system):
    names = {"topology": topology, "mm_system": mm_system, "ml_atoms": ML_ATOMS}
    exec(recipe_in("docs/simulators.md", "OpenMM"), names)
    return names["system"], names["mixed"]


def context_of(openmm, system, atoms):
    context = openmm.Context(system, openmm.VerletIntegrator(1e-4), openmm.Platform.getPlatformByName("Reference"))
    context.setPositions(atoms.positions / 10)
    return context


def energy_and_forces(openmm, system, atoms):
    """In eV and Å."""
    state = context_of(openmm, system, atoms).getState(energy=True, forces=True)
    return [state.getPotentialEnergy()._value * KJ_PER_MOL, state.getForces(asNumpy=True)._value * KJ_PER_MOL / 10]


@pytest.mark.parametrize("periodic", [False, True])
def test_openmm_matches_on_a_whole_and_on_a_mixed_system(periodic, openmm, reference):
    from openmmml import MLPotential

    topology, mm_system, atoms = water_box(periodic)
    system, mixed = by_recipe(topology, mm_system)
    expected = [reference.get_potential_energy(atoms), reference.get_forces(atoms)]
    assert np.abs(expected[1]).max() > 0.5
    assert_matches(energy_and_forces(openmm, system, atoms), expected)

    # The force field's share is that of the same mixed system without its Python force.
    bare = MLPotential("ase").createMixedSystem(topology, mm_system, ML_ATOMS, calculator=None, mlLongRange=False)
    bare.removeForce(next(i for i, force in enumerate(bare.getForces()) if isinstance(force, openmm.PythonForce)))
    energy, forces = energy_and_forces(openmm, bare, atoms)
    forces[ML_ATOMS] += reference.get_forces(atoms[ML_ATOMS])
    energy += reference.get_potential_energy(atoms[ML_ATOMS])
    assert_matches(energy_and_forces(openmm, mixed, atoms), [energy, forces])


def test_openmm_conserves_the_energy_of_a_mixed_system(openmm, reference):
    topology, mm_system, atoms = water_box(periodic=False)
    context, history = context_of(openmm, by_recipe(topology, mm_system)[1], atoms), []
    for _ in range(15):
        state = context.getState(energy=True)
        history.append((state.getPotentialEnergy()._value, state.getKineticEnergy()._value))
        context.getIntegrator().step(10)
    assert np.ptp(history, axis=0)[0] > 50
    assert np.ptp(np.sum(history, axis=1)) < 2e-3 * np.ptp(history, axis=0)[0]


def test_openmm_systems_can_be_serialised(openmm, reference):
    topology, mm_system, atoms = water_box(periodic=True)
    for system in by_recipe(topology, mm_system):
        expected = energy_and_forces(openmm, system, atoms)  # so that the calculator has a state to save
        restored = openmm.XmlSerializer.deserialize(openmm.XmlSerializer.serialize(system))
        assert_matches(energy_and_forces(openmm, restored, atoms), expected)
        atoms.rattle(0.05)
        assert_matches(energy_and_forces(openmm, restored, atoms), energy_and_forces(openmm, system, atoms))


IPI_INPUT = """<simulation verbosity="quiet">
  <output prefix="md">
    <properties stride="1" filename="out">[potential{{electronvolt}}, virial_md{{ev/ang3}}]</properties>
    <trajectory stride="1" filename="positions" format="ase">positions</trajectory>
    <trajectory stride="1" filename="forces">forces{{ev/ang}}</trajectory>
  </output>
  <total_steps>5</total_steps>
  <ffsocket name="package" mode="unix"><address>{address}</address></ffsocket>
  <system>
    <initialize nbeads="1">
      <file mode="ase">start.extxyz</file>
      <velocities mode="thermal" units="kelvin">900</velocities>
    </initialize>
    <forces><force forcefield="package"/></forces>
    <motion mode="dynamics"><dynamics mode="nve"><timestep units="femtosecond">2</timestep></dynamics></motion>
  </system>
</simulation>"""


@pytest.mark.slow
def test_ipi_runs_md_through_ases_socket_client(reference):
    pytest.importorskip("ipi")
    start, address = structures()["triclinic"], f"equi-test-{os.getpid()}"
    start.set_cell(start.cell.standard_form()[0], scale_atoms=True)  # the only form of a cell that i-PI takes
    start.write("start.extxyz")
    Path("input.xml").write_text(IPI_INPUT.format(address=address))
    socket = Path(f"/tmp/ipi_{address}")
    with subprocess.Popen([sys.executable, Path(sys.executable).with_name("i-pi"), "input.xml"]) as server:
        try:
            while not socket.exists():
                assert server.poll() is None
                time.sleep(0.1)
            time.sleep(0.2)  # between its bind and its listen
            exec(recipe_in("docs/simulators.md", "i-PI").replace('"equi"', repr(address)), {})
            assert server.wait(60) == 0
        finally:
            server.kill()
            socket.unlink(missing_ok=True)
    frames, table = ase.io.read("md.positions_0.extxyz", ":"), np.loadtxt("md.out")
    forces = np.loadtxt([line[8:] for line in Path("md.forces_0.xyz").read_text().splitlines()[-10:]])
    assert len(frames) == 6
    assert np.abs(frames[-1].positions - start.positions).max() > 0.05
    # The tolerance is that of i-PI's constants and printed digits.
    assert_matches(table[:, 0], np.array([reference.get_potential_energy(frame) for frame in frames]), 1e-5)
    assert_matches(forces, reference.get_forces(frames[-1]), 1e-4)
    assert_matches(table[-1, 1:], -reference.get_stress(frames[-1])[[0, 1, 2, 5, 4, 3]], 1e-4)
