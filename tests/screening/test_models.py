"""`equi-export run` with a committee and with D3, against MACE's calculator and torch-dftd's."""

import ase.db
import ase.io
import numpy as np
import pytest
from ase.calculators.mixing import SumCalculator

from benchmarks.dispersion import torch_dftd
from equi_export.dispersion.parameters import DEFAULTS
from tests.screening.running import WATER, run, run_text
from tests.support import assert_matches, properties, water
from tests.workloads import mace_calculator, perovskite

__all__ = ["run", "run_text"]


@pytest.mark.parametrize("suffix", ["extxyz", "traj", "db"])
def test_a_committee_with_d3_writes_its_mean_and_its_spread(suffix, run, package_file, mace, tmp_path, float64):
    ase.io.write(tmp_path / "in.traj", frames := [perovskite(1), water()])
    flags = ["--also", package_file("cuet"), "--dispersion", "--dispersion-xc", "pbe0", "--dispersion-cutoff", 9]
    for _ in range(2):  # the second run must know the file for its own
        found = run(tmp_path / "in.traj", *flags, output=f"out.{suffix}")
    labels = [{**atoms.info, **atoms.arrays} for atoms in found]
    if suffix == "db":
        labels = [{**row.key_value_pairs, **row.data} for row in ase.db.connect(tmp_path / "out.db").select()]
    settings = DEFAULTS | {"dispersion_xc": "pbe0", "dispersion_cutoff": 9.0}
    members = [SumCalculator([mace_calculator(mace(name)), torch_dftd(settings)]) for name in ("mp0", "cuet")]
    for atoms, result, spreads in zip(frames, found, labels, strict=True):
        expected = [properties(one, atoms) for one in members]
        for name in expected[0]:
            values = np.array([one[name] for one in expected])
            assert_matches([result.calc.results[name], spreads[f"{name}_var"]], [values.mean(0), values.var(0)], 1e-6)
    [later, _] = run(tmp_path / f"out.{suffix}", output="later.extxyz")
    assert "energy_var" not in later.info
    assert later.info["input_energy_var"] == labels[0]["energy_var"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--dispersion-xc", "pbe0"], "--dispersion-xc needs --dispersion"),
        (["--dispersion", "--dispersion-cutoff", "nan"], "must be a distance"),
        (["--cell"], "--cell needs --relax"),
        (["--steps", "0"], "--steps needs --relax"),
        (["--relax", "--fmax", "0"], "--fmax must be a force above 0"),
        (["--relax", "--steps", "-1"], "--steps must be 0 or more"),
        (["--dtype", "float32"], "was exported with dtype='float64'"),
        (["--also", "no_such_*.model"], "no file matches"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(flags, message, run_text, tmp_path):
    assert message in run_text("in.xyz", WATER, *flags)
    assert not list(tmp_path.glob("out*"))


@pytest.mark.parametrize("flag", ["--dispersion", "--relax"])
def test_a_run_does_not_resume_with_other_physics(flag, run_text):
    assert "--resume goes on" in run_text("in.xyz", WATER + WATER.replace("O ", "Qq "))
    assert f"begun with another setting of {flag}" in run_text("in.xyz", WATER * 2, "--resume", flag)


def test_a_run_resumes_with_its_model_exported_again_but_not_with_other_weights(run_text, package, monkeypatch):
    monkeypatch.setattr("equi_export.opening.model.cached_package", lambda *_: package)
    assert "--resume goes on" in run_text("in.xyz", WATER + WATER.replace("O ", "Qq "), package="mace.model")
    with monkeypatch.context() as patch:
        patch.setitem(package.manifest["source"], "sha256", "other")
        assert "another package" in run_text("in.xyz", WATER * 2, "--resume", package="mace.model")
    monkeypatch.setitem(package.manifest, "checksum", "other")
    assert len(run_text("in.xyz", WATER * 2, "--resume", package="mace.model")) == 2
