"""`pair_style equi_export` in PyPI's LAMMPS, against MACECalculator."""

import contextlib
import re
import shlex
import shutil
import zipfile

import numpy as np
import pytest
from ase import Atoms

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.lammps.plugin import _find
from equi_export.package.archive import read_manifest, write_package
from tests.compiler.small_potentials import LOCAL_STEPS, Assembled, onto_neighbours
from tests.lammps.launch import PYPI_PREFIX, run_lmp, write_data
from tests.lammps.scripts import (
    assert_recorded_matches,
    assert_systems_match,
    errors_of,
    needs_lammps,
    record,
    run,
    start,
    without_exchanges,
)
from tests.support import ROOT, snippets
from tests.workloads import mace_calculator, perovskite

pytestmark = [needs_lammps, pytest.mark.slow]


@pytest.fixture(scope="module")
def reference(mace):
    return mace_calculator(mace("three layers"))


def test_four_commands_lead_from_a_model_to_a_run_on_two_ranks(three_layers, plugin, reference, tmp_path):
    for made in (three_layers, plugin, ROOT / "examples/in.lammps"):  # the fixtures ran the second and third command
        shutil.copy(made, tmp_path)
    write_data(tmp_path / "structure.data", perovskite(2))
    install, _, _, launch = map(shlex.split, snippets("docs/lammps.md", "sh").splitlines()[:4])
    assert (install[:2], launch[:4]) == (["pip", "install"], ["mpiexec", "-n", "2", "lmp"])
    done = run_lmp(2, *launch[4:], folder=tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    first = re.search(r"Step +Temp +PotEng.*\n +0 +\S+ +(\S+)", done.stdout)[1]
    assert float(first) == pytest.approx(reference.get_potential_energy(perovskite(2)), rel=1e-7)


@pytest.mark.parametrize("ranks", [1, 2, 4])
def test_three_layers_match_on_any_number_of_ranks(ranks, plugin, three_layers, reference, tmp_path):
    assert equi_export.load(three_layers).manifest["exchanges"] == [40, 40]
    assert_systems_match(ranks, plugin, three_layers, reference, 1e-8, tmp_path)


def test_a_tabulated_float32_package_matches(plugin, package_file, mace, tmp_path):
    assert_systems_match(
        2, plugin, package_file("multi-head"), mace_calculator(mace("multi-head"), head="second"), 5e-5, tmp_path
    )


def test_a_users_own_potential_that_also_sums_onto_neighbours_matches(plugin, tmp_path, float64):
    steps = [LOCAL_STEPS[name][0] for name in ("ordered pairs, and a length from components", "attention")]
    package = equi_export.export(Assembled(onto_neighbours, *steps, layers=4, elements=(8, 22, 38)))
    assert len(package.manifest["exchanges"]) == 3
    for path in (package.path, without_exchanges(package.path, tmp_path)):
        assert_systems_match(2, plugin, path, Calculator(package), 1e-8, tmp_path)


def test_it_stays_right_through_what_simulations_do(plugin, three_layers, reference, tmp_path):
    write_data(tmp_path / "data", perovskite(3))
    coefficients = f"pair_style equi_export\npair_coeff * * {three_layers} O Ti Sr"
    stages = {
        "npt": "timestep 0.0005\nvelocity all create 900 1\n"
        "fix 1 all npt temp 900 900 0.1 aniso 0 0 1\nrun 20\nunfix 1",
        "balanced": "comm_style tiled\nfix 1 all nve\nfix 2 all balance 5 0.9 rcb\nrun 20\nunfix 2\nunfix 1",
        "restarted": f"write_restart saved\nclear\nread_restart saved\n{coefficients}",
        "minimised": "minimize 0 0 3 6",
        "overlaid": "pair_style hybrid/overlay equi_export zbl 2 3\npair_coeff * * zbl 9 9\n"
        f"pair_coeff * * equi_export {three_layers} O Ti Sr",
        "zbl": "pair_style zbl 2 3\npair_coeff * * 9 9",
        "repeated": coefficients.replace("O Ti Sr", "O Ti O"),
    }
    run(
        2,
        plugin,
        start(three_layers, "data") + "".join(f"{text}\n{record(name)}" for name, text in stages.items()),
        tmp_path,
    )
    found = [assert_recorded_matches(tmp_path, name, reference, 1e-8) for name in list(stages)[:4]]
    assert found[0].get_volume() != pytest.approx(perovskite(3).get_volume(), rel=1e-6)
    assert reference.get_potential_energy(found[3]) < reference.get_potential_energy(found[2])
    assert_recorded_matches(tmp_path, "overlaid", reference, 1e-8, extra="zbl")
    assert_recorded_matches(tmp_path, "repeated", reference, 1e-8, elements=("O", "Ti", "O"))


def test_a_type_named_null_is_left_to_another_style(plugin, three_layers, reference, tmp_path):
    write_data(tmp_path / "data", atoms := perovskite(2))
    script = f"""units metal\nread_data data\npair_style hybrid equi_export zero 3
pair_coeff * * equi_export {three_layers} O Ti NULL\npair_coeff * 3 zero\n"""
    run(2, plugin, script + record("some"), tmp_path)
    expected = reference.get_potential_energy(atoms[atoms.numbers != 38])
    assert np.loadtxt(tmp_path / "some.totals")[0] == pytest.approx(expected, rel=1e-10)


def test_an_older_torchs_package_runs_and_elements_may_be_numbers(plugin, three_layers, reference, tmp_path):
    write_data(tmp_path / "data", perovskite(1))
    write_package(three_layers, {**read_manifest(three_layers), "torch": "2.1.0"}, tmp_path / "older.pt2")
    run(1, plugin, start("older.pt2", "data", "8 ti SR") + record("older"), tmp_path)
    assert_recorded_matches(tmp_path, "older", reference, 1e-8)


def test_a_bad_setup_is_one_clear_error(plugin, three_layers, tmp_path):
    write_data(tmp_path / "data", perovskite(2))
    manifest, whole = equi_export.load(three_layers).manifest, three_layers.read_bytes()
    changes = {"cpu": {"cpu_features": ["avx1024"]}, "newer": {"torch": "2.99.0"}, "global": {"local": False}}
    changes |= {"gpu": {"device": "cuda"}, "dipoles": {"has_energy": False}}
    answer = manifest["known_answer"]
    changes["wrong"] = {"known_answer": answer | {"outputs": answer["outputs"] | {"energies": [1.0] * 5}}}
    changes["unproven"] = {"torch": "2.1.0", "known_answer": None}
    for name, change in changes.items():
        write_package(three_layers, {**manifest, **change}, tmp_path / f"{name}.pt2")
    (tmp_path / "cut.pt2").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "flipped.pt2").write_bytes(whole[:99_999] + bytes([whole[99_999] ^ 1]) + whole[100_000:])
    good = start(three_layers, "data")
    cases = [
        (good.replace("metal", "electron"), "not `units electron`"),
        (good.replace("units", "newton off\nunits"), "needs `newton on`"),
        (start(three_layers, "data", "O Fe Sr"), "has no element Fe. It has H C O Ti Sr"),
        (start(three_layers, "data", "O Ti"), "an element for each of 3 atom types"),
        (start("absent.pt2", "data"), "absent.pt2 cannot be opened"),
        (start("cut.pt2", "data"), "is truncated, damaged"),
        (start("flipped.pt2", "data"), "is truncated, damaged"),
        (start("cpu.pt2", "data"), "needs the CPU feature avx1024"),
        (start("newer.pt2", "data"), "was built with torch 2.99.0"),
        (start("unproven.pt2", "data"), "was built with torch 2.1.0"),
        (start("wrong.pt2", "data"), "gives other energies than it did at export"),
        (start("global.pt2", "data"), "is not local"),
        (start("dipoles.pt2", "data"), "has no energy"),
        (start("gpu.pt2", "data"), "needs a CUDA GPU"),
    ]
    errors = errors_of(2, plugin, [script + "run 0" for script, _ in cases], tmp_path)
    assert [(message, error) for (_, message), error in zip(cases, errors) if message not in error] == []
    [line] = re.findall(r"^ERROR.*", run(2, plugin, cases[-1][0], tmp_path, succeeds=False), re.MULTILINE)
    assert cases[-1][1] in line


def test_a_failure_on_one_rank_in_mid_run_ends_them_all(plugin, package_file, tmp_path):
    write_data(tmp_path / "data", Atoms("OTi", positions=[(1, 1, 1), (2.1, 1, 1)], cell=[80, 20, 20], pbc=True))
    script = "group oxygen type 1\nfix 1 oxygen move linear 100 0 0\nrun 20\n"
    log = run(2, plugin, start(package_file("short-tables"), "data") + script, tmp_path, succeeds=False)
    assert re.search(r"ERROR on proc 0: .*atoms 1 and 2 are 0\.2 Angstrom apart", log), log


def test_a_plugin_from_a_source_tree_of_another_update_is_refused(tmp_path, capsys):
    [headers] = PYPI_PREFIX.glob("lib/*/site-packages/lammps/include/lammps")
    shutil.copytree(headers, tmp_path / "src")
    (tmp_path / "src/version.h").write_text('#define LAMMPS_VERSION "22 Jul 2025"\n')
    command = ["lammps-plugin", "-o", str(tmp_path / "other.so"), "--lammps", str(tmp_path)]
    assert cli.main(command) == 1
    assert "needs --mpi-include" in capsys.readouterr().err
    assert cli.main([*command, "--mpi-include", str(PYPI_PREFIX / "include")]) == 0
    log = run(2, tmp_path / "other.so", "", tmp_path, succeeds=False)
    assert "was built for LAMMPS 22 Jul 2025, and this is 22 Jul 2025 - Update 4." in log


@pytest.mark.parametrize(("update", "wheel"), [("", "0.2"), (" - Update 2", "2.0"), (" - Update 3", None)])
def test_condas_lammps_gets_the_headers_of_its_own_update(update, wheel, tmp_path, monkeypatch):
    for version in (f"2025.7.22.{number}" for number in ("0.2", "2.0", "4.0")):
        with zipfile.ZipFile(tmp_path / f"lammps-{version}-py3-none-any.whl", "w") as archive:
            archive.writestr("lammps/include/lammps/pair.h", version)
            if version.endswith("4.0"):  # as on PyPI
                archive.writestr("lammps/include/lammps/json.h", "")
            archive.writestr(f"lammps-{version}.dist-info/WHEEL", "Wheel-Version: 1.0")
            archive.writestr(
                f"lammps-{version}.dist-info/METADATA", f"Metadata-Version: 2.1\nName: lammps\nVersion: {version}"
            )
    for name in ("conda-meta/lammps-2025.07.22-cpu_0.json", "include/mpi.h", "lib/liblammps.so"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(f"\0\nMassively Parallel Simulator - 22 Jul 2025{update}\n\n\0")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    refusal = pytest.raises(OSError, match=r"could not download lammps==2025.7.22.3.\*. Name the source tree")
    with contextlib.nullcontext() if wheel else refusal:
        own, with_json, _ = _find(tmp_path, None, tmp_path / "downloads").includes
        assert (own / "pair.h").read_text() == f"2025.7.22.{wheel}"
        assert (with_json / "json.h").exists()
