"""The package with a heat flux that the tests of ASE and of LAMMPS share."""

import shlex

import pytest

from equi_export import cli
from tests.support import snippets


@pytest.fixture(scope="session")
def flux_package(shared_file, model_file, three_layers):
    """By the manual's command. It waits for `three_layers`, whose compiled code its first model reuses."""

    def write(path):
        words = shlex.split(snippets("docs/heat-flux.md", "sh").splitlines()[0])[1:]
        files = {"mace.model": str(model_file("three layers")), "model.pt2": str(path)}
        assert cli.main([files.get(word, word) for word in words]) == 0

    return shared_file("flux.pt2", write)
