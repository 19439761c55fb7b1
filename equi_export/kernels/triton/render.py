"""A problem as Triton source: the kernel's parameters, its rows, and a branch for each pass."""

import hashlib

from equi_export.kernels.schedule import Problem
from equi_export.kernels.triton.dialect import TritonPass, indented, operand_names
from equi_export.kernels.triton.plan import Plan, visits_in_order
from equi_export.polynomial.form import PER_ROW


def parameters(problem: Problem, plan: Plan) -> dict[str, str]:
    """The kernel's parameters in order, with their Triton types."""
    floats = "*fp32" if problem.dtype == "float32" else "*fp64"
    indices = [*(f"index{k}" for k in problem.indices), *["order"] * visits_in_order(problem, plan.group)]
    return {
        **dict.fromkeys(operand_names(problem), floats),
        **(dict.fromkeys(indices, "*i64") if plan.group == PER_ROW else {"visits": "*i32", "spans": "*i32"}),
        **{f"bound{k}": "i32" for k in problem.indices},
        "rows": "i32",
    }


def render(problem: Problem, plan: Plan) -> tuple[str, str]:
    """The kernel's name and its module's source."""
    body = [
        "program = tl.program_id(0).to(tl.int64)",
        f"thread = tl.arange(0, {plan.lanes})[:, None]",
        *_rows(problem, plan),
    ]
    first = 0
    for number, one in enumerate(plan.passes):
        lines = [f"block = tl.program_id(1) - {first}", *TritonPass(problem, plan, number).lines()]
        condition = f"if (tl.program_id(1) >= {first}) & (tl.program_id(1) < {first + one.blocks}):"
        body += lines if len(plan.passes) == 1 else [condition, *indented(lines)]
        first += one.blocks
    signature = ", ".join(parameters(problem, plan))
    digest = hashlib.sha256("\n".join([signature, *body]).encode()).hexdigest()[:16]
    name = f"equi_{_kind(problem, plan)}_{digest}"
    integers = [parameter for parameter, kind in parameters(problem, plan).items() if kind == "i32"]
    header = ["import triton", "import triton.language as tl", "", f"@triton.jit(do_not_specialize={integers})"]
    return name, "\n".join([*header, f"def {name}({signature}):", *indented(body), ""])


def _kind(problem: Problem, plan: Plan) -> str:
    """What a profile calls the kernel."""
    if plan.group == PER_ROW:
        return "rowwise" if plan.rows_as_lanes else "channelwise"
    return "convolution" if plan.group in problem.output_addressing else "convolution_backward"


def _rows(problem: Problem, plan: Plan) -> list[str]:
    if plan.rows_as_lanes:
        lines = ["begin = 0", "end = rows"]
    elif plan.group == PER_ROW:
        lines = [f"begin = program * {plan.run_rows}", f"end = tl.minimum(begin + {plan.run_rows}, rows)"]
    else:
        names = ("group", "begin", "end", "end_of_skipped")
        lines = [f"{name} = tl.load(spans + program * {len(names)} + {i})" for i, name in enumerate(names)]
        lines.append("group = group.to(tl.int64)")
    # A bad index is replaced by 0, and an operand without rows has no row 0 either.
    return lines + [f"end = tl.where(bound{k} > 0, end, begin)" for k in problem.indices]
