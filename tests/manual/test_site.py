"""The whole manual as Sphinx builds it. A broken link or a docstring's bad markup is a warning, and so a failure."""

import re
import subprocess
import sys

import pytest

import equi_export
import equi_export.ase
from tests.support import ROOT


@pytest.mark.slow
def test_the_manual_builds_without_warnings_and_describes_every_public_name(tmp_path):
    command = [sys.executable, "-m", "sphinx", "-q", "-W", "-c", "docs", ".", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr

    page = (tmp_path / "docs/api.html").read_text("utf-8")
    described = set(re.findall(r'<dt [^>]*id="([\w.]+)"', page))
    modules = (equi_export, equi_export.layers, equi_export.ase)
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__} - {"equi_export.layers"}
    assert public | {"equi_export.torchsim.Model", "equi_export.package.loader.Package"} <= described
