"""A file is replaced whole, or not at all."""

import os

import pytest

from equi_export.kernels.cache import publish
from tests.screening.running import files_limited_to


def test_a_cache_entry_that_does_not_fit_leaves_the_earlier_one_and_no_scratch_file(tmp_path):
    publish(tmp_path / "entry", b"earlier")
    with files_limited_to(100), pytest.raises(OSError, match="too large"):
        publish(tmp_path / "entry", bytes(1000))
    assert {path.name: path.read_bytes() for path in tmp_path.glob("*entry*")} == {"entry": b"earlier"}


def test_no_umask_lets_others_write_to_a_cache_entry(tmp_path):
    before = os.umask(0)
    try:
        publish(tmp_path / "entry", b"code")
    finally:
        os.umask(before)
    assert (tmp_path / "entry").stat().st_mode & 0o777 == 0o600
