"""Which form a potential gets. The frozen module stands in for the compiled package, so nothing is compiled."""

import pytest
import torch

import equi_export
from equi_export.compiler import pipeline, radial_form
from equi_export.compiler.radial import tables
from tests.compiler.test_passes import NOT_RADIAL, Varied
from tests.support import subject_of
from tests.toy_potential import ToyPotential


@pytest.fixture
def chosen(monkeypatch):
    """`chosen(model, **options)` gives the verified manifest, and the last line of progress about the form."""

    def uncompiled(subject, _scratch):
        module, manifest = subject.frozen()
        return manifest | subject.check(lambda calls: [module(*inputs) for inputs in calls], None, manifest)

    def choose(model, **options):
        lines = []
        with torch.no_grad():
            subject = subject_of(model, log=pipeline.Log(lines.append), **options)
            [manifest] = pipeline._in_the_fastest_form(subject, None)
        return manifest, [line for line in lines if line.startswith("using")][-1]

    monkeypatch.setattr(pipeline, "_package", uncompiled)
    return choose


@pytest.mark.parametrize(
    ("options", "form", "reason"),
    [
        ({}, "tables", "float32's bound"),
        ({"dtype": torch.float64}, "tables", "float64's bound"),
        ({"tabulate": False}, "exact", "tabulate=False was given"),
        ({"tabulate": True, "dtype": torch.float64}, "tables", "tabulate=True was given"),
    ],
)
def test_the_manifest_and_the_progress_say_which_form_and_why(options, form, reason, chosen):
    manifest, line = chosen(ToyPotential(), **options)
    assert (manifest["radial_form"], bool(manifest["tables"])) == (form, form == "tables")
    assert reason in manifest["radial_form_reason"]
    assert form in line and reason in line


def test_float64_tables_are_held_to_float64s_bound_and_must_be_small_enough_to_store(chosen, monkeypatch):
    model = Varied(lambda lengths, *_: torch.sin(2 * lengths)).double()
    manifest, _ = chosen(model)
    assert manifest["tables"]["stored"]
    assert max(manifest["verified"]["errors"].values()) < 1e-9
    monkeypatch.setattr(tables, "MAX_STORED_BYTES", manifest["tables"]["bytes"] // 3)
    assert "too large to store" in chosen(model)[0]["radial_form_reason"]
    monkeypatch.setattr(tables, "MAX_STORED_BYTES", 2**26)
    monkeypatch.setitem(radial_form.TOLERANCES, torch.float64, 2e-6)
    assert "1e-09 of that is allowed" in chosen(model)[0]["radial_form_reason"]


UNFIT = {
    "no learned function": NOT_RADIAL["direction"],
    r"not smooth between 2.2 and 2.3": lambda lengths, *_: lengths + (lengths - 2.2345).relu(),
    r"not smooth between 0.0 and 0.1": lambda lengths, *_: lengths.log(),
}


@pytest.mark.parametrize("reason", UNFIT)
def test_a_model_that_tables_do_not_fit_is_exact_by_default(reason, chosen):
    manifest, line = chosen(Varied(UNFIT[reason]))
    assert (manifest["radial_form"], manifest["tables"]) == ("exact", None)
    assert reason in manifest["radial_form_reason"] and reason in line


def test_tables_that_miss_the_bound_are_given_up_unless_they_were_asked_for(chosen, monkeypatch):
    monkeypatch.setitem(radial_form.TOLERANCES, torch.float32, 0.1)
    model = Varied(lambda lengths, *_: torch.sin(6 * lengths))
    manifest, _ = chosen(model)
    assert manifest["radial_form"] == "exact"
    assert "differs from the source model" in manifest["radial_form_reason"]
    with pytest.raises(equi_export.ExportError, match="verification failed"):
        chosen(model, tabulate=True)


def test_tables_that_were_asked_for_are_never_given_up(chosen):
    with pytest.raises(equi_export.ExportError, match=r"tabulate=True cannot be met: .*no learned function"):
        chosen(Varied(NOT_RADIAL["direction"]), tabulate=True)
