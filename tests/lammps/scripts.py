"""Plain input scripts for `pair_style equi_export`, and their results against an ASE calculator."""

import json
import sys

import ase.io
import numpy as np
import pytest
from ase.calculators.lammps import Prism

from equi_export import cli
from equi_export.package.archive import read_manifest, write_package
from tests.lammps.launch import PYPI_PREFIX, run_lmp, run_on_ranks, write_data
from tests.support import ROOT, assert_matches, structures
from tests.workloads import perovskite

BAR = 1 / 1.6021765e6  # in eV/Å^3, as LAMMPS has it
needs_lammps = pytest.mark.skipif(not (PYPI_PREFIX / "bin/lmp").exists(), reason="needs scripts/environment.sh lammps")

RECORD = """
compute energy all pe/atom
compute stress all stress/atom NULL virial
compute virial all pressure NULL virial
thermo_style custom step pe c_virial[*]
reset_timestep 0
dump results all custom 1 {name}.dump id type x y z fx fy fz c_energy c_stress[*]
dump_modify results sort id format float %.17g delay {steps}
run {steps}
print "$(pe:%.17g) {pressures}" file {name}.totals
undump results
uncompute energy
uncompute stress
thermo_style one
uncompute virial
"""


def build_plugin(path):
    assert cli.main(["lammps-plugin", "-o", str(path), "--lammps", str(PYPI_PREFIX)]) == 0


def without_exchanges(package, folder):
    """A copy that the pair style has to run with a shell of ghost atoms."""
    write_package(package, {**read_manifest(package), "exchanges": None}, folder / "shell.pt2")
    return folder / "shell.pt2"


def start(package, data, elements="O Ti Sr", before=""):
    return (
        f"clear\nunits metal\n{before}\nread_data {data}\npair_style equi_export\npair_coeff * * {package} {elements}\n"
    )


def record(name, steps=0):
    """Of the last step of a run."""
    return RECORD.format(name=name, steps=steps, pressures=" ".join(f"$(c_virial[{i}]:%.17g)" for i in range(1, 7)))


def run(ranks, plugin, script, folder, succeeds=True):
    (folder / "in.test").write_text(f"plugin load {plugin}\n{script}")
    done = run_lmp(ranks, "-in", "in.test", folder=folder)
    assert (done.returncode == 0) == succeeds, (done.stdout + done.stderr)[-3000:]
    return done.stdout + done.stderr


def outcomes_of(ranks, plugin, scripts, folder, options=(), through=()):
    """What library.py reports for each rank. `through` is a command that each process is started by."""
    names = [f"in.{number}" for number in range(len(scripts))]
    for name, script in zip(names, [f"plugin load {plugin}\n{scripts[0]}", *scripts[1:]]):
        (folder / name).write_text(script)
    program = [*through, sys.executable, ROOT / "tests/lammps/library.py", PYPI_PREFIX, *names, "--", *options]
    done = run_on_ranks(ranks, *program, folder=folder)
    assert done.returncode == 0, (done.stdout + done.stderr)[-3000:]
    return [json.loads((folder / f"outcome.{rank}.json").read_text()) for rank in range(ranks)]


def errors_of(ranks, plugin, scripts, folder):
    """Each script's error, or "" if it ran. Every rank has to report the same."""
    first, *others = (outcome["errors"] for outcome in outcomes_of(ranks, plugin, scripts, folder))
    assert all(errors == first for errors in others)
    return first


def assert_recorded_matches(folder, name, reference, tolerance, elements=("O", "Ti", "Sr"), extra=None):
    """`extra` is the name of a record of another pair style, which this one overlays."""
    atoms = ase.io.read(folder / f"{name}.dump", format="lammps-dump-text", specorder=elements)
    columns, totals = (
        np.loadtxt(folder / f"{name}.{kind}", skiprows=skip)
        - (np.loadtxt(folder / f"{extra}.{kind}", skiprows=skip) if extra else 0)
        for kind, skip in (("dump", 9), ("totals", 0))
    )
    energy, energies, forces, stress = (
        reference.get_property(x, atoms) for x in ("energy", "energies", "forces", "stress")
    )
    assert np.abs(forces).max() > 0.05
    voigt = [0, 1, 2, 5, 4, 3]
    summed = BAR * columns[:, 9:].sum(0)[voigt] / atoms.get_volume()
    ours = [totals[0], columns[:, 8], columns[:, 5:8], -BAR * totals[1:][voigt], summed]
    assert_matches(ours, [energy, energies, forces, stress, stress], tolerance)
    return atoms


def assert_systems_match(ranks, plugin, package, reference, tolerance, folder):
    """The long one is thinner than a cutoff, and the cluster leaves all ranks but one without atoms."""
    triclinic = structures()["triclinic"]
    triclinic.set_cell(Prism(triclinic.cell).cell, scale_atoms=True)
    cluster = perovskite((2, 1, 1))
    cluster.translate([1, 1, 1])
    cluster.cell = [80, 20, 20]
    systems = {"long": perovskite((8, 1, 1)), "triclinic": triclinic, "cluster": cluster}
    for name, atoms in systems.items():
        write_data(folder / name, atoms)
    log = run(ranks, plugin, "".join(start(package, name) + record(name) for name in systems), folder)
    assert f"on {ranks} procs" in log
    for name in systems:
        assert_recorded_matches(folder, name, reference, tolerance)
