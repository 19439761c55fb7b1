"""The package as a file, and the command line."""

import copy
import json
import os
import shlex
import zipfile

import pytest
import torch

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.package.archive import write_package
from equi_export.potentials.hashing import weights_hash
from tests.support import ROOT, assert_matches, graph, run_python, snippets
from tests.workloads import perovskite

NEWER_TORCH = ROOT / ".venv-cuda-2.14.1"


@pytest.mark.slow
def test_loading_needs_only_torch_and_no_compiler(package):
    code = """
import sys, torch, equi_export
inputs = torch.tensor([8]), torch.zeros(2, 0, dtype=torch.int64), torch.zeros(0, 3).double(), torch.tensor([True])
assert equi_export.load(sys.argv[1])(*inputs)["energies"].shape == (1,)
"""
    blocked = ["e3nn", "cuequivariance", "cuequivariance_torch", "mace", "ase"]
    run_python(code, package.path, blocked=blocked, env={**os.environ, "PATH": "", "CXX": "no-such-compiler"})


@pytest.mark.slow
def test_the_stock_loader_sees_the_manifest(package):
    metadata = torch._C._aoti.AOTIModelPackageLoader.load_metadata_from_package(str(package.path), "model")
    assert float(metadata["equi_export.cutoff"]) == 6.0
    assert json.loads(metadata["equi_export.elements"]) == [1, 6, 8, 22, 38]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format": 99}, "has format 99.*Upgrade"),
        ({"torch": "9.1.0"}, r"built with torch 9\.1\.0.*equi-export compile"),
        ({"cpu_features": ["avx1024"]}, r"lacks \(avx1024\).*equi-export compile"),
        ({"platform": "Linux-riscv64"}, "built for Linux-riscv64"),
        ({"device": "cuda", "gpu_architecture": "sm_10"}, "needs a CUDA GPU|built for sm_10"),
    ],
)
def test_a_package_for_another_machine_is_refused(change, message, package, tmp_path):
    with pytest.raises(equi_export.PackageError, match=rf"other\.pt2 .*({message})"):
        equi_export.load(changed(package, tmp_path, **change))


def changed(package, folder, **change):
    write_package(package.path, {**package.manifest, **change}, folder / "other.pt2")
    return folder / "other.pt2"


@pytest.mark.slow
@pytest.mark.parametrize("version", [torch.__version__, "2.1.0"])
def test_a_package_opens_only_if_its_known_answer_holds(version, package, tmp_path):
    assert equi_export.load(changed(package, tmp_path, torch=version)).manifest["torch"] == version
    answer = copy.deepcopy(package.manifest["known_answer"])
    assert abs(answer["outputs"]["forces"][0][0]) > 1e-3
    answer["outputs"]["forces"][0][0] += 1e-6
    with pytest.raises(equi_export.PackageError, match=r"gives other forces than it did at export, by 1e-06"):
        equi_export.load(changed(package, tmp_path, torch=version, known_answer=answer))


@pytest.mark.slow
def test_the_manifest_names_the_source_model(package, mace):
    model = mace("mp0")
    assert package.manifest["source"]["sha256"] == weights_hash(model)
    assert package.manifest["source"]["name"] == "mace.modules.models.ScaleShiftMACE"
    next(model.parameters()).data[0] += 1e-12
    assert package.manifest["source"]["sha256"] != weights_hash(model)
    assert (package.manifest["local"], package.manifest["layers"], package.manifest["size_limits"]) == (True, 2, [])


@pytest.mark.slow
def test_a_damaged_package_is_refused(package, tmp_path):
    whole, path = package.path.read_bytes(), tmp_path / "damaged.pt2"
    middle = len(whole) // 2
    for content in (b"", whole[:middle], whole[:middle] + bytes([whole[middle] ^ 1]) + whole[middle + 1 :]):
        path.write_bytes(content)
        with pytest.raises(equi_export.PackageError, match=r"damaged\.pt2 is truncated, damaged"):
            equi_export.load(path)
    with zipfile.ZipFile(package.path) as source, zipfile.ZipFile(path, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name) + b"\0" * name.endswith(".so"))
    with pytest.raises(equi_export.PackageError, match="altered after export"):
        equi_export.load(path)


@pytest.mark.slow
def test_inspect(package_file, capsys):
    path = str(package_file("multi-head"))
    capsys.readouterr()
    assert cli.main(["inspect", path]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert {"head second", "elements H C O Ti Sr", "dtype float32", "edge_vectors: float32 [E, 3]"} <= set(lines)
    assert cli.main(["inspect", path, "--json"]) == 0
    assert json.loads(capsys.readouterr().out) == equi_export.load(path).manifest


def test_the_command_names_what_is_wrong_with_a_file(tmp_path, capsys):
    torch.save({"weight": torch.ones(1)}, tmp_path / "checkpoint.pt")
    (tmp_path / "text.model").write_text("not a model")
    for name, message in [
        ("absent.model", "No such file"),
        ("checkpoint.pt", "not a whole model"),
        ("text.model", "damaged"),
    ]:
        assert cli.main(["compile", str(tmp_path / name), "-o", str(tmp_path / "out.pt2")]) == 1
        assert message in capsys.readouterr().err
    assert cli.main(["inspect", str(tmp_path / "checkpoint.pt")]) == 1
    assert "no equi_export manifest" in capsys.readouterr().err


@pytest.mark.slow
def test_the_readmes_commands(package, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    package.save("mace.pt2")
    perovskite(1).write("structures.xyz")
    exports = []
    monkeypatch.setattr(equi_export, "export", lambda model, **options: exports.append(options))
    torch.save(torch.nn.Identity(), "mace.model")
    commands = [shlex.split(line, comments=True) for line in snippets("README.md", "sh").splitlines()]
    assert [cli.main(words[1:]) for words in commands if words[0] == "equi-export"] == [0, 0, 0]
    assert exports[0]["tabulate"] is None
    assert "forces" in (tmp_path / "results.extxyz").read_text()


@pytest.mark.slow
def test_a_manifest_of_format_1_is_still_understood(package, tmp_path):
    stored = json.loads((ROOT / "tests/stored/manifest-1.json").read_text())
    machine = {field: package.manifest[field] for field in ("torch", "platform", "cpu_features")}
    with zipfile.ZipFile(package.path) as source, zipfile.ZipFile(tmp_path / "bare.pt2", "w") as target:
        for name in source.namelist():
            content = source.read(name)
            if name.endswith("wrapper_metadata.json"):
                content = json.dumps({k: v for k, v in json.loads(content).items() if not k.startswith("equi_export")})
            target.writestr(name, content)
    write_package(tmp_path / "bare.pt2", stored | machine, tmp_path / "old.pt2")
    assert_matches(*(Calculator(one).get_forces(perovskite(1)) for one in (tmp_path / "old.pt2", package)))
    assert cli.main(["inspect", str(tmp_path / "old.pt2")]) == 0
    write_package(tmp_path / "bare.pt2", stored | machine | {"torch": "2.1.0"}, tmp_path / "older.pt2")
    with pytest.raises(equi_export.PackageError, match=r"built with torch 2\.1\.0"):  # it has no known answer
        equi_export.load(tmp_path / "older.pt2")


@pytest.mark.slow
@pytest.mark.skipif(not NEWER_TORCH.exists(), reason="needs scripts/environment.sh cuda, for its torch 2.14")
def test_a_package_opens_under_a_newer_torch(package, tmp_path):
    torch.save(inputs := graph(perovskite(1), 6.0), tmp_path / "tensors.pt")
    code = """
import sys, torch, equi_export
package = equi_export.load(sys.argv[1])
assert torch.__version__ > package.manifest["torch"].partition("+")[0] + ".99", torch.__version__
torch.save(package(*torch.load(sys.argv[2])), sys.argv[2])
"""
    [packages] = NEWER_TORCH.glob("lib/*/site-packages")
    run_python(code, package.path, tmp_path / "tensors.pt", env={**os.environ, "PYTHONPATH": str(packages)})
    assert_matches(torch.load(tmp_path / "tensors.pt"), package(*inputs))
