import os

# Two test processes on two cores: an idle thread that spins takes its time from the other process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
if not os.path.exists("/dev/nvidiactl") and "EQUI_EXPORT_SIMULATED_GPU" not in os.environ:
    os.environ.setdefault("TRITON_INTERPRET", "1")

import filelock
import hypothesis
import pytest
import torch

pytest_plugins = ["tests.mace_fixtures", "tests.flux_fixtures"]
_COMPILING_FIXTURES = {"package_file", "three_layers", "plugin", "cuda_package"}

torch.serialization.add_safe_globals([slice])  # e3nn 0.4.4 does not import without it
# No shrinking: each new example may compile kernels.
hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=12,
    phases=[hypothesis.Phase.explicit, hypothesis.Phase.generate],
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded_and_isolated():
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    yield
    torch.set_default_dtype(torch.float32)
    torch.set_num_threads(threads)


@pytest.fixture
def float64():
    torch.set_default_dtype(torch.float64)


@pytest.fixture(scope="session")
def shared_file(tmp_path_factory):
    """`shared_file(name, write)` is a file that `write(path)` makes once for all test processes."""
    base = tmp_path_factory.getbasetemp()
    folder = base.parent if "PYTEST_XDIST_WORKER" in os.environ else base

    def get(name, write):
        with filelock.FileLock(folder / f"{name}.lock"):
            if not (folder / name).exists():
                write(folder / name)
        return folder / name

    return get


@pytest.hookimpl(tryfirst=True)  # before -m selects by the marks
def pytest_collection_modifyitems(items):
    for item in items:
        needs_another_environment = item.get_closest_marker("gpu") or item.path.parent.name == "families"
        if needs_another_environment or _COMPILING_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Fail a quick test if it, or a fixture of its own, compiles a package."""
    with pytest.MonkeyPatch.context() as patch:
        if not item.get_closest_marker("slow"):
            patch.setattr("equi_export.compiler.pipeline.build", lambda *_: pytest.fail("it compiles: mark it slow"))
        return (yield)
