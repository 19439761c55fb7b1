"""`equi-export run` after a kill, a full disk or a bad frame."""

import re
import shutil
import signal
import subprocess
import time

import ase.db
import ase.io
import numpy as np
import pytest

from equi_export.screening import output
from equi_export.screening.first_release import is_read_as_before
from equi_export.screening.sources import Source, source_frames
from tests.screening.running import COMMAND, CRYSTAL, ION_INPUTS, WATER, files_limited_to, run
from tests.support import ROOT, water
from tests.workloads import perovskite

__all__ = ["run"]

SUFFIXES = ["extxyz", "extxyz.gz", "traj", "db"]


def write_frames(path, count):
    frames = [water() if n % 3 else perovskite(1) for n in range(count)]
    for n, atoms in enumerate(frames):
        atoms.rattle(0.02, seed=n)
    ase.io.write(path, frames)
    return path


def contents(path):
    """Each frame's exact numbers, and its id in a database."""
    if path.suffix == ".db":
        rows = ase.db.connect(path).select("source_index>=0", sort="id")
        return [(row.id, row.source_index, row.energy, row.forces.tolist()) for row in rows]
    frames = ase.io.read(path, ":")
    return [(f.info["source_index"], str(f.symbols), f.get_potential_energy(), f.get_forces().tolist()) for f in frames]


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_killed_run_resumes_to_the_frames_of_an_unbroken_one(suffix, run, package, tmp_path):
    arguments = [write_frames(tmp_path / "in.xyz", 300), "--batch-atoms", "10"]
    journal = tmp_path / f"out.partial.{suffix}.journal"
    with subprocess.Popen(
        [*COMMAND, "run", "-q", package.path, *arguments, "-o", tmp_path / f"out.{suffix}"], cwd=ROOT
    ) as child:
        try:
            while not journal.exists() or journal.read_bytes().count(b"\n") < 10:
                assert child.poll() is None
                time.sleep(0.002)
            child.send_signal(signal.SIGSTOP)
            assert "another run is still writing" in run(*arguments, "--resume", output=f"out.{suffix}")
        finally:
            child.kill()
    assert not (tmp_path / f"out.{suffix}").exists()
    run(*arguments, "--resume", output=f"out.{suffix}")
    assert 18 <= int(re.search(r"(\d+) frames \[", run.messages)[1]) < 300  # where the progress bar starts
    run(*arguments, output=f"unbroken.{suffix}")
    assert len(expected := contents(tmp_path / f"unbroken.{suffix}")) == 300
    assert contents(tmp_path / f"out.{suffix}") == expected
    assert not list(tmp_path.glob("*partial*"))


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("lost_lines", [1, 4, 19])
def test_a_batch_that_the_journal_lacks_is_not_doubled(suffix, lost_lines, run, tmp_path, monkeypatch):
    """A kill may come between a batch and its checkpoint, or inside either."""
    arguments = [write_frames(tmp_path / "in.xyz", 57), "--batch-atoms", "11"]
    run(*arguments, output=f"unbroken.{suffix}")
    with monkeypatch.context() as patch:
        patch.setattr(output.PartialOutput, "finish", lambda self: signal.default_int_handler(signal.SIGINT, None))
        assert ": 57 frames" in run(*arguments, output=f"out.{suffix}")
    partial, journal = tmp_path / f"out.partial.{suffix}", tmp_path / f"out.partial.{suffix}.journal"
    lines = journal.read_text().splitlines(keepends=True)
    assert len(lines) == 20
    journal.write_text("".join(lines[:-lost_lines]) + lines[-lost_lines][:30])
    if suffix != "db":
        partial.write_bytes(partial.read_bytes() + b"3\nhalf a fra")
    run(*arguments, "--resume", output=f"out.{suffix}")
    assert contents(tmp_path / f"out.{suffix}") == contents(tmp_path / f"unbroken.{suffix}")


@pytest.mark.slow
@pytest.mark.parametrize("suffix", SUFFIXES)
def test_a_full_disk_leaves_whole_frames_rightly_counted(suffix, run, tmp_path):
    arguments = [write_frames(tmp_path / "in.xyz", 90), "--batch-atoms", "30"]
    run(*arguments, output=f"unbroken.{suffix}")
    expected, size = contents(tmp_path / f"unbroken.{suffix}"), (tmp_path / f"unbroken.{suffix}").stat().st_size
    counts = []
    for share in np.linspace(0.7, 0.95, 4):
        with files_limited_to(int(share * size)):
            messages = run(*arguments, "--resume", "--keep-going", output=f"out.{suffix}")
        counts.append(int(re.search(r"disk full\?\n.*: (\d+) frames", messages)[1]))
        assert contents(tmp_path / f"out.partial.{suffix}") == expected[: counts[-1]]
    assert 0 < counts[0] < counts[-1] < 90
    run(*arguments, "--resume", output=f"out.{suffix}")
    assert contents(tmp_path / f"out.{suffix}") == expected


@pytest.mark.slow
def test_a_run_goes_on_after_its_bad_frame_is_mended_but_not_after_other_changes(run, package_file, tmp_path):
    source = tmp_path / "in.xyz"
    source.write_text(WATER + CRYSTAL + WATER.replace("O ", "Qq ") + CRYSTAL)
    assert "--resume goes on" in run(source)
    source.write_text(CRYSTAL + CRYSTAL + WATER + CRYSTAL)
    assert "are not those of the unfinished run" in run(source, "--resume")
    source.write_text(WATER + CRYSTAL + WATER + CRYSTAL)
    assert "another package" in run(source, "--resume", package=package_file("multi-head"))
    assert "another --format" in run(source, "--resume", "--format", "extxyz")
    assert [len(frame) for frame in run(source, "--resume")] == [3, 2, 3, 2]
    assert "starts at the first frame" not in run.messages
    assert len(run(source, "--resume")) == 4
    assert "starts at the first frame" in run.messages


@pytest.mark.slow
def test_frames_skipped_before_a_stop_are_listed_again(run, tmp_path):
    (tmp_path / "in.xyz").write_text(WATER.replace("O ", "Qq ") + WATER * 20)
    run(tmp_path / "in.xyz@1", output=".loads-the-package.xyz")
    with files_limited_to(5000):
        assert "disk full" in run(tmp_path, "--keep-going", "--batch-atoms", "6")
    messages = run(tmp_path, "--resume")  # the folder now holds the partial file too
    assert re.search(r"skipped .*in\.xyz, frame 1: 'Qq'", messages)
    assert "skipped 1 of 21 frames" in messages
    assert [frame.info["source_index"] for frame in ase.io.read(tmp_path / "out.extxyz", ":")] == list(range(1, 21))


@pytest.mark.slow
def test_a_partial_file_that_has_lost_frames_is_not_resumed(run, tmp_path):
    (tmp_path / "in.xyz").write_text(WATER * 2 + "1\n\nQq 0 0 0\n")
    run(tmp_path / "in.xyz")
    (tmp_path / "out.partial.extxyz").write_text(WATER)
    assert "shorter than when it was written" in run(tmp_path / "in.xyz", "--resume", "--keep-going")


@pytest.mark.slow
def test_a_journal_that_cannot_be_written_loses_no_frame(run, tmp_path):
    (tmp_path / "in.xyz").write_text((WATER + "1\n\nQq 0 0 0\n" * 20) * 6)
    arguments = [tmp_path / "in.xyz", "--keep-going", "--batch-atoms", "23"]
    assert "skipped 120 of 126" in run(*arguments, output="unbroken.extxyz")
    with files_limited_to((tmp_path / "unbroken.extxyz").stat().st_size + 1000):  # the journal outgrows the frames
        kept = int(re.search(r"disk full\?\n.*: (\d+) frames", run(*arguments))[1])
    assert 0 < len(contents(tmp_path / "out.partial.extxyz")) == kept < 6
    assert run(*arguments, "--resume").count("'Qq' is not an element") == 120
    assert contents(tmp_path / "out.extxyz") == contents(tmp_path / "unbroken.extxyz")


@pytest.fixture
def first_release(package, tmp_path, monkeypatch):
    """A folder in which the first release stopped at a bad frame, once after XYZ frames and once after a PDB's."""
    shutil.copytree(ROOT / "tests/stored/unfinished-runs-1", tmp_path, dirs_exist_ok=True)
    for journal in tmp_path.glob("*.journal"):
        journal.write_text(re.sub(r'(?<="package": ")[^"]*', package.manifest["checksum"], journal.read_text()))
    (tmp_path / "last.xyz").write_text(CRYSTAL)
    monkeypatch.chdir(tmp_path)


@pytest.mark.slow
def test_a_run_of_the_first_release_goes_on(first_release, run, tmp_path):
    done = (tmp_path / "xyz.partial.extxyz").read_text()
    assert [len(frame) for frame in run("in.xyz", "last.xyz", "--resume", output="xyz.extxyz")] == [3, 2, 2]
    assert "first frame" not in run.messages
    assert (tmp_path / "xyz.extxyz").read_text().startswith(done)
    assert len(run("last.xyz", output="xyz.extxyz")) == 1  # its frames count as earlier results


@pytest.mark.slow
def test_frames_that_the_first_release_misread_are_computed_again(first_release, run):
    frames = run("in.pdb", "last.xyz", "--resume", output="pdb.extxyz")
    assert [(len(frame), frame.pbc.all()) for frame in frames] == [(2, True)] * 3
    assert "earlier release" in run.messages


@pytest.mark.parametrize(
    ("comment", "is_same"), [("charge=-1 spin=2", True), ("Charge=-1", False), ("by=O'Neil charge=-1", False)]
)
def test_so_are_those_whose_charge_it_passed_over(comment, is_same, tmp_path):
    (tmp_path / "in.xyz").write_text(WATER.replace("water", comment))
    [source] = source_frames([Source(tmp_path / "in.xyz")], None, [], print)
    manifest = {"extra_inputs": ION_INPUTS, "dtype": "float64"}
    assert is_read_as_before(manifest, iter([source]), output.Progress().after(source)) == is_same
