"""The examples in the API reference. They assume `torch`, `cuequivariance as cue` and `equi_export`."""

import doctest

import cuequivariance as cue
import pytest
import torch

import equi_export
from equi_export.ase import Calculator

PUBLIC = {
    **{name: getattr(equi_export, name) for name in equi_export.__all__ if name != "layers"},
    **{name: getattr(equi_export.layers, name) for name in equi_export.layers.__all__},
    "Calculator": Calculator,
}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_public_name_has_an_example_that_gives_what_it_shows(name):
    imports = {"torch": torch, "cue": cue, "equi_export": equi_export}
    docstrings = doctest.DocTestFinder().find(PUBLIC[name], name, globs=imports)
    assert any(one.examples for one in docstrings)
    with equi_export.backend("aten"):
        assert not sum(doctest.DocTestRunner(verbose=False).run(one).failed for one in docstrings)
