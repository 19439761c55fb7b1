"""The cache's size: what it drops, in which order, and what it must leave."""

import gc
import os
import pickle
import subprocess
import sys
import tempfile
import time
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import equi_export
from equi_export.kernels.cache import cache_directory, mark_used, publish, release
from tests.package.test_stored import needs_their_torch, unpacked
from tests.support import ROOT


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("EQUI_EXPORT_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("EQUI_EXPORT_CACHE_GB", "3.5e-6")
    return cache_directory()


def write(path, content=bytes(1000)):
    publish(path, content)
    release(path)
    time.sleep(0.011)  # a file's time has the grain of the kernel's tick


def flood(folder):
    for number in range(5):
        write(folder / f"flood{number}")


def names(folder):
    return {path.name for path in folder.iterdir() if not path.name.startswith(".equi_export")}


@settings(max_examples=10, deadline=None, derandomize=True)
@given(st.lists(st.sampled_from("abcdef"), min_size=5, max_size=10))
def test_the_entries_that_were_used_last_are_left(uses):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setenv("EQUI_EXPORT_CACHE_GB", "3.5e-6")
        for use in uses:
            mark_used(path := Path(name, use))
            time.sleep(0.011) if path.exists() else write(path)
            release(path)
        assert names(Path(name)) == set(list(dict.fromkeys(reversed(uses)))[:3])


def test_files_that_we_did_not_write_and_an_earlier_releases_packages_stay(folder):
    (folder / "packages").mkdir()
    theirs = [folder / f"{'0' * 32}.py", folder / "packages" / f"{'0' * 32}.pt2"]
    for path in theirs:
        path.write_bytes(bytes(9000))
        os.utime(path, (0, 0))
    flood(folder)
    assert all(path.exists() for path in theirs)
    assert names(folder) == {theirs[0].name, "packages", "flood2", "flood3", "flood4"}


def test_an_entry_stays_for_as_long_as_a_process_holds_it(folder):
    publish(folder / "ours", bytes(1000))
    write(folder / "theirs")
    code = "import sys, pathlib, equi_export.ledger as l; l.mark_used(pathlib.Path(sys.argv[1])); print(); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code, folder / "theirs"], cwd=ROOT, **pipes) as other:
        other.stdout.readline()
        flood(folder)
        assert names(folder) == {"ours", "theirs", "flood4"}
        other.kill()
    flood(folder)
    assert names(folder) == {"ours", "flood3", "flood4"}


@needs_their_torch
@pytest.mark.parametrize(("dumps", "is_kept"), [(pickle.dumps, True), (ForkingPickler.dumps, False)])
def test_a_package_stays_while_it_is_loaded_and_for_good_once_a_pickle_names_it(dumps, is_kept, folder, tmp_path):
    write(path := folder / "entry.pt2", unpacked("mace-1.pt2", tmp_path).read_bytes())
    package = equi_export.load(path)
    assert len(pickled := dumps(package)) < 1000
    flood(folder)
    package.save(tmp_path / "copy.pt2")
    del package
    gc.collect()
    flood(folder)
    assert path.exists() == is_kept
    if is_kept:
        assert pickle.loads(pickled).manifest == equi_export.load(tmp_path / "copy.pt2").manifest


@pytest.mark.parametrize("size", ["5 GB", "-1", "nan", "1,5"])
def test_a_size_that_is_no_number_of_gigabytes_is_refused(size, monkeypatch):
    monkeypatch.setenv("EQUI_EXPORT_CACHE_GB", size)
    with pytest.raises(ValueError, match="EQUI_EXPORT_CACHE_GB must be a number"):
        cache_directory()
