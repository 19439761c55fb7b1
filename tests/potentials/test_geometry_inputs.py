"""An adapter that asks for the positions and the cell."""

import numpy as np
import pytest
import torch
from ase.calculators.calculator import Calculator, all_changes
from ase.calculators.fd import calculate_numerical_forces, calculate_numerical_stress

import equi_export
from equi_export.compiler.verification.potentials import verify_potential
from equi_export.structures.extras import extras_of
from tests.compiler.small_potentials import Assembled, Edges, convolution
from tests.support import assert_matches, frozen_subject, graph, properties_of_outputs, water


class Waves(torch.nn.Module):
    """Charges from a convolution, which interact through the three longest waves of the cell."""

    def __init__(self, detached=None):
        super().__init__()
        self.inner, self.detached = Assembled(), detached


class WavesAdapter(equi_export.Adapter):
    local = False

    @staticmethod
    def recognises(model):
        return isinstance(model, Waves)

    def __init__(self, model, head):
        inputs = [equi_export.Input("positions", 3, per_atom=True), equi_export.Input("cell", 9)]
        super().__init__(model, cutoff=4.0, layers=1, atomic_numbers=[1, 8], inputs=inputs)

    def forward(self, species, centres, neighbours, vectors, inside, **geometry):
        inner = self.model.inner
        positions, cell = (x.detach() if name == self.model.detached else x for name, x in geometry.items())
        charges = convolution(inner, inner.embedding(species), Edges(species, centres, neighbours, vectors))[:, :1]
        cell = cell.unflatten(1, (3, 3))
        normals = torch.linalg.cross(cell.roll(-1, 1), cell.roll(-2, 1))
        volumes = (normals[:, :1] * cell[:, :1]).sum(2)
        phases = 2 * torch.pi * (normals * positions[:, None]).sum(2) / volumes
        waves = (1 + charges) * torch.cat([phases.cos(), phases.sin()], dim=1)
        return (100 * waves * waves.sum(0) / volumes).sum(1)


class Uncompiled(Calculator):
    implemented_properties = ("energy", "free_energy", "forces", "stress")

    def __init__(self, subject, manifest):
        super().__init__()
        self.module, self.manifest = subject.module, {**manifest, "dtype": "float64"}

    def calculate(self, atoms, properties=None, system_changes=all_changes):
        super().calculate(atoms)
        outputs = self.module(*graph(atoms, 4.0), *map(torch.from_numpy, extras_of(atoms, self.manifest, {})))
        self.results = {name: y.numpy() for name, y in properties_of_outputs(outputs, atoms).items()}
        self.results["free_energy"] = self.results["energy"]


def verified(subject, manifest):
    return verify_potential(lambda calls: [subject.module(*inputs) for inputs in calls], subject, manifest)


def test_forces_and_stress_include_what_the_energy_owes_to_them(float64):
    subject, manifest = frozen_subject(Waves())
    assert (manifest["local"], manifest["exchanges"]) == (False, None)
    atoms = water()
    atoms.cell, atoms.pbc, atoms.calc = np.diag([4, 5, 6]) + np.tri(3) / 2, True, Uncompiled(subject, manifest)
    assert_matches(atoms.get_forces(), calculate_numerical_forces(atoms, 1e-5), 1e-7)
    assert_matches(atoms.get_stress(), calculate_numerical_stress(atoms, 1e-5), 1e-7)
    assert verified(subject, manifest)["errors"]["virials"] < 1e-9


@pytest.mark.parametrize("name", ["positions", "cell"])
def test_verification_finds_a_derivative_that_is_cut_off(name, float64):
    with equi_export.backend("aten"), pytest.raises(equi_export.ExportError, match="not the gradient of the energy"):
        verified(*frozen_subject(Waves(detached=name), backend="aten"))


def test_an_energy_of_each_atoms_own_position_is_not_local(float64, monkeypatch):
    monkeypatch.setattr(WavesAdapter, "local", True)
    monkeypatch.setattr(WavesAdapter, "forward", lambda *graph, positions, cell: positions[:, 2] * graph[1])
    with pytest.warns(UserWarning, match="depends on `positions`"):
        _, manifest = frozen_subject(Waves())
    assert not manifest["local"]
