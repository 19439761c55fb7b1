"""Graphs on which AOTInductor is known to fail, or to go wrong in silence, in models that also hold drop-ins."""

import re
import shutil
import subprocess
import zipfile
from pathlib import Path

import cuequivariance as cue
import pytest
import sympy
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._higher_order_ops import while_loop
from torch.export import Dim

import equi_export
from equi_export.compiler.inductor.assumptions import margin
from equi_export.compiler.inductor.fallback import resolve_ops
from tests.support import assert_matches, irreps, run_python

pytestmark = pytest.mark.slow

HOSTILE = 'a)"); system("false"); R"(\\ é\n*/'


class WithLayers(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.harmonics = equi_export.SphericalHarmonics([0, 1])
        self.linear = equi_export.Linear(irreps("0e+1o"), irreps("2x0e+1o"), layout=cue.ir_mul)
        self.register_buffer("buffer", torch.tensor(0.5))
        self.parameter = torch.nn.Parameter(torch.tensor(-1.5))
        self.attribute = torch.tensor(3.0)

    def scalars(self, y):
        scalars = (self.buffer, self.parameter, self.attribute, torch.tensor(0.25))
        return sum(y * one.view(1, 1) + one.unsqueeze(0).expand(y.shape[1]) for one in scalars)


class ControlFlow(WithLayers):
    def forward(self, x, steps):
        y = self.scalars(self.linear(self.harmonics(x)))
        positive = (x.sum() > 0).item()
        branch = torch.cond(
            positive,
            lambda x: self.harmonics(x) * self.buffer.view(1, 1),
            lambda x: self.harmonics(-x) + self.parameter,
            (x,),
        )

        table = x.sum() * torch.arange(5.0)
        matrix = self.linear(table[:, None] * torch.arange(4.0))

        def body(i, total):
            step = i.item()
            torch._check(step >= 0)
            torch._check(step < 5)
            return i + 1, total + self.harmonics(x) * (step + 1) * self.buffer + table[step] + matrix[step][1:]

        count, total = while_loop(lambda i, _: i < steps, body, (torch.tensor(0), torch.zeros_like(branch)))
        (fixed,) = while_loop(lambda i: i.item() < 3, lambda i: (i + 1,), (torch.tensor(0),))
        return {
            "y": y,
            "branch": branch,
            "positive": positive,
            "any": (x > 5).any().item(),
            "total": total * count.item(),
            "count": count.item(),
            "fixed": fixed.item(),
            HOSTILE: 7,
        }


@pytest.fixture(scope="module")
def control_flow():
    model = ControlFlow()
    return model, equi_export.export(model, (torch.rand(6, 3), torch.tensor(2)))


@pytest.mark.parametrize(("shift", "steps", "rows"), [(9.0, 4, 3), (-9.0, 0, 20), (-1.0, 1, 1)])
def test_scalars_branches_and_loops_from_one_package(control_flow, shift, steps, rows):
    model, package = control_flow
    inputs = (torch.rand(rows, 3) + shift, torch.tensor(steps))
    actual = package(*inputs)
    with torch.no_grad():
        expected = model(*inputs)
    assert actual["positive"] is actual["any"] is (shift > 0)
    assert [(type(actual[name]), actual[name]) for name in ("count", "fixed", HOSTILE)] == [
        (int, n) for n in (steps, 3, 7)
    ]
    assert_matches(*([outputs[name] for name in ("y", "branch", "total")] for outputs in (actual, expected)))


class RowsInALoop(WithLayers):
    def forward(self, x):
        y = self.linear(self.harmonics(x))

        def body(i, total):
            row = i.item()
            torch._check(row >= 0)
            torch._check(row < y.shape[0])
            return i + 1, total + y[row]

        return while_loop(lambda i, _: i < y.shape[0], body, (torch.tensor(0), y.new_zeros(5)))[1]


def test_a_loop_over_the_rows_of_a_matrix_matches_also_in_cpp(tmp_path):
    model, x = RowsInALoop(), torch.randn(9, 3)
    package, expected = equi_export.export(model, torch.randn(6, 3)), model.linear(model.harmonics(x)).sum(0)
    assert_matches(package(x), expected)
    (tmp_path / "main.cpp").write_text(RUN_FROM_CPP)
    root = Path(torch.__file__).parent
    flags = [f"-I{root}/include", f"-L{root}/lib", f"-Wl,-rpath,{root}/lib", "-Wl,--no-as-needed"]
    flags += ["-ltorch", "-ltorch_cpu", "-lc10"]  # a package of torch 2.11 needs libtorch, which main.cpp does not
    subprocess.run(["g++", "-std=c++20", tmp_path / "main.cpp", "-o", tmp_path / "main", *flags], check=True)
    printed = subprocess.check_output([tmp_path / "main", package.path, *map(str, x.flatten().tolist())], text=True)
    assert_matches(torch.tensor(list(map(float, printed.split()))), expected)


RUN_FROM_CPP = r"""
#include <ATen/ops/empty.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <cstdio>
int main(int count, char** words) {
  const at::Tensor x = at::empty({(count - 2) / 3, 3});
  for (int i = 2; i < count; ++i) x.data_ptr<float>()[i - 2] = std::atof(words[i]);
  const at::Tensor y = torch::inductor::AOTIModelPackageLoader(words[1]).run({x})[0];
  for (int i = 0; i < y.numel(); ++i) std::printf("%.9g\n", y.data_ptr<float>()[i]);
}
"""


class NoInputs(WithLayers):
    def forward(self):
        return self.scalars(self.linear(self.harmonics(torch.eye(3, device=self.buffer.device))))


def test_a_model_with_no_inputs():
    model = NoInputs()
    package = equi_export.export(model)
    assert (package.manifest["device"], package.manifest["inputs"]) == ("cpu", [])
    first = package()
    assert_matches(first, model())
    first.zero_()
    assert_matches(package(), model())
    with pytest.raises(ValueError, match="not meta"):
        equi_export.export(NoInputs().to("meta"))


class Division(WithLayers):
    def forward(self, x, numbers, divisors):
        y, rows = self.harmonics(x), x.shape[0]
        sizes = [(rows - 9) // 4, (rows - 9) % 4, -rows // 3, -rows % 3, rows // -2, rows % -5, (3 - rows) % (rows + 2)]
        whole = [numbers // divisors, numbers % divisors, numbers // -3, numbers % -3, numbers % (rows + 1)]
        positions = torch.arange(rows) - 4
        whole += [numbers // (rows + 1), positions // 3, positions % 3, positions // -2, positions % -2]
        return [y * size for size in sizes], sizes, whole


def division_inputs(rows):
    divisors = torch.randint(1, 5, (rows,)) * (2 * torch.randint(2, (rows,)) - 1)
    return torch.randn(rows, 3), torch.randint(-20, 20, (rows,)) * (2**40 + 1), divisors


def assert_divides_as_python_does(package, model):
    for rows in (1, 2, 7, 8, 9, 10, 50):
        inputs = division_inputs(rows)
        (ours, *our_whole), (theirs, *their_whole) = package(*inputs), model(*inputs)
        assert_matches(ours, theirs)
        torch.testing.assert_close(our_whole, their_whole, rtol=0, atol=0)


def test_floor_division_and_remainder_on_a_package_for_a_mixed_cluster(tmp_path):
    model = Division()
    package = equi_export.export(model, division_inputs(12), cpu_arch="x86-64-v2")
    assert_divides_as_python_does(package, model)
    assert package.manifest["fallback_ops"] == {}
    assert "avx" not in package.manifest["cpu_features"]
    with zipfile.ZipFile(package.path) as archive:
        [library] = (archive.extract(name, tmp_path) for name in archive.namelist() if name.endswith(".so"))
    code = subprocess.run([shutil.which("objdump"), "-d", library], capture_output=True, text=True, check=True).stdout
    assert "%xmm" in code
    assert not re.search(r"%[yz]mm|\tvfmadd", code)


class Fallbacks(Division):
    def forward(self, x, numbers, divisors):
        scaled, *rest = super().forward(x, numbers, divisors)
        return [*scaled, torch.nn.functional.selu(x), torch.nn.functional.silu(x)], *rest


def test_fallback_ops_run_in_libtorch(tmp_path):
    model, ops = Fallbacks(), [torch.ops.aten.floor_divide, "selu", "aten::silu", "aten.tan.default"]
    with pytest.warns(UserWarning, match=r"aten\.tan\.default, which the model's graph does not call"):
        package = equi_export.export(model, division_inputs(12), fallback_ops=ops, cpu_arch="x86-64-v3")
    assert package.manifest["fallback_ops"] == {
        "aten.floor_divide.default": 5,
        "aten.selu.default": 1,
        "aten.silu.default": 1,
    }
    assert package.manifest["cpu_arch"] == "x86-64-v3"
    assert not any(name.startswith("avx512") for name in package.manifest["cpu_features"])
    assert_divides_as_python_does(package, model)
    torch.save(division_inputs(9), tmp_path / "inputs.pt")
    code = """
import sys, torch, torch._inductor.codecache
package, inputs = torch._inductor.aoti_load_package(sys.argv[1]), torch.load(sys.argv[2])
with torch.profiler.profile() as profile:
    package(*inputs)
names = [event.name for event in profile.events()]
assert [names.count(f"aten::{op}") for op in ("floor_divide", "selu", "silu")] == [5, 1, 1], names
"""
    run_python(code, package.path, tmp_path / "inputs.pt", blocked=["equi_export"])


class Sized(torch.nn.Module):
    def forward(self, values, image):
        return *values.sort(), values.sum(), torch.nn.functional.adaptive_avg_pool2d(image, 3)


def test_what_inductor_assumes_of_a_size_is_lifted_or_checked(capfd):
    """It bounds a sort, tunes a sum and fixes the pooled axes, all by the example."""
    axes = [{0: Dim.DYNAMIC}, {1: Dim.DYNAMIC}]
    with pytest.warns(UserWarning, match=r"sizes with Eq\(n1, 7\).*fallback_ops"):
        package = equi_export.export(Sized(), (torch.rand(9), torch.rand(1, 7, 7)), dynamic_shapes=axes)
    assert package.manifest["size_limits"] == ["Eq(n1, 7)"]
    inputs = (torch.randperm(40_000).float(), torch.rand(1, 7, 7))
    assert_matches(package(*inputs), Sized()(*inputs), 2e-5)
    with pytest.raises(RuntimeError):
        package(torch.rand(9), torch.rand(1, 11, 7))
    assert re.search(r"takes only sizes with Eq\(n1, 7\)|must have shape", capfd.readouterr().err)


@given(st.integers(2, 9), st.integers(2, 9))
def test_a_margin_is_negative_just_where_its_condition_fails(first, second):
    a, b = sympy.symbols("a b", integer=True)
    relations = [sympy.Rel(2 * a, b + 3, relation) for relation in ("<", "<=", ">", ">=", "==", "!=")]
    for condition in [*relations, relations[0] & (a > 3), relations[4] | (b > 5)]:
        sizes = {a: first, b: second}
        assert bool(margin(condition).subs(sizes) >= 0) == bool(condition.subs(sizes))


@pytest.mark.parametrize("op", ["floor_divid", "aten.div.Nothing", torch.sin, "", "__class__", 3])
def test_an_unknown_fallback_op_is_an_error(op):
    with pytest.raises(ValueError, match="not an ATen op"):
        resolve_ops([op])


def test_an_unknown_cpu_arch_is_an_error():
    with pytest.raises(ValueError, match="cpu_arch must be one of native"):
        equi_export.export(NoInputs(), cpu_arch="x86-64-v3; true")
