"""The package that most tests share is exported from this wheel too."""

from tests.support import ROOT


def test_the_wheel_holds_every_source_file(installed_wheel):
    def files(root):
        paths = (root / "equi_export").rglob("*")
        return {path.relative_to(root) for path in paths if path.is_file() and "__pycache__" not in path.parts}

    assert files(installed_wheel) == files(ROOT)
