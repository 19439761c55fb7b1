"""A package in long, threaded and foreign processes."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from equi_export.ase import Calculator
from tests.support import ROOT, assert_matches, graph, run_python, structures
from tests.workloads import perovskite

pytestmark = pytest.mark.slow  # each test needs a compiled package


def test_threads_that_call_one_package_all_get_right_answers(package):
    calls = [graph(atoms, 6.0) for atoms in structures().values()]
    expected = [package(*inputs) for inputs in calls]
    with ThreadPoolExecutor(6) as pool:
        assert_matches(list(pool.map(lambda inputs: package(*inputs), calls * 10)), expected * 10)


MANY_CALLS = """
import gc, random, sys, torch, equi_export
from tests.memory import resident_bytes
from equi_export.potentials.structures import cluster
graphs = [cluster(atoms, 2.4, [8, 22], 6.0) for atoms in range(1, 60, 2)]
package = equi_export.load(sys.argv[1])
sys.addaudithook(lambda event, _: event in ("subprocess.Popen", "os.exec", "os.posix_spawn") and sys.exit("compiled"))
kept, sizes = package(*graphs[9]), []
expected = {name: y.clone() for name, y in kept.items()}
random.seed(0)
for call in range(1000):
    package(*random.choice(graphs))
    sizes.append(resident_bytes("VmRSS"))
assert max(sizes[500:]) < max(sizes[:500]) + 4e6, (max(sizes[:500]), max(sizes[500:]))
del package
gc.collect()
torch.testing.assert_close(kept, expected, rtol=0, atol=0)
"""


def test_memory_stays_flat_nothing_compiles_and_results_outlive_the_package(package):
    run_python(MANY_CALLS, package.path, env={**os.environ, "PATH": ""})


def test_a_killed_write_leaves_the_old_package_whole(package, tmp_path):
    code = """
import os, pathlib, shutil, signal, sys
from equi_export.package import archive
shutil.copyfileobj = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
archive.write_package(pathlib.Path(sys.argv[1]), {"format": 1}, pathlib.Path(sys.argv[2]))
"""
    package.save(tmp_path / "old.pt2")
    assert subprocess.run([sys.executable, "-c", code, package.path, tmp_path / "old.pt2"], cwd=ROOT).returncode == -9
    assert (tmp_path / "old.pt2").read_bytes() == package.path.read_bytes()


@pytest.mark.skipif(not shutil.which("cmake"), reason="needs CMake")
@pytest.mark.skipif(torch.version.cuda is not None, reason="a CUDA build of LibTorch needs the CUDA toolkit to link")
def test_the_cpp_example_matches_python(package_file, tmp_path):
    configure = [
        "cmake",
        "-S",
        ROOT / "examples/cpp",
        "-B",
        tmp_path,
        f"-DCMAKE_PREFIX_PATH={torch.utils.cmake_prefix_path}",
    ]
    for command in (configure, ["cmake", "--build", tmp_path]):
        subprocess.run(command, check=True)
    assert "python" not in subprocess.check_output(["ldd", tmp_path / "energy"], text=True).replace("/python", "")
    # The second has tables and a fallback op.
    for name, tolerance in (("mp0", 1e-10), ("multi-head", 2e-5)):
        for atoms in map(structures().get, ("triclinic", "outside the cell", "water")):
            rows = [*atoms.cell, *([number, *position] for number, position in zip(atoms.numbers, atoms.positions))]
            (tmp_path / "atoms.txt").write_text("\n".join(" ".join(map(str, row)) for row in rows))
            command = [tmp_path / "energy", package_file(name), tmp_path / "atoms.txt"]
            energy, *forces = subprocess.check_output(command, text=True).splitlines()
            atoms.calc = Calculator(package_file(name))
            assert_matches(
                [float(energy), np.loadtxt(forces)], [atoms.get_potential_energy(), atoms.get_forces()], tolerance
            )


def test_the_neighbour_list_outlasts_small_moves_and_strains(package):
    atoms = perovskite(2)
    atoms.calc = Calculator(package)
    for step in range(5):
        atoms.set_cell(atoms.cell * 0.998, scale_atoms=True)
        atoms.rattle(0.01, seed=step)
        assert_matches(atoms.get_forces(), package(*graph(atoms, 6.0))["forces"])
    assert atoms.calc._members[0].neighbours.builds == 1
