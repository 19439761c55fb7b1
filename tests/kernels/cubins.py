"""Compiling one of our Triton kernels for a GPU that need not be there."""

from __future__ import annotations

from typing import Any

import triton
from triton.backends.compiler import GPUTarget

from equi_export.kernels.schedule import Problem
from equi_export.kernels.triton.passes import PLAINEST_FORM, Form
from equi_export.kernels.triton.plan import choose_groups, plan
from equi_export.kernels.triton.render import parameters, render
from equi_export.kernels.triton.source import define


def compile_for(problem: Problem, architecture: int, form: Form = PLAINEST_FORM) -> Any:
    [(group, _)] = choose_groups(problem, deterministic=False)
    planned = plan(problem, group, form)
    kinds = parameters(problem, planned)
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(kinds.values()) if kind.startswith("*")}
    source = triton.compiler.ASTSource(define(*render(problem, planned)), kinds, None, aligned)
    return triton.compile(source, target=GPUTarget("cuda", architecture, 32), options={"num_warps": planned.warps})
