import importlib.util

import pytest
import torch

import equi_export
from equi_export import cli
from tests.mace.models import VARIANTS

collect_ignore_glob = [] if importlib.util.find_spec("mace") else ["test_*.py"]


@pytest.fixture(scope="session")
def model_file(shared_file):
    return lambda name: shared_file(f"{name}.model", lambda path: torch.save(VARIANTS[name](), path))


@pytest.fixture(scope="session")
def mace(model_file):
    """A MACE by its name in VARIANTS, just as torch.load returns it."""
    return lambda name: torch.load(model_file(name), weights_only=False)


@pytest.fixture(scope="session")
def package_file(shared_file, mace, model_file):
    def write(name, path):
        if name == "multi-head":
            options = ["--head", "second", "--dtype", "float32", "--elements", "H,c,8,Ti,Sr"]
            options += ["--tabulate", "--fallback-ops", "exp"]
            assert cli.main(["compile", str(model_file(name)), "-o", str(path), *options]) == 0
        else:
            equi_export.export(mace(name), path=path)

    return lambda name: shared_file(f"{name}.pt2", lambda path: write(name, path))


@pytest.fixture(scope="session")
def package(package_file):
    return equi_export.load(package_file("mp0"))
