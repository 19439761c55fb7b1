"""scripts/test-install.sh goes further, and exports a model from an installed wheel."""

import shutil
import subprocess
import sys
import zipfile

from tests.support import ROOT


def test_the_wheel_holds_every_source_file(tmp_path):
    shutil.copytree(ROOT / "equi_export", tmp_path / "equi_export", ignore=shutil.ignore_patterns("__pycache__"))
    sources = {str(path.relative_to(tmp_path)) for path in tmp_path.rglob("*") if path.is_file()}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path)
    code = "from setuptools.build_meta import build_wheel; build_wheel('dist')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("dist/*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if name.startswith("equi_export/")} == sources
