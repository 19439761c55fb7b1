import dataclasses
import re
import subprocess
import sys
from pathlib import Path

import cuequivariance as cue
import numpy as np
import torch
from ase import Atoms
from ase.build import molecule
from ase.neighborlist import neighbor_list
from torch.utils import _pytree as pytree

import equi_export
from equi_export.compiler.options import Options
from equi_export.compiler.radial.feeding import RadialKernel
from equi_export.compiler.subjects.opening import open_subject
from equi_export.package.archive import read_manifest, write_package
from tests.workloads import mace_model, perovskite

ROOT = Path(__file__).parents[1]
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5}
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ELEMENTS = (1, 6, 8, 22, 38)


def irreps(text):
    return cue.Irreps("O3", text)


def to_device(tree):
    return pytree.tree_map_only(torch.Tensor, lambda x: x.to(DEVICE), tree)


def assert_matches(actual, expected, tolerance=None):
    """Within `tolerance` of each expected tensor's largest value."""
    for ours, theirs in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        ours, theirs = (x.detach().cpu() if torch.is_tensor(x) else torch.tensor(np.array(x)) for x in (ours, theirs))
        assert ours.shape == theirs.shape
        if theirs.numel():
            allowed = (tolerance or TOLERANCE[ours.dtype]) * theirs.abs().max().item()
            torch.testing.assert_close(ours.double(), theirs.double(), rtol=0, atol=allowed)


def derivatives(module, args):
    """A module's outputs, and the first and second derivatives of a loss on them."""
    args = pytree.tree_map_only(torch.Tensor, lambda x: x.clone().requires_grad_(x.is_floating_point()), args)
    variables = [x for x in pytree.tree_leaves(args) if torch.is_tensor(x) and x.requires_grad]
    variables += [weight for _, weight in sorted(module.named_parameters())]
    outputs = pytree.tree_leaves(module(*args))
    options = {"create_graph": True, "materialize_grads": True}
    first = torch.autograd.grad(sum(y.sin().sum() for y in outputs), variables, **options)
    second = torch.autograd.grad(sum(g.square().sum() for g in first), variables, **options)
    return outputs, first, second


def run_python(code, *arguments, blocked=(), env=None):
    """Run `code` in a new process in which the `blocked` packages cannot be imported."""
    block = f"import sys; sys.modules.update(dict.fromkeys({list(blocked)!r}))\n"
    command = [sys.executable, "-c", block + code, *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, env=env, check=False)
    assert done.returncode == 0, done.stderr[-4000:]
    return done


def snippets(page, language="python", which=slice(None)):
    return "".join(re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)[which])


def subject_of(model, args=None, **options):
    return open_subject(model, Options(**options), args)


def frozen_subject(model, tabulate=False, backend="cpp", **options):
    """A potential as it is about to be compiled, and its manifest's fields for that kind."""
    with equi_export.backend(backend), torch.no_grad():
        subject = subject_of(model, tabulate=tabulate, device=DEVICE if backend == "triton" else "cpu", **options)
        module, manifest = subject.frozen()
    return dataclasses.replace(subject, module=module), manifest


def fused_convolutions(subject):
    """How many kernels of a frozen potential read radial weights, gather their senders and sum onto their receivers."""
    energy = subject.module.energy
    calls = [
        node
        for node in energy.graph.find_nodes(op="call_module")
        if isinstance(energy.get_submodule(node.target), RadialKernel)
    ]
    return sum(len(node.args[3]) == 3 and node.args[1][-1] == 2 for node in calls)


def with_short_tables(package, path):
    """Copy a tabulated package, with the manifest of one whose tables end at 0.2 Å, as those of release 0.1.0 do."""
    manifest = read_manifest(package)
    write_package(package, {**manifest, "tables": {**manifest["tables"], "shortest": 0.2}}, path)
    return path


def small_mace(family="mp0", hidden="8x0e+8x1o", **overrides):
    return mace_model(family, hidden, ELEMENTS, **{"radial_MLP": [16, 16], "avg_num_neighbors": 20.0, **overrides})


def water():
    atoms = molecule("H2O")
    atoms.rattle(0.1, seed=3)
    return atoms


def structures():
    triclinic = perovskite((2, 1, 1))
    triclinic.set_cell(triclinic.cell @ [[1, 0.1, -0.05], [0.2, 0.95, 0.1], [-0.1, 0.15, 1.05]], scale_atoms=True)
    slab = perovskite((1, 1, 2))
    slab.center(vacuum=2.0, axis=2)
    slab.pbc = (True, True, False)
    outside = perovskite((1, 2, 1))
    outside.positions += np.random.default_rng(0).integers(-3, 4, (len(outside), 3)) @ outside.cell
    ethanol = molecule("CH3CH2OH")
    ethanol.rattle(0.05, seed=2)
    return {
        "crystal": perovskite(2),
        "thin cell": perovskite(1),
        "triclinic": triclinic,
        "slab": slab,
        "outside the cell": outside,
        "water": water(),
        "ethanol": ethanol,
        "lone atom": Atoms("O"),
        "far apart": Atoms("OTi", positions=[(0, 0, 0), (20, 0, 0)]),
    }


def graph(atoms, cutoff, dtype=torch.float64):
    """The four inputs of a potential's package, from ASE's own neighbour list, with shuffled edges."""
    centres, neighbours, vectors = neighbor_list("ijD", atoms, cutoff)
    order = np.random.default_rng(1).permutation(len(centres))
    return (
        torch.tensor(atoms.numbers, dtype=torch.int64),
        torch.tensor(np.stack([centres, neighbours])[:, order], dtype=torch.int64).contiguous(),
        torch.tensor(vectors[order], dtype=dtype),
        torch.ones(len(atoms), dtype=torch.bool),
    )


def properties(calculator, atoms):
    names = ["energy", "forces", *(["stress"] if atoms.pbc.all() else [])]
    return {name: calculator.get_property(name, atoms) for name in names}


def properties_of_outputs(outputs, atoms):
    found = {"energy": outputs["energies"].sum(), "forces": outputs["forces"]}
    if atoms.pbc.all():
        found["stress"] = -outputs["virials"].sum(0)[[0, 1, 2, 1, 0, 0], [0, 1, 2, 2, 2, 1]] / atoms.get_volume()
    return found
