"""The property tests again, with the C++ built for AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT

pytestmark = pytest.mark.slow


def library(name):
    return Path(subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip())


def sanitized(*arguments):
    if not library("libasan.so").exists():
        pytest.skip("needs g++'s AddressSanitizer")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST")} | {
        "CXX": "g++ -fsanitize=address",
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees all it has
    }
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_generated_code_runs_clean():
    done = sanitized(
        "-m",
        "pytest",
        "-qs",
        "-m",
        "sanitized",
        "tests/kernels/test_kernels.py",
        "tests/kernels/test_tables.py",
        "tests/compiler/test_passes.py",
        "tests/compiler/test_tiles.py",
    )
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]


def test_the_sanitizer_would_see_a_read_past_a_tensor():
    code = """
import equi_export, torch
from equi_export.kernels.cpp.launch import launch
launch(equi_export.SphericalHarmonics([1]).f.m.kernel_name, [-1, -1], [torch.ones(16, 3)], [], 17, [torch.ones(17, 3)])
"""
    assert "heap-buffer-overflow" in sanitized("-c", code).stderr


def test_a_packages_shims_and_arena_run_clean():
    code = """
import os, torch
compiler = os.environ.pop("CXX")
import equi_export, torch._inductor.config  # which reads CXX now, so that Inductor's own code is not slowed down
os.environ["CXX"] = compiler
from tests.toy_potential import ToyPotential, toy_graph
package = equi_export.export(ToyPotential())
assert b"__asan_poison_memory_region" in package.path.read_bytes()
for atoms in (0, 1, 30, 31, 90, *[3] * 40, 60):  # the arena grows, shrinks and grows again
    numbers, edge_index, vectors, owned = toy_graph(atoms)
    package._run([numbers.int(), edge_index, vectors.T.contiguous().T, owned])
    if atoms > 3:
        try:
            package._run([numbers, edge_index + 1, vectors, owned])
        except RuntimeError:
            continue
        raise SystemExit("a bad index was accepted")
"""
    done = sanitized("-c", code)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.parametrize("bad_call", [0, 1], ids=["own pages", "in the region"])
def test_the_sanitizer_would_see_a_write_past_a_block_of_the_arena(tmp_path, bad_call):
    main = """
int main() {
  equi_export::Arena arena;
  size_t first, second;
  for (int call = 0; call < 2; ++call) {  // the first sizes the region
    char *block = static_cast<char*>(arena.acquire(40, &first)), *next = static_cast<char*>(arena.acquire(40, &second));
    block[call == BAD_CALL ? 40 : 39] = 1;
    arena.release(block, first), arena.release(next, second), arena.end_call();
  }
}
"""
    (tmp_path / "main.cpp").write_text((ROOT / "equi_export/aoti/arena.h").read_text() + main)
    command = ["g++", "-std=c++17", "-fsanitize=address", f"-DBAD_CALL={bad_call}", "main.cpp"]
    subprocess.run(command, cwd=tmp_path, check=True)
    assert "use-after-poison" in subprocess.run([tmp_path / "a.out"], capture_output=True, text=True).stderr
