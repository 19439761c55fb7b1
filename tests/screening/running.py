"""What the tests of `equi-export run` share."""

import contextlib
import functools
import resource
import sys

import ase.io
import pytest

from equi_export import cli
from equi_export.ase import Calculator
from equi_export.package import loader
from equi_export.structures.extras import extras_of
from tests.support import properties

COMMAND = [sys.executable, "-c", "import sys; from equi_export import cli; sys.exit(cli.main())"]
WATER = "3\nwater\nO 0 0 0.1\nH 0 0.8 -0.5\nH 0 -0.7 -0.4\n"
CRYSTAL = '2\nLattice="4 0 0 0 4 0 0 0 4"\nTi 0 0 0\nO 2 0.3 0\n'
ION_INPUTS = [
    {"name": "total_charge", "key": "charge", "default": 0.0, "integer": True},
    {"name": "total_spin", "key": "spin", "default": 1.0, "integer": True},
]
_load_once = functools.cache(loader.load)


@pytest.fixture
def run(package, tmp_path, capsys, monkeypatch):
    """`run(*arguments)` returns the frames of the output, or the messages of a run that failed."""
    # Most of a small run's time would go to loading its package again.
    monkeypatch.setattr(loader, "load", lambda path, device=None: _load_once(path, device))

    def run(*arguments, output="out.extxyz", package=package.path):
        status = cli.main(["run", "-o", str(tmp_path / output), str(package), *map(str, arguments)])
        run.messages = capsys.readouterr().err
        return run.messages if status else ase.io.read(tmp_path / output, ":")

    return run


@pytest.fixture
def run_text(run, tmp_path):
    def run_text(name, text, *options, **keywords):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return run(tmp_path / name, *options, **keywords)

    return run_text


@contextlib.contextmanager
def files_limited_to(size):
    """Writes past `size` fail part-way, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def charge_and_spin(atoms, keys=None):
    """What a model with the inputs of MACE-OMOL is given for this structure."""
    return tuple(values[0] for values in extras_of(atoms, {"extra_inputs": ION_INPUTS, "dtype": "float64"}, keys or {}))


def assert_labelled(frames, expected, package, tolerance=1e-6):
    """The default tolerance is for a file with 8 decimals."""
    assert not isinstance(frames, str), frames
    calculator = Calculator(package, skin=0)  # edges in the order of a fresh list, so float32 sums round alike
    for frame, atoms in zip(frames, expected, strict=True):
        assert (frame.numbers.tolist(), frame.pbc.tolist()) == (atoms.numbers.tolist(), atoms.pbc.tolist())
        for name, value in properties(calculator, atoms).items():
            assert frame.calc.results[name] == pytest.approx(value, abs=tolerance)
