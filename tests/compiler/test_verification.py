"""Faults that verification has to see. The potentials run in eager mode, in the place of their packages."""

import os
import re
import subprocess
import sys
import types

import pytest
import torch

import equi_export
from equi_export.compiler.inductor import native, workspace
from equi_export.compiler.verification.potentials import verify_potential
from equi_export.package.known_answer import record_answer, wrong_output
from equi_export.potentials import structures
from tests.compiler.small_potentials import GLOBAL_STEPS, Assembled, convolution, summed
from tests.support import ROOT, assert_matches, subject_of
from tests.workloads import MP_ELEMENTS


def verify(model, change=lambda results: results):
    subject = subject_of(model)
    return verify_potential(
        lambda calls: change([subject.module(*inputs) for inputs in calls]), subject, {"tables": None}
    )


def keep_only(monkeypatch, *kept):
    every = structures.verification_graphs

    def some(*arguments):
        return {name: graph for name, graph in every(*arguments).items() if any(word in name for word in kept)}

    monkeypatch.setattr(structures, "verification_graphs", some)


def test_a_right_adapter_passes_with_large_reference_energies():
    assert max(verify(Assembled(convolution, reference_energy=-2044.0))["errors"].values()) < 1e-5


def test_reference_energies_do_not_hide_an_error():
    model = Assembled(convolution, reference_energy=-2044.0, adapter_error=lambda species: 0.09)
    with pytest.raises(equi_export.ExportError, match=r"`energies` differs .* by 0\.089"):
        verify(model)
    # Without the energies of lone atoms to take away, it passes.
    assert verify(model, lambda results: [{"energies": torch.zeros(2).double()}, *results[1:]])


def test_an_error_in_one_element_of_89_is_seen(monkeypatch):
    numbers, _, _, owned = next(iter(structures.verification_graphs(MP_ELEMENTS, 4.0).values()))
    only_a_ghost = MP_ELEMENTS.index(numbers[~owned][-1])
    for wrong in (MP_ELEMENTS.index(11), only_a_ghost):
        model = Assembled(
            convolution, elements=MP_ELEMENTS, adapter_error=lambda species, z=wrong: 0.1 * (species == z)
        )
        with pytest.raises(equi_export.ExportError, match="`energies` differs"):
            verify(model)
    keep_only(monkeypatch, "cluster")
    assert verify(model)


@pytest.mark.parametrize("call", [0, 1, -1])
def test_a_package_that_gives_nan_is_refused(call):
    def spoil(results):
        results[call]["energies"] = results[call]["energies"] * torch.nan
        return results

    with pytest.raises(equi_export.ExportError, match="verification failed"):
        verify(Assembled(convolution), spoil)


def test_nan_in_both_the_source_and_the_package_is_no_agreement():
    model = Assembled(convolution)
    model.embedding.weight.data[0] = torch.nan
    with pytest.raises(equi_export.ExportError, match="cannot be verified: its `energies` holds NaN"):
        verify(model)


def test_a_known_answer_with_nan_is_neither_recorded_nor_met():
    forces = torch.tensor([1.0, torch.nan])
    with pytest.raises(equi_export.ExportError, match="`forces` is not finite"):
        record_answer({}, {"forces": forces}, torch.float32)
    for recorded, found in [(forces, forces), (forces, torch.ones(2)), (torch.ones(2), forces)]:
        answer = {"outputs": {"forces": recorded.tolist()}, "precision": "float32"}
        assert wrong_output({"outputs": [{"name": "forces"}], "known_answer": answer}, [found])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_forces_that_are_not_the_gradient_of_the_energy_are_refused(dtype):
    def step(m, x, e):
        return convolution(m, x, e) + summed(x, e.i, m.radial(e.lengths.detach()) * (e.lengths < 4))

    with pytest.raises(equi_export.ExportError, match="not the gradient of the energy"):
        verify(Assembled(step, reference_energy=-2044.0).to(dtype))


class WrongOnSomeEdges(Assembled):
    """The converted copy, which alone has no gradients on, is wrong where `chosen(edges)` holds."""

    def __init__(self, chosen):
        def step(m, x, e):
            return summed(x, e.i, m.radial(e.lengths) + 0.1 * chosen(e) * (not m.mix.weight.requires_grad))

        super().__init__(step, elements=MP_ELEMENTS)


@pytest.mark.parametrize(
    ("chosen", "where"),
    [
        (lambda e: ((e.species[e.i] == 40) & (e.species[e.j] == 40))[:, None], "each element next to itself"),
        (lambda e: e.lengths < 0.5, "pairs from 0.25"),
        (lambda e: (e.lengths - 1.84).abs() < 0.03, "pairs out to the cutoff"),
    ],
)
def test_an_error_on_rare_edges_is_seen(chosen, where, monkeypatch):
    with pytest.raises(equi_export.ExportError, match=where):
        verify(WrongOnSomeEdges(chosen))
    keep_only(monkeypatch, "cluster")
    assert verify(WrongOnSomeEdges(chosen))


def test_a_model_that_was_taken_for_local_fails_in_a_batch():
    with pytest.raises(equi_export.ExportError, match="two structures in one call"):
        verify(Assembled(convolution, GLOBAL_STEPS["mean"]))


@pytest.mark.slow
def test_a_crash_in_compiled_code_is_an_error_and_writes_nothing(monkeypatch, tmp_path):
    render = native.render
    crash = "void run(Rows rows, int64_t end) {"
    monkeypatch.setattr(native, "render", lambda problem: render(problem).replace(crash, crash + "__builtin_trap();"))
    with pytest.raises(equi_export.ExportError, match=r"compiled code crashed \((Illegal instruction|Trace)"):
        equi_export.export(equi_export.SphericalHarmonics([0, 1]), path=tmp_path / "model.pt2")
    assert not list(tmp_path.iterdir())


@torch.library.custom_op("users::doubled", mutates_args=())
def doubled(x: torch.Tensor) -> torch.Tensor:
    return 2 * x


doubled.register_fake(torch.empty_like)


class Doubling(torch.nn.Module):
    def forward(self, x):
        return doubled(x)


@pytest.mark.slow
def test_a_model_with_an_op_of_the_users_own_is_verified_where_that_op_is():
    assert_matches(equi_export.export(Doubling(), torch.ones(3))(torch.ones(5)), torch.full((5,), 2.0))


@pytest.mark.slow
def test_an_export_works_in_a_temporary_folder_with_a_space(tmp_path):
    (folder := tmp_path / "Ann's files").mkdir()
    code = """
import equi_export, torch
layer, x = equi_export.SphericalHarmonics([0, 1]), torch.randn(7, 3)
package = equi_export.export(layer)
torch.testing.assert_close(equi_export.load(package.path)(x), layer(x))
"""
    environment = {name: value for name, value in os.environ.items() if name != "TORCHINDUCTOR_CACHE_DIR"}
    environment["TMPDIR"] = str(folder)
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


@pytest.mark.slow
@pytest.mark.parametrize(("options", "message"), [("noexec", "mounted noexec"), ("size=64k", "which is full")])
def test_a_temporary_folder_that_cannot_serve_is_named(options, message, tmp_path):
    mount = ["unshare", "--mount", "--map-root-user", "sh", "-c", f'mount -t tmpfs -o {options} none "$0" && "$@"']
    if subprocess.run([*mount, tmp_path, "true"], capture_output=True).returncode:
        pytest.skip("needs a mount namespace")
    code = "import equi_export; equi_export.export(equi_export.SphericalHarmonics([0, 1]))"
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    done = subprocess.run(
        [*mount, tmp_path, sys.executable, "-c", code], env=environment, capture_output=True, text=True
    )
    assert re.search(rf"ExportError: .*{tmp_path}.*{message}.*TMPDIR", done.stderr.splitlines()[-1]), done.stderr


def test_another_failure_is_not_blamed_on_the_folder(monkeypatch):
    monkeypatch.setattr(workspace.shutil, "disk_usage", lambda folder: types.SimpleNamespace(free=2**40))
    with pytest.raises(ZeroDivisionError), workspace.workspace():
        raise ZeroDivisionError
