"""Marks and helpers for the tests that run on a GPU, real or simulated."""

import contextlib
import os
import subprocess
import sys

import ase.io
import pytest
import torch

from equi_export import cli
from tests import simulated_gpu
from tests.support import ROOT, assert_matches, properties, structures

ON_A_GPU = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
real_only = pytest.mark.skipif(simulated_gpu.is_active(), reason="needs a real GPU")
simulated_only = pytest.mark.skipif(not simulated_gpu.is_active(), reason="looks inside the simulated GPU")
further_export = pytest.mark.skipif(
    simulated_gpu.is_active() and not os.environ.get("EQUI_EXPORT_EVERY_PACKAGE"),
    reason="one more export on the simulated GPU: set EQUI_EXPORT_EVERY_PACKAGE=1",
)


@contextlib.contextmanager
def recording():
    from tests.simulated_gpu import runtime

    with runtime.recording() as activity:
        yield activity


def narrow_offsets(package, few, many):
    """Return where a package's kernels would overflow 32 bits at some size that fits in them.

    `few` and `many` are the inputs of two calls. A 32-bit argument must not grow faster than their longest axis.
    """
    launches = []
    for inputs in (few, many):
        with recording() as activity:
            package(*inputs)
        launches.append(activity.triton_launches)
    growth = max(b - a for x, y in zip(few, many) for a, b in zip(x.shape, y.shape))
    found = []
    for (kernel, before), (_, after) in zip(*launches, strict=True):
        steep = [b - a > growth for a, b, kind in zip(before, after, kernel.types) if kind.dtype == "int32"]
        found += [f"{kernel.name}: an argument"] * any(steep) + list(_narrow_arithmetic(kernel))
    return found


def _narrow_arithmetic(kernel):
    """A block's first position may be a 32-bit product, since it is below a size. So may positions within the block.

    The numbers of rows are below a size too. They may be narrowed to be stored, and count as large where they are read.
    """
    allowed = {"arith.muli": 0, "arith.shli": 0, "arith.trunci": 0, "arith.addi": 1}  # how many large operands
    large = {name for name, kind in zip(kernel.body.parameters, kernel.types) if not kind.is_pointer}
    programs, operations = set(), list(kernel.operations())
    of_rows = {"%visits", "%spans"} if kernel.name.startswith("equi_") else set()
    computed_with = {name for op in operations if op.name != "tt.store" for name in op.operands}
    for op in operations:
        count, by_program = sum(x in large for x in op.operands), bool(programs.intersection(op.operands))
        if op.name == "tt.get_program_id" and op.text.startswith(" x"):
            programs.update(op.results)
        elif op.name == "arith.trunci" and computed_with.isdisjoint(op.results):
            continue
        elif op.name in allowed and op.types[-1].dtype == "int32" and count > allowed[op.name]:
            yield f"{kernel.name}: {op.name}{op.text}"
        elif op.name == "tt.load":
            large.update(op.results if op.operands[0] in of_rows or (count and op.types[0].element == "int64") else ())
        elif (count or by_program) and not op.name.startswith(("arith.cmp", "scf")):
            large.update(op.results)
        if op.name != "tt.load" and of_rows.intersection(op.operands):
            of_rows.update(op.results)


@contextlib.contextmanager
def allowing_tf32():
    torch.set_float32_matmul_precision("high")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def check_compile_and_run(model, reference, folder):
    """The main job: `compile --device cuda --tabulate`, and then `run` on a file of structures."""
    package, given, labelled = (str(folder / name) for name in ("model.pt2", "given.extxyz", "labelled.extxyz"))
    ase.io.write(given, [atoms for name, atoms in structures().items() if name != "crystal"])
    assert not cli.main(["compile", str(model), "-o", package, "--device", "cuda", "--dtype", "float32", "--tabulate"])
    assert not cli.main(["run", package, given, "-o", labelled])
    for found, atoms in zip(ase.io.read(labelled, ":"), ase.io.read(given, ":"), strict=True):
        assert_matches(properties(found.calc, found), properties(reference, atoms), 5e-5)


def stderr_of_failure(code, *arguments):
    """Run `code` in a process of its own, since a failed assertion ends a CUDA context."""
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, cwd=ROOT)
    assert done.returncode != 0, done.stdout
    return done.stdout + done.stderr
