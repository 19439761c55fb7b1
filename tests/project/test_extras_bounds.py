"""The extras of pyproject.toml must not admit a torch under which their library cannot be imported."""

import re

import pytest
from packaging.requirements import Requirement

from tests.support import ROOT


@pytest.mark.parametrize("extra", ["mace", "sevennet"])
def test_a_library_that_needs_torchscript_gets_a_torch_that_has_it(extra):
    [line] = re.findall(rf"^{extra} = .*", (ROOT / "pyproject.toml").read_text(), re.MULTILINE)
    bounds = [one.specifier for one in map(Requirement, re.findall('"(.*?)"', line)) if one.name == "torch"]
    admitted = [version for version in ("2.11.0", "2.14.1", "2.16.0") if all(version in bound for bound in bounds)]
    assert admitted == ["2.11.0", "2.14.1"]
