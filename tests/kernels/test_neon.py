"""The C++ kernels as they are built for Arm, run under qemu on the calls of a potential."""

import dataclasses
import shutil
import subprocess

import numpy as np
import pytest
import torch

import equi_export
from equi_export.kernels import ops
from equi_export.kernels.cpp import compiler, launch
from equi_export.kernels.cpp.render import RUNTIME_SOURCES, read_sources, render, symbol
from equi_export.kernels.problems import problem_of
from tests.support import assert_matches, subject_of
from tests.toy_potential import ToyPotential, toy_graph

COMPILER, EMULATOR = "aarch64-linux-gnu-g++", "qemu-aarch64"
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(EMULATOR)), reason="needs g++-aarch64-linux-gnu and qemu-user"
    ),
]
# Reads the arrays that the command line names, makes one call, and writes them back.
MAIN = """
#include <fstream>
#include <iterator>
static_assert(equi_export::VECTOR_BYTES == 16 && __ARM_NEON);
using namespace equi_export;
int32_t in_turn(int64_t begin, int64_t end, int64_t, Task task, void* context) { return task(begin, end, context), 0; }
int main(int count, char** words) {
  std::vector<std::vector<char>> files;
  std::vector<void*> data;
  for (int i = 1; i < count; ++i) {
    std::ifstream file(words[i], std::ios::binary);
    data.push_back(files.emplace_back(std::istreambuf_iterator<char>(file), std::istreambuf_iterator<char>()).data());
  }
  const int64_t* numbers = static_cast<int64_t*>(data[0]);
  const Threads threads{2, in_turn};
  CALL;
  for (int i = 1; i < count; ++i)
    std::ofstream(words[i], std::ios::binary).write(files[i - 1].data(), files[i - 1].size());
}
"""


@pytest.mark.parametrize(("dtype", "channels", "tabulate"), [(torch.float32, 16, True), (torch.float64, 5, False)])
def test_a_potential_matches_on_neon(dtype, channels, tabulate, tmp_path, monkeypatch):
    def compile_for_arm(*arguments, source):
        subprocess.run([COMPILER, *compiler._FLAGS, *arguments, "-x", "c++", "-"], input=source.encode(), check=True)

    def on_arm(source, call, numbers, tensors, outputs):
        program = source + MAIN.replace("CALL", call)
        compile_for_arm("-static", "-o", tmp_path / "program", tmp_path / "runtime.o", source=program)
        paths = [tmp_path / f"array{i}" for i in range(len(tensors) + 1)]
        for path, x in zip(paths, [torch.tensor(numbers), *tensors]):
            x.detach().numpy().tofile(path)
        subprocess.run([EMULATOR, tmp_path / "program", *paths], check=True)
        for path, y in zip(paths[-outputs:], tensors[-outputs:]):
            y.copy_(torch.from_numpy(np.fromfile(path, y.numpy().dtype)).view(y.shape))
        calls.append(call)

    def run_kernel(name, addressing, inputs, indices, rows, outputs):
        problem, operands = problem_of(name, addressing, dtype), [*inputs, *outputs]
        arguments = f"numbers[0], &data[{1 + len(indices)}], numbers + 1, (const int64_t**)&data[1], threads"
        call = f"launch({symbol(problem)}, {{{arguments}}})"
        on_arm(
            "#include <vector>\n" + render(problem), call, [rows, *map(len, operands)], indices + operands, len(outputs)
        )

    def run_product(x, classes, weights, plan, output):
        arguments = "numbers[0], numbers[1], data[1], (int64_t*)data[2], data[3], (int64_t*)data[4], data[5], threads"
        source = "#include <vector>\n" + read_sources("kernel.h", "lanes.h")
        on_arm(
            source,
            f"multiply_blocks({{{arguments}}})",
            [x.element_size(), len(x)],
            [x, classes, weights, plan, output],
            1,
        )

    calls = []
    compile_for_arm("-c", "-o", tmp_path / "runtime.o", source=read_sources(*RUNTIME_SOURCES))
    subject = subject_of(ToyPotential(channels).to(dtype), tabulate=tabulate)
    inputs = subject.placed(toy_graph(30))
    with equi_export.backend("cpp"), torch.no_grad():
        module, _ = dataclasses.replace(subject, target=subject.target._replace(vector_bytes=16)).frozen()
        monkeypatch.setattr(ops, "launch", run_kernel)
        monkeypatch.setattr(launch, "multiply_blocks", run_product)
        outputs = module(*inputs)
    assert {call.partition("(")[0] for call in calls} == {"launch", "multiply_blocks"}
    assert_matches(outputs, subject.reference(*inputs), 2e-5 if tabulate else 1e-10)
