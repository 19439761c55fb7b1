"""What a trace assumes about sizes is proved, checked in the package, or refused."""

import operator

import pytest
import sympy
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.export import Dim
from torch.utils._sympy.functions import FloorDiv, Mod

import equi_export
from equi_export.compiler.tracing.signature import Signature
from equi_export.compiler.tracing.trace import trace
from tests.compiler.small_potentials import Assembled, convolution
from tests.compiler.test_export_modules import Function
from tests.support import assert_matches, frozen_subject


def traced(function, rows=5, dynamic_shapes=None):
    signature = Signature(model := Function(function), [torch.randn(rows, 3)], {})
    return trace(model, signature, signature.axes(dynamic_shapes))


def floor_of(result):
    return result.bounds[result.shapes[0][0]][0]


def mean_or_zeros(x):
    return x.mean(0) if x.shape[0] > 0 else x.new_zeros(x.shape[1])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x if x.shape[0] // 32 != 4 else -x,
        lambda x: x if x.shape[0] * x.shape[0] % 1000 != 569 else -x,
        lambda x: x if x.shape[0] / 7 != 19 else -x,
        eval("lambda x: x if x.shape[0] - 130 != 0 else -x", {"__name__": "__main__"}),  # as typed at a prompt
    ],
)
def test_a_branch_that_only_rare_sizes_take_is_refused(function):
    with pytest.raises(equi_export.ExportError, match="code path depends on a size"):
        traced(function)


@pytest.mark.parametrize(
    ("function", "floor"),
    [
        (mean_or_zeros, 1),
        (lambda x: x.mean(0) if x.shape[0] else x.sum(0), 1),
        (lambda x: x.sum(0) / max(x.shape[0], 1), 1),
        (lambda x: x.sum(0) / torch.sym_max(x.shape[0], 1), 1),
        (lambda x: -x if x.shape[0] == 1 else x, 2),
        (lambda x: x.std(0) if x.shape[0] >= 2 else x.sum(0), 2),
    ],
)
def test_a_branch_for_no_row_or_one_becomes_a_limit_or_is_refused(function, floor):
    with pytest.warns(UserWarning, match=rf"another path for a size of 0 or 1, at {__file__}"):
        assert floor_of(traced(function)) == floor
    with pytest.raises(equi_export.ExportError, match=rf"code path depends on a size at {__file__}"):
        traced(function, dynamic_shapes=[{0: Dim("rows")}])
    assert floor_of(traced(function, dynamic_shapes=[{0: Dim("rows", min=floor)}])) == floor


@pytest.mark.filterwarnings("error:equi_export")
def test_a_condition_that_always_holds_costs_nothing():
    result = traced(lambda x: x if x.shape[0] >= 0 and 2 * x.shape[0] != 7 and x.shape[0] % 4 < 4 else -x)
    assert (floor_of(result), result.assumptions) == (0, [])


@pytest.mark.filterwarnings("ignore:equi_export")
def test_an_example_of_one_row_keeps_the_branch_that_it_takes():
    assert traced(lambda x: -x if x.shape[0] == 1 else x, rows=1).shapes[0][0] == 1


def test_a_potential_with_a_branch_for_no_edges_is_refused():
    with pytest.raises(equi_export.ExportError, match="code path depends on a size"):
        frozen_subject(Assembled(lambda m, x, e: convolution(m, x, e) if e.i.shape[0] > 0 else 2 * x))


@pytest.mark.parametrize(("function", "floor"), [(lambda x: x[1:][:2], 3), (lambda x: x[5:][1], 7)])
def test_an_index_into_a_slice_has_a_floor(function, floor):
    assert floor_of(traced(function, rows=20)) == floor


@pytest.mark.slow
def test_the_package_refuses_the_sizes_that_it_was_not_traced_for(capfd):
    model = Function(lambda x: (mean_or_zeros(x), x[1:].squeeze(0)))
    with pytest.warns(UserWarning, match="the package refuses|The package refuses"):
        package = equi_export.export(model, torch.randn(12, 3), dynamic_shapes=[{0: Dim.AUTO}])
    assert package.manifest["size_limits"] == ["Ne(n0 - 1, 1)"]
    for rows in (1, 130):
        assert_matches(package(x := torch.randn(rows, 3)), model(x))
    for rows in (0, 2):
        with pytest.raises(RuntimeError) as raised:
            package(torch.randn(rows, 3))
        message = str(raised.value) + capfd.readouterr().err
        assert "takes only sizes with" in message or "outside the exported range" in message


N, M = sympy.symbols("n m", integer=True, positive=True)  # as the tracer makes them
FORMULAS = st.recursive(
    st.sampled_from([N, M]) | st.integers(0, 9).map(sympy.Integer),
    lambda parts: (
        st.builds(lambda op, a, b: op(a, b), st.sampled_from([operator.add, operator.sub, operator.mul]), parts, parts)
        | st.builds(lambda op, a, b: op(a * a, b), st.sampled_from([FloorDiv, Mod]), parts, st.integers(2, 5))
    ),
    max_leaves=4,
)


@settings(max_examples=30)
@given(FORMULAS, FORMULAS, st.sampled_from(["<", "<=", ">", ">=", "==", "!="]), st.integers(0, 3))
def test_what_is_proved_holds_at_every_size(left, right, relation, least):
    from equi_export.compiler.tracing.proof import is_proved

    condition = sympy.Rel(left, right, relation, evaluate=False)
    if is_proved(condition, {N: (least, None), M: (0, 6)}):
        for n, m in torch.cartesian_prod(torch.arange(least, 15), torch.arange(7)).tolist():
            sizes = {N: sympy.Integer(n), M: sympy.Integer(m)}
            assert sympy.Rel(left.xreplace(sizes), right.xreplace(sizes), relation)
    assert is_proved(sympy.Ge(N * M + left, N + left, evaluate=False), {N: (least, None), M: (1, None)})
