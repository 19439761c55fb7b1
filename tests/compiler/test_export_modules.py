"""`export` of single layers and of users' own modules."""

import gc

import cuequivariance as cue
import pytest
import torch
from torch.export import Dim

import equi_export
from equi_export.compiler.inductor import native
from equi_export.compiler.tracing.signature import Signature
from equi_export.compiler.tracing.trace import trace
from tests.nn.layer_cases import convolution
from tests.support import assert_matches, irreps

pytestmark = pytest.mark.slow


class PairPotential(torch.nn.Module):
    """E = sum of exp(-|r|) and an angular term, with the gradient taken in `forward`."""

    def __init__(self):
        super().__init__()
        self.harmonics = equi_export.SphericalHarmonics([0, 1, 2])
        self.register_buffer("scale", torch.tensor(0.3))

    def forward(self, data, *, power=2, shift):
        vectors = data["vectors"].requires_grad_()
        angular = self.harmonics(vectors).sum(0).pow(power).sum()
        energy = torch.exp(-vectors.norm(dim=1)).sum() + self.scale.view(1, 1).sum() * angular + shift
        return {"energy": energy, "gradient": torch.autograd.grad(energy, vectors)[0], "nothing": None}


@pytest.fixture(scope="module")
def pair():
    model = PairPotential().double()
    example = {"vectors": torch.randn(3, 3, dtype=torch.float64)}
    stages, random_state = [], torch.get_rng_state()
    package = equi_export.export(
        model, (example,), {"power": 2, "shift": torch.tensor(1.0).double()}, progress=stages.append
    )
    untouched = (
        torch.equal(random_state, torch.get_rng_state()) and model.training and not example["vectors"].requires_grad
    )
    return model, package, stages, untouched


@pytest.mark.parametrize("rows", [0, 1, 2, 50])
def test_a_gradient_in_forward_matches_at_other_sizes(pair, rows):
    model, package, *_ = pair
    data, shift = {"vectors": torch.randn(rows, 3, dtype=torch.float64)}, torch.tensor(2.0, dtype=torch.float64)
    actual, expected = package(data, shift=shift), model(data, shift=shift)
    assert actual.pop("nothing") is expected.pop("nothing") is None
    assert_matches(actual, expected)


def test_export_reports_stages_verifies_and_changes_nothing(pair):
    _, package, stages, untouched = pair
    verbs = [stage.split()[0] for stage in stages]
    assert verbs == ["converting", "tracing", "compiling", "verifying", "writing", "wrote"]
    assert len({shapes[0][0] for shapes in package.manifest["verified"]["shapes"]}) == 5
    assert package.manifest["backends"] == {"harmonics.f.m": "cpp"}
    assert untouched


def test_calls_are_checked_against_the_signature(pair):
    package = pair[1]
    vectors, shift = torch.randn(4, 3, dtype=torch.float64), torch.tensor(2.0, dtype=torch.float64)
    with pytest.raises(ValueError, match="power was fixed at 2"):
        package({"vectors": vectors}, power=3, shift=shift)
    with pytest.raises(TypeError, match="missing input shift"):
        package({"vectors": vectors})
    with pytest.raises(TypeError, match=r"no input data\['positions'\]"):
        package({"positions": vectors}, shift=shift)
    with pytest.raises(TypeError, match=r"data\['vectors'\] must be float64, got float32"):
        package({"vectors": vectors.float()}, shift=shift)


def test_a_single_layer_needs_no_example_and_its_temporary_file_goes_with_it(tmp_path):
    layer = equi_export.Linear(irreps("32x0e"), irreps("32x0e"), layout=cue.ir_mul)
    package = equi_export.export(layer)
    package.save(tmp_path / "kept.pt2")
    temporary = package.path
    assert temporary.exists()
    del package
    gc.collect()
    assert not temporary.exists()
    for rows in (0, 1, 32):
        x = torch.randn(rows, 32)
        assert_matches(equi_export.load(tmp_path / "kept.pt2")(x), layer(x))


class Convolutions(torch.nn.Module):
    def __init__(self, widths):
        super().__init__()
        self.layers = torch.nn.ModuleList(convolution(equi_export, f"{n}x0e+{n}x1o", "0e+1o") for n in widths)

    def arguments(self, nodes, edges):
        features = [torch.randn(nodes, layer.irreps_in1.dim) for layer in self.layers]
        weights = [torch.randn(edges, layer.weight_numel) for layer in self.layers]
        return features, torch.randn(edges, 4), weights, torch.randint(nodes, (2, edges))

    def forward(self, features, harmonics, weights, edge_index):
        harmonics = harmonics.detach().requires_grad_()
        outputs = [
            layer(x, harmonics, weight, edge_index[0], None, edge_index[1], x.shape[0]).tanh()
            for layer, x, weight in zip(self.layers, features, weights)
        ]
        total = sum(y.square().mean() for y in outputs)
        return outputs, total, torch.autograd.grad(total, harmonics)


@pytest.mark.parametrize(("compiled_with", "run_with"), [(1, 2), (2, 1)])
def test_odd_channel_counts_run_on_another_number_of_threads(compiled_with, run_with):
    model = Convolutions([5, 17, 33, 66])
    torch.set_num_threads(compiled_with)
    package = equi_export.export(model, model.arguments(300, 1000))
    torch.set_num_threads(run_with)
    arguments = model.arguments(900, 5000)
    with equi_export.backend("aten"):
        assert_matches(package(*arguments), model(*arguments))


def test_an_example_of_one_row_freezes_nothing():
    model = Convolutions([4])
    package = equi_export.export(model, model.arguments(1, 1))
    arguments = model.arguments(6, 40)
    assert_matches(package(*arguments), model(*arguments))


def traced_shapes(model, *arguments, dynamic_shapes=None):
    signature = Signature(model, arguments, {})
    with equi_export.backend("cpp"):
        traced = trace(model, signature, signature.axes(dynamic_shapes))
    return [traced.describe(shape) for shape in traced.shapes]


def test_sizes_that_coincide_in_the_example_stay_apart():
    layer = equi_export.Linear(irreps("32x0e"), irreps("32x0e"), layout=cue.ir_mul)
    assert traced_shapes(layer, torch.randn(32, 32)) == [["n0", 32]]
    model = Convolutions([4])
    assert traced_shapes(model, *model.arguments(4, 4)) == [["n0", 16], ["n1", 4], ["n1", 20], ["n2", "n1"]]


def test_a_size_that_the_model_indexes_into_has_a_floor():
    for function, floor in [(lambda x: x[1], 2), (lambda x: x[-1], 1), (lambda x: x[:2], 2), (lambda x: x[1:], 1)]:
        model = Function(function)
        signature = Signature(model, [torch.randn(5)], {})
        assert list(trace(model, signature, signature.axes(None)).bounds.values()) == [(floor, None)]


def test_shared_weights_in_the_example_stay_shared():
    layer = equi_export.Linear(irreps("2x0e"), irreps("3x0e"), layout=cue.ir_mul, internal_weights=False)
    assert traced_shapes(layer, torch.randn(5, 2), torch.randn(1, 6)) == [["n0", 2], [1, 6]]


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def test_dynamic_shapes_chooses_the_sizes():
    assert traced_shapes(Function(torch.sin), torch.randn(4, 5), dynamic_shapes={"x": {1: Dim("width")}}) == [
        [4, "width"]
    ]


SCRIPTED = torch.jit.CompilationUnit("def mean(x):\n    return x / x.size(0)\n").mean


@pytest.mark.parametrize("dynamic_shapes", [None, [{0: Dim("rows")}]])
@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x if x.sum() > 0 else -x, "branches on a tensor's value.*torch.where"),
        (lambda x: x / len(x), r"has to stay dynamic.*use tensor\.shape\[0\]"),
        (lambda x: x if x.shape[0] % 2 else -x, "depends on a size"),
        (lambda x: x if x.shape[0] - 1 >= 2 else -x, "depends on a size"),
        (lambda x: SCRIPTED(x), "TorchScript code.*Call the Python function"),
    ],
)
def test_what_a_package_cannot_do_is_reported_with_its_line(function, message, dynamic_shapes):
    stages = []
    with pytest.raises(equi_export.ExportError, match=message) as raised:
        equi_export.export(Function(function), torch.randn(5, 3), dynamic_shapes=dynamic_shapes, progress=stages.append)
    assert f"{__file__}:{function.__code__.co_firstlineno}" in str(raised.value)
    assert stages[-1] == "tracing"


def test_a_missing_compiler_says_what_to_install(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(equi_export.ExportError, match=r"apt install g\+\+"):
        equi_export.export(Function(torch.sin), torch.randn(4))


def test_a_kernel_that_fails_to_compile_gives_the_compilers_error_and_not_the_linkers(monkeypatch):
    monkeypatch.setattr(native, "render", lambda problem: "#error a broken kernel")
    with pytest.raises(equi_export.ExportError, match="a broken kernel"):
        equi_export.export(equi_export.SphericalHarmonics([0, 1]))


def test_a_corrupted_kernel_is_caught_and_nothing_is_written(tmp_path, monkeypatch):
    render = native.render
    monkeypatch.setattr(native, "render", lambda problem: render(problem).replace("T(1.732", "T(1.733"))
    (tmp_path / "model.pt2").write_bytes(b"the last good package")
    with pytest.raises(equi_export.ExportError, match=r"`output` differs .* by 0\.00\d+"):
        equi_export.export(equi_export.SphericalHarmonics([0, 1]), path=tmp_path / "model.pt2")
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"model.pt2": b"the last good package"}


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({}, ValueError, r"needs an example: export\(model, \(x,\)\)"),
        ({"args": (1, 2)}, TypeError, "do not fit Function.forward"),
        ({"args": (object(),)}, TypeError, "x is a object"),
        ({"args": torch.ones(2), "head": "a"}, ValueError, "only to a known potential"),
        ({"path": "model.zip"}, ValueError, r"ends in \.pt2"),
        ({"path": "no/such/folder.pt2"}, FileNotFoundError, "does not exist"),
        ({"args": torch.ones(2), "tabulate": True}, ValueError, "tabulate applies only to a known potential"),
        ({"dtype": torch.int64}, ValueError, "float32 or torch.float64"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        equi_export.export(Function(torch.sin), **options)


def test_writing_to_an_input_is_refused():
    with pytest.raises(equi_export.ExportError, match="in place"):
        equi_export.export(Function(lambda x: x.add_(1)), torch.randn(4))
