"""The property tests again, with the C++ built for AddressSanitizer."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import ROOT


def library(name):
    return Path(subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip())


def sanitized(*arguments):
    if not library("libasan.so").exists():
        pytest.skip("needs g++'s AddressSanitizer")
    environment = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST")} | {
        "CXX": "g++ -fsanitize=address",
        "LD_PRELOAD": f"{library('libasan.so')} {library('libstdc++.so')}",
        "ASAN_OPTIONS": "detect_leaks=0",  # Python never frees all it has
    }
    return subprocess.run([sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True)


def test_the_generated_code_runs_clean():
    done = sanitized("-m", "pytest", "-qs", "-m", "sanitized", "tests/test_kernels.py", "tests/test_frozen.py")
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]


def test_the_sanitizer_would_see_a_read_past_a_tensor():
    code = """
import equi_export, torch
from equi_export.kernels.cpp.launch import launch
launch(equi_export.SphericalHarmonics([1]).f.m.kernel_name, [-1, -1], [torch.ones(16, 3)], [], 17, [torch.ones(17, 3)])
"""
    assert "heap-buffer-overflow" in sanitized("-c", code).stderr
