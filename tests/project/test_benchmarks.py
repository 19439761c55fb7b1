"""The benchmark harness does its job. Nothing here depends on a time."""

import json
import re
import sys

import pytest
import torch
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from benchmarks import gpu_bundle, gpu_check, report
from benchmarks.contest import Contender, contest, require_cuet_kernels, require_package


def test_a_wrong_broken_or_absent_contender_is_listed_and_not_timed():
    builders = {
        "e3nn": lambda: Contender(lambda: None, lambda: 1e-7),
        "wrong": lambda: Contender(lambda: None, lambda: float("nan")),
        "broken": lambda: 1 / 0,
        "absent": lambda: require_package("no_such_library"),
    }
    rows = contest({"part": "layers", "case": "case", "atoms": 1}, builders, torch.device("cpu"), 1)
    assert ["seconds" in row for row in rows] == [True, False, False, False]
    for line, words in zip(report.table_lines(rows).splitlines()[1:], ["off by nan", "ZeroDivision", "not installed"]):
        assert words in line


def test_the_gpu_check_carries_on_past_a_failure_and_a_hang_and_keeps_what_they_printed(tmp_path):
    planned = [
        gpu_check.Stage("fails", ["no_such_module"]),
        gpu_check.Stage("hangs", ["timeit", "import time; print('so far'); time.sleep(600)"], share=0.01),
        gpu_check.Stage("absent", ["platform"], needs="no_such_library"),
        gpu_check.Stage("works", ["platform"]),
    ]
    outcomes = gpu_check.run(planned, 300, tmp_path)
    assert list(outcomes.values()) == [
        "failed",
        "ran out of time",
        "absent: no_such_library is not installed",
        "passed",
    ]
    recorded = map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines())
    assert {row["stage"]: row["outcome"] for row in recorded} == outcomes
    assert re.search("No module named no_such_module.*so far.*Linux", (tmp_path / "log.txt").read_text(), re.DOTALL)
    assert gpu_check.run(planned[-1:], 0.5, tmp_path) == {"works": "not started"}


def test_cuet_is_not_timed_when_its_cuda_kernels_do_not_load(tmp_path, monkeypatch):
    (tmp_path / "cuequivariance_ops_torch.py").write_text("raise ImportError('no libcue_ops.so')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cuequivariance_ops_torch", raising=False)
    with pytest.raises(ImportError, match="libcue_ops"):
        require_cuet_kernels()


def test_the_bundle_holds_what_the_project_requires_of_an_offline_machine():
    project = pytest.importorskip("tomllib").loads((gpu_check.ROOT / "pyproject.toml").read_text())["project"]
    lines = gpu_bundle.REQUIREMENTS.read_text().splitlines()
    pinned = dict(line.split("==") for line in lines if line and not line.startswith("#"))
    on_the_machine = {"torch", "filelock", "numpy", "scipy", "opt-einsum", "equi-export"}
    unused = {"gemmi", "rdkit"}  # they read formats that the check does not open
    extras = project["optional-dependencies"]
    for needed in map(Requirement, [*project["dependencies"], *extras["ase"], *extras["mace"]]):
        name = canonicalize_name(needed.name)
        assert name in on_the_machine | unused or pinned[name] in needed.specifier
