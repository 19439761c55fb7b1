"""Exports on GPU machines as clusters and containers set them up."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.utils import cpp_extension

import equi_export
from equi_export.package.isolation import RunFailure, run_isolated
from tests.gpu_support import ON_A_GPU
from tests.support import ROOT, assert_matches

pytestmark = ON_A_GPU


class Wave(torch.nn.Module):
    def forward(self, x):
        return x.sin() + x


@pytest.fixture(scope="module")
def exclusive_mode(tmp_path_factory):
    """Only this process can open the GPU."""
    library = tmp_path_factory.mktemp("exclusive") / "exclusive.so"
    subprocess.run(["g++", "-shared", "-fPIC", ROOT / "tests/simulated_gpu/exclusive.cpp", "-o", library], check=True)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LD_PRELOAD", str(library))
        yield


def headers_split_as_by_wheels(folder):
    """Return two folders of installed packages: one as torch's wheels leave it, and one with the other headers."""
    whole = [Path(site, "nvidia/cu13/include") for site in sys.path]
    entries = {entry.name: entry for include in whole for entry in include.glob("*")}
    if not {"cuda_runtime.h", "crt", "nv"} <= set(entries):
        pytest.skip("needs the headers of NVIDIA's wheels for CUDA 13")
    for name, entry in entries.items():
        include = folder / ("others" if name in ("crt", "nv") else "torch") / "nvidia/cu13/include"
        include.mkdir(parents=True, exist_ok=True)
        (include / name).symlink_to(entry)
    return folder / "torch", folder / "others"


def keep_only_these_wheels(patch, sites):
    """The real folders stay on `sys.path`, which later imports need, so the search for headers gets a copy."""
    patch.setattr("equi_export.compiler.inductor.cuda_files.sys", type("sys", (), {"path": list(map(str, sites))}))


@pytest.fixture(scope="module")
def package(exclusive_mode, tmp_path_factory):
    """One export meets all three: no toolkit, no libcuda.so for the linker, and a GPU that admits one process."""
    sites = headers_split_as_by_wheels(tmp_path_factory.mktemp("wheels"))
    with pytest.MonkeyPatch.context() as patch:
        keep_only_these_wheels(patch, sites)
        patch.setattr(cpp_extension, "CUDA_HOME", home := str(sites[0] / "nvidia/cu13"))
        patch.delenv("LIBRARY_PATH", raising=False)
        include_path = os.environ.get("CPATH")
        package = equi_export.export(Wave(), torch.randn(7, 3), device="cuda")
        assert (home, include_path) == (cpp_extension.CUDA_HOME, os.environ.get("CPATH"))
    return package


def test_an_export_needs_no_toolkit_and_no_second_process_on_the_gpu(package):
    assert package.manifest["verified"]
    x = torch.randn(50, 3)
    assert_matches(package(x.cuda()), Wave()(x))


def test_a_failed_run_on_an_exclusive_gpu_gives_the_packages_own_complaint(package):
    with pytest.raises(RunFailure, match="float32"):
        run_isolated(package.path, package.device, [[torch.ones(5, 3, dtype=torch.float64, device="cuda")]])


@pytest.mark.parametrize("has_home", [True, False])
def test_missing_cuda_headers_are_an_error_at_once_that_says_what_to_install(has_home, tmp_path, monkeypatch):
    of_torch, _ = headers_split_as_by_wheels(tmp_path)
    keep_only_these_wheels(monkeypatch, [of_torch])
    monkeypatch.setattr(cpp_extension, "CUDA_HOME", str(of_torch / "nvidia/cu13") if has_home else None)
    stages = []
    with pytest.raises(equi_export.ExportError, match=r"crt/host_.*pip install .*nvidia-cuda-crt~=13"):
        equi_export.export(Wave(), torch.randn(7, 3), device="cuda", progress=stages.append)
    assert "tracing" not in stages


def test_missing_python_headers_are_an_error_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("sysconfig.get_path", lambda *_: str(tmp_path))
    with pytest.raises(equi_export.ExportError, match="python3-dev"):
        equi_export.export(Wave(), torch.randn(7, 3), device="cuda")
