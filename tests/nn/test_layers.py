"""The drop-ins against cuEquivariance."""

import os

import cuequivariance as cue
import pytest
import torch

import equi_export
from tests.nn.layer_cases import LAYERS, convolution, convolution_arguments, twins
from tests.support import assert_matches, derivatives, irreps, run_python

pytestmark = pytest.mark.usefixtures("float64")
BACKENDS = ["aten", "cpp"]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LAYERS)
def test_matches_cuet_to_the_second_derivative(name, backend):
    theirs, ours = twins(name)
    arguments = LAYERS[name][1](ours, 37)
    with equi_export.backend(backend):
        assert_matches(derivatives(ours, arguments), derivatives(theirs, arguments))


@pytest.mark.parametrize("name", LAYERS)
def test_has_cuets_attributes(name):
    theirs, ours = twins(name)
    public = {key for key in vars(theirs) if not key.startswith("_")} - {"method", "repr"}
    assert {key: getattr(ours, key) for key in public} == {key: getattr(theirs, key) for key in public}


@pytest.mark.filterwarnings("error:equi_export.convert")
@pytest.mark.parametrize("name", LAYERS)
def test_converts_from_cuet(name):
    theirs, _ = twins(name)
    converted = equi_export.convert(theirs)
    foreign = [m for m in converted.modules() if type(m).__module__.startswith("cuequivariance_torch")]
    assert foreign in (
        [],
        [converted] * (name in ("rotation", "inversion")),
    )  # these two are plain torch around their layers
    arguments = LAYERS[name][1](twins(name)[1], 5)
    assert_matches(converted(*arguments), theirs(*arguments))
    torch.testing.assert_close(converted.state_dict(), theirs.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("rows", [0, 1])
def test_takes_no_rows_and_one_row(name, backend, rows):
    theirs, ours = twins(name)
    arguments = LAYERS[name][1](ours, rows)
    with equi_export.backend(backend):
        outputs, first, _ = derivatives(ours, arguments)
    if rows:
        assert_matches(outputs, theirs(*arguments))
    else:
        assert not any(x.any() for x in (*outputs, *first))


@pytest.mark.parametrize("backend", BACKENDS)
def test_harmonics_along_the_axes_have_finite_derivatives(backend):
    theirs, ours = twins("harmonics")
    axes = 1.5 * torch.cat([torch.eye(3), -torch.eye(3)])
    with equi_export.backend(backend):
        _, first, second = result = derivatives(ours, (axes,))
    assert first[0].isfinite().all()
    assert second[0].isfinite().all()
    assert_matches(result, derivatives(theirs, (axes,)))


@pytest.mark.parametrize("backend", BACKENDS)
def test_strided_inputs_and_int32_indices(backend):
    layer = convolution(equi_export)
    x, y, weight, senders, _, receivers, nodes = convolution_arguments(layer, 20)
    weight = weight[:1].expand(20, -1)
    edge_index = torch.stack([senders, receivers], dim=1).int().T
    with equi_export.backend(backend):
        strided = layer(x.T.contiguous().T, y, weight, edge_index[0], None, edge_index[1], nodes)
    assert_matches(strided, twins("convolution")[0](x, y, weight.contiguous(), senders, None, receivers, nodes))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("position", "bad", "name"), [(3, -1, "input 1"), (3, 7, "input 1"), (5, -1, "output 0"), (5, 9, "output 0")]
)
def test_index_out_of_range_is_named(backend, position, bad, name):
    layer = convolution(equi_export)
    arguments = convolution_arguments(layer, 20)
    arguments[position][11] = bad
    with (
        equi_export.backend(backend),
        pytest.raises((IndexError, RuntimeError), match=f"index of {name} is out of range"),
    ):
        layer(*arguments)


def test_bad_arguments_are_named():
    layer = convolution(equi_export)
    x, y, weight, senders, _, receivers, nodes = convolution_arguments(layer, 20)
    with pytest.raises(ValueError, match="input 0 has 20 rows but input 2 has 19"):
        layer(x, y[1:], weight, senders, None, receivers, nodes)
    with pytest.raises(ValueError, match=r"input 0 must have shape \(batch, 40\)"):
        layer(x, y, weight[:, 1:], senders, None, receivers, nodes)
    with pytest.raises(ValueError, match="needs size_out"):
        layer(x, y, weight, senders, None, receivers)
    with pytest.raises(ValueError, match="`weight` is required"):
        layer(x, y)
    with pytest.raises(ValueError, match="1-D int32 or int64"):
        layer(x, y, weight, senders.double())
    with pytest.raises(ValueError, match="unknown method 'fast'"):
        equi_export.SphericalHarmonics([1], method="fast")
    with pytest.raises(ValueError, match="unknown backend 'cuda'"), equi_export.backend("cuda"):
        pass


def test_normalisation_is_a_persistent_buffer_that_aten_reads():
    layer = equi_export.Linear(irreps("32x0e"), irreps("32x0e"), layout=cue.ir_mul)
    assert_matches(layer.state_dict()["f.m.coefficients"], torch.tensor([32**-0.5]))
    x = torch.randn(3, 32)
    before = layer(x)
    layer.f.m.coefficients.mul_(2)
    assert_matches(layer(x), 2 * before)


@pytest.mark.parametrize("name", LAYERS)
def test_no_buffer_has_rank_0(name):
    assert all(buffer.ndim > 0 for buffer in twins(name)[1].buffers())


def test_other_coefficients_are_never_ignored():
    layer = convolution(equi_export)
    doubled = {key: 2 * value for key, value in layer.state_dict().items()}
    with pytest.raises(RuntimeError, match="coefficients differs"):
        layer.load_state_dict(doubled)
    layer.f.m.coefficients.data *= 2
    with pytest.raises(RuntimeError, match="buffer was edited"):
        layer(*convolution_arguments(layer, 3))


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_round_trip_through_float32_loses_no_digits(backend):
    layer = convolution(equi_export).float().double()
    arguments = convolution_arguments(layer, 9)
    with equi_export.backend(backend):
        assert_matches(layer(*arguments), twins("convolution")[0](*arguments), 1e-14)


@pytest.mark.slow
def test_without_a_compiler_eager_mode_warns_once_and_export_refuses():
    code = """
import warnings, pytest, torch, equi_export
layer = equi_export.SphericalHarmonics([1], normalize=False)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    results = [layer(torch.eye(3)) for _ in range(2)]
torch.testing.assert_close(results[1], 3**0.5 * torch.eye(3))
assert ["C++ compiler" in str(warning.message) for warning in caught] == [True], caught
with pytest.raises(equi_export.ExportError, match="apt install"):
    equi_export.export(layer)
"""
    run_python(code, env={**os.environ, "CXX": "no-such-compiler"})
