"""What users have in the place of a model, and the models that are hard to open."""

import io
import re
import zipfile

import pytest
import torch
from ase import Atoms
from ase.calculators.mixing import SumCalculator

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from equi_export.potentials.model_files import load_model
from equi_export.potentials.sources import model_of
from tests.support import assert_matches, frozen_subject, graph, properties, properties_of_outputs, small_mace
from tests.workloads import mace_calculator, perovskite


def test_a_calculator_gives_its_model_and_its_head(mace, model_file):
    calculator = mace_calculator(mace("multi-head"), head="second")
    assert model_of(calculator, None) == (calculator.models[0], "second")
    assert type(model_of(str(model_file("mp0")), None)[0]).__name__ == "ScaleShiftMACE"
    for source, head, message in [
        (calculator, "first", "uses the head 'second'"),
        (SumCalculator([calculator]), None, "dispersion=True"),
        (mace_calculator(mace("mp0"), energy_units_to_eV=27.2), None, "converts its model's units"),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            equi_export.export(source, head=head)


def test_a_model_that_was_saved_from_a_gpu_opens_without_one(mace, tmp_path, monkeypatch):
    save, changed = torch.jit.save, []

    def save_as_on_a_gpu(module, target):
        save(module, plain := io.BytesIO())
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(target, "w") as copy:
            for name in source.namelist():
                content = source.read(name).replace(b"X\x03\0\0\0cpu", b"X\x06\0\0\0cuda:0")
                changed.append(content != source.read(name))
                copy.writestr(name, content)

    monkeypatch.setattr(torch.jit, "save", save_as_on_a_gpu)
    monkeypatch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:0")
    torch.save(mace("mp0"), tmp_path / "gpu.model")
    monkeypatch.undo()
    assert any(changed)
    if not torch.cuda.is_available():
        with pytest.raises(RuntimeError, match="CUDA"):
            torch.load(tmp_path / "gpu.model", map_location="cpu", weights_only=False)
    calculators = [mace_calculator(model) for model in (load_model(tmp_path / "gpu.model"), mace("mp0"))]
    assert_matches(*(properties(one, perovskite(1)) for one in calculators))


@pytest.mark.slow
def test_a_model_with_features_above_its_harmonics_matches_as_it_was_built():
    model, atoms = small_mace(hidden="4x0e+4x1o+4x2e", max_ell=1, correlation=2), perovskite(1)
    subject, _ = frozen_subject(model)
    assert_matches(subject.module(*graph(atoms, 6.5)), subject.reference(*graph(atoms, 6.5)))
    assert_matches(
        properties_of_outputs(subject.module(*graph(atoms, 6.5)), atoms), properties(mace_calculator(model), atoms)
    )


def test_the_command_names_what_it_cannot_use(mace, tmp_path, capsys, monkeypatch):
    from mace.calculators import foundations_models
    from mace.calculators.lammps_mliap_mace import LAMMPS_MLIAP_MACE

    def offline(name):
        raise OSError("the network is unreachable")

    monkeypatch.setattr(foundations_models, "download_mace_mp_checkpoint", offline)
    monkeypatch.chdir(tmp_path)
    torch.save(LAMMPS_MLIAP_MACE(mace("mp0")), "mace.model-mliap_lammps.pt")
    for name, part, attribute in (("old.model", "interactions.1", "avg_num_neighbors"), ("older.model", "", "r_max")):
        delattr((model := mace("mp0")).get_submodule(part), attribute)
        torch.save(model, name)
    for name, message in [
        ("old.model", "the model itself cannot run here: .*avg_num_neighbors.*another release"),
        ("older.model", "the model itself cannot run here: .*r_max"),
        ("mace.model-mliap_lammps.pt", "was made for LAMMPS.*NAME.model"),
        ("medium", "could not fetch or open medium: the network is unreachable"),
        ("mediun", "there is no file mediun.*medium-omat-0"),
    ]:
        assert cli.main(["compile", name, "-o", "out.pt2", "-q"]) == 1
        assert re.search(message, capsys.readouterr().err), name


def test_an_unknown_element_is_named_by_its_symbol(package):
    with pytest.raises(ValueError, match=r"holds Au, which the model lacks\. It has H C O Ti Sr"):
        Calculator(package).get_forces(Atoms("OAu", positions=[(0, 0, 0), (2, 0, 0)]))
