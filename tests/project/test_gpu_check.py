"""The GPU check, rehearsed with the packages that are installed. scripts/rehearse-gpu-check.sh uses the bundle."""

import json

from benchmarks import gpu_check
from equi_export.package.archive import read_manifest
from tests.gpu_support import ON_A_GPU, simulated_only

pytestmark = ON_A_GPU


@simulated_only
def test_the_gpu_check_passes_its_rehearsal(cuda_package, tmp_path):
    [work] = {cuda_package(tabulate=tabulate).parents[1] for tabulate in (False, True)}
    options = ["--rehearse", "--model", "mp0", "toy", "--work", str(work), "--out", str(tmp_path)]
    assert gpu_check.main([*options, "--stages", "layers", "exact", "e3nn", "tabulated"]) == 0

    rows = list(map(json.loads, (tmp_path / "results.jsonl").read_text().splitlines()))
    found = ", ".join(row.get("case", row["kind"]) for row in rows).split(", stage, ")
    assert found == ["package, call, ASE step, profile", "call, profile", "package, call, profile", "stage"]
    assert [row["stage"] for row in rows if row["kind"] == "stage"] == ["tabulated", "e3nn", "exact", "layers"]
    assert all(row["error"] < 5e-5 and row["seconds"] > 0 for row in rows if row["kind"] == "time")
    assert all(row["kernels"] for row in rows if row["kind"] == "profile")
    assert rows[0].get("kernel_forms") == read_manifest(cuda_package()).get("kernel_forms")
    layers = json.loads((work / "layers/results.json").read_text())["rows"]
    assert sum("seconds" in row for row in layers) == 8, layers
