"""A user's adapter with inputs and outputs of its own."""

import ase.io
import numpy as np
import pytest
import torch
from ase.build import molecule

import equi_export
from equi_export import cli
from equi_export.ase import Calculator
from tests.compiler.small_potentials import WIDTH, Assembled, Edges, convolution
from tests.support import assert_matches, frozen_subject, graph, snippets


class InAField(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.response = Assembled(), torch.nn.Linear(3, WIDTH)

    def forward(self, species, centres, neighbours, vectors, field):
        x = self.inner.embedding(species) + self.response(field)
        x = convolution(self.inner, x, Edges(species, centres, neighbours, vectors))
        return x.sum(1), x[:, 0] * x[:, 1]


exec(snippets("docs/adapters.md"))


@pytest.mark.slow
def test_they_reach_the_calculator_and_the_file_of_a_run(float64, tmp_path):
    model, atoms = InAField(), molecule("H2O")
    atoms.calc = Calculator(equi_export.export(model, outputs=["charges"]))
    assert atoms.calc.package.manifest["exchanges"] == [8 * WIDTH]
    numbers, (centres, neighbours), vectors, _ = graph(atoms, 4.0)
    for field in ([0.0] * 3, [0.3, -1.0, 2.0]):
        atoms.info["field"] = np.array(field)
        energies, charges = model((numbers > 1).long(), centres, neighbours, vectors, torch.tensor([field] * 3))
        assert_matches([atoms.get_potential_energy(), atoms.get_charges()], [energies.sum(), charges])
    ase.io.write(tmp_path / "in.xyz", atoms.copy())
    assert (
        cli.main(["run", *map(str, [atoms.calc.package.path, tmp_path / "in.xyz", "-o", tmp_path / "out.traj"])]) == 0
    )
    assert_matches(ase.io.read(tmp_path / "out.traj").get_charges(), charges, 1e-6)  # the input has 8 decimals
    atoms.info["field"][0] = np.inf
    with pytest.raises(ValueError, match="field must be a finite number"):
        atoms.get_forces()


def test_what_depends_on_an_input_is_in_no_table(float64):
    subject, _ = frozen_subject(InAField(), tabulate=True)
    inputs = (*graph(molecule("H2O"), 4.0), torch.randn(3, 3))
    assert_matches(subject.module(*inputs), subject.reference(*inputs), 1e-5)


def test_bad_declarations_are_refused():
    with pytest.raises(ValueError, match="no output dipoles; its extra ones are: charges"):
        equi_export.export(InAField(), outputs=["dipoles"])
    for options in ({"name": "owned"}, {"name": 'a"b'}, {"name": "a", "limits": (1, 0)}, {"name": "a", "width": 0}):
        with pytest.raises(ValueError, match=r"identifier|limits|width"):
            equi_export.Input(**options)
