"""Small MACE models and their packages, each made once for all tests."""

import argparse
import os
import re
import shlex
import shutil
import subprocess
import sys

import pytest
import torch

import equi_export
from benchmarks import models
from equi_export import cli
from tests.lammps.launch import PYPI_PREFIX
from tests.mace_models import VARIANTS, source
from tests.support import ROOT, run_python, snippets, with_short_tables
from tests.workloads import perovskite

MD_TUTORIAL = "docs/tutorials/1-checkpoint-to-md.md"


@pytest.fixture(scope="session")
def model_file(shared_file):
    return lambda name: shared_file(f"{name}.model", lambda path: torch.save(VARIANTS[name](), path))


@pytest.fixture(scope="session")
def mace(model_file):
    """A MACE by its name in VARIANTS, just as torch.load returns it."""
    return lambda name: torch.load(model_file(name), weights_only=False)


@pytest.fixture(scope="session")
def installed_wheel(shared_file):
    """A folder into which pip has installed a wheel of this checkout."""

    def install(target):
        sources = target.with_name("wheel-sources")
        shutil.copytree(ROOT / "equi_export", sources / "equi_export", ignore=shutil.ignore_patterns("__pycache__"))
        for name in ("pyproject.toml", "README.md", "LICENSE"):
            shutil.copy(ROOT / name, sources)
        options = ["--quiet", "--no-index", "--no-deps", "--no-build-isolation", "--target", target]
        environment = {**os.environ, "PYTHONPATH": ""}  # torch 2.11 may be there, with a setuptools that is too old
        subprocess.run([sys.executable, "-m", "pip", "install", *options, sources], check=True, env=environment)

    return shared_file("installed", install)


@pytest.fixture(scope="session")
def package_file(shared_file, mace, model_file, request):
    """Exports are slow, so the shared ones are also the runs of the README, an example and the command."""

    def by_readme(path):
        folder = path.with_name("readme")
        folder.mkdir(exist_ok=True)
        shutil.copy(model_file("mp0"), folder / "mace.model")
        perovskite(2).write(folder / "structures.xyz")
        code = f"import os; os.chdir(sys.argv[1]); sys.path.insert(0, sys.argv[2])\n{snippets('README.md', which=1)}"
        wheel = request.getfixturevalue("installed_wheel")
        assert str(wheel) in run_python(f"{code}print(equi_export.__file__)", folder, wheel).stdout
        shutil.copy(folder / "mace.pt2", path)

    def by_example(path):
        done = run_python("import examples.export_mace", model_file("cuet"), "-o", path, "--no-tabulate")
        theirs, ours = re.findall(r"energy .* eV/Å", done.stdout)
        assert ours == theirs

    def by_command(path):
        options = ["--head", "second", "--dtype", "float32", "--elements", "H,c,8,Ti,Sr"]
        options += ["--fallback-ops", "exp"]
        code = "from equi_export.cli import main; sys.exit(main())"
        lines = run_python(code, "compile", model_file("multi-head"), "-o", path, *options).stderr.splitlines()
        assert all(line.startswith("[equi_export") for line in lines), lines
        assert any("using tables, because" in line for line in lines)

    writers = {"mp0": by_readme, "cuet": by_example, "multi-head": by_command}
    writers["short-tables"] = lambda path: with_short_tables(shared_file("multi-head.pt2", by_command), path)
    return lambda name: shared_file(f"{name}.pt2", writers[name])


@pytest.fixture(scope="session")
def package(package_file):
    return equi_export.load(package_file("mp0"))


def _by_the_md_tutorial(shared_file, name, model=None):
    """The file of this name, written by the tutorial's own command for it."""
    [command] = [line for line in snippets(MD_TUTORIAL, "sh").splitlines() if f" -o {name}" in line]

    def write(path):
        (folder := path.with_name(f"for-{name}")).mkdir(exist_ok=True)
        if model:
            shutil.copy(model, folder / "mace.model")
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            patch.setenv("PATH", str(PYPI_PREFIX / "bin"), prepend=":")
            assert cli.main(shlex.split(command)[1:]) == 0
        shutil.move(folder / name, path)

    return shared_file(name, write)


@pytest.fixture(scope="session")
def three_layers(shared_file, model_file):
    return _by_the_md_tutorial(shared_file, "model.pt2", model_file("three layers"))


@pytest.fixture(scope="session")
def plugin(shared_file):
    return _by_the_md_tutorial(shared_file, "equi_export_plugin.so")


@pytest.fixture(scope="session")
def cuda_package(shared_file):
    """Exported by the benchmark's own function, and where its rehearsal finds them."""
    folder = shared_file("models", lambda path: path.mkdir())
    options = argparse.Namespace(out=folder, device=torch.device("cuda"), reuse=True)

    def get(family="mp0", shape="toy", tabulate=True):
        def write(link):
            link.symlink_to(models.package_file(options, family, shape, tabulate, lambda: source(family, shape)))

        return shared_file(f"cuda-{family}-{shape}-{tabulate}.pt2", write).resolve()

    return get
