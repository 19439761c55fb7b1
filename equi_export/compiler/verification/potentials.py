"""Verifying the package of a potential, on made-up structures and by finite differences."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from equi_export.compiler.subject import Run
from equi_export.compiler.verification.comparison import TOLERANCES, Case, Comparison, Outputs, case_of, largest_finite
from equi_export.package import fields
from equi_export.package.errors import ExportError
from equi_export.package.manifest import Manifest, Verification, is_local
from equi_export.potentials import structures

if TYPE_CHECKING:
    from equi_export.compiler.subjects.potential import PotentialSubject

# For finite differences, by whether the model computes in float64: the step in Å, and the share of error allowed.
_DIFFERENCES = {True: (1e-5, 0.01), False: (3e-3, 0.05)}


def verify_potential(run: Run, subject: PotentialSubject, manifest: Manifest) -> Verification:
    """Compare on made-up structures, and on two of them in one call. Raise unless they agree."""
    elements, cutoff, tables = subject.module.elements, subject.module.cutoff, manifest["tables"]
    graphs = structures.verification_graphs(elements, cutoff)
    if tables and not tables["shortest"]:
        graphs[structures.OVERLAPPING_PAIRS] = structures.overlapping_pairs(elements)
    cases = list(_potential_cases(subject, graphs))
    if is_local(manifest):
        cases.append(_in_one_call(cases[1:3]))
    nudged = _nudged(cases[0].inputs, cutoff, subject.precision)
    calls = [subject.placed(structures.lone_atoms(elements)), *(case.inputs for case in cases), *nudged]
    lone_atoms, *results, before, after = run(calls)
    if not lone_atoms["energies"].isfinite().all():  # they are subtracted from both sides of every comparison
        raise ExportError(
            "verification failed: the package gives no finite energy for a lone atom. No file was written."
        )
    alone = torch.zeros(max(elements) + 1, dtype=torch.float64, device="cpu")
    alone[elements] = lone_atoms["energies"].cpu()
    rounding = 4 * torch.finfo(subject.precision).eps
    comparison = Comparison(torch.float32 if tables and subject.form.was_asked_for else subject.precision)
    for case, actual in zip(cases, results):
        # Reference energies can be thousands of eV, and a share of those would hide any error in the rest.
        given = fields.by_name([x.cpu() for x in case.inputs])
        offsets, expected = alone[given["atomic_numbers"]] * given["owned"], case.expected
        noise = {"energies": rounding * offsets.abs()}
        if case.description in (structures.CLOSEST_PAIRS, structures.OVERLAPPING_PAIRS):
            shaken = case_of(
                subject, case.description, _stretched(case.inputs, 1 + TOLERANCES[comparison.precision])
            ).expected
            noise = {name: noise.get(name, 0) + (shaken[name] - y).abs().cpu() for name, y in expected.items()}
        case = case._replace(expected={**expected, "energies": expected["energies"].cpu() - offsets})
        # An energy's rounding goes with the terms that it is summed from, which a force over 1 Å stands for.
        floors = {"energies": largest_finite(cases[0].expected["forces"])}
        comparison.add(case, {**actual, "energies": actual["energies"].cpu() - offsets}, floors, noise)
    _check_gradient(subject, nudged[0], before, after, _work_on_edges(nudged, before, after))
    if any(one.is_geometry for one in subject.module.extra_inputs):
        _check_geometry(run, subject, cases[0].inputs)
    return comparison.record


def _nudged(inputs: Sequence[Tensor], cutoff: float, precision: torch.dtype) -> list[list[Tensor]]:
    """Return the inputs with each edge moved a little way, and as far the other way. None crosses the cutoff."""
    given, (step, _) = fields.by_name(inputs), _DIFFERENCES[precision == torch.float64]
    vectors = given["edge_vectors"]
    steps = step * torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(vectors)
    steps *= vectors.norm(dim=1, keepdim=True) < cutoff - 10 * step
    return [_with_vectors(inputs, vectors + sign * steps) for sign in (-1, 1)]


def _mean(before: Outputs, after: Outputs, name: str) -> Tensor:
    return (before[name] + after[name]).cpu().double() / 2


def _work_on_edges(nudged: Sequence[list[Tensor]], before: Outputs, after: Outputs) -> Tensor:
    first, second = (fields.by_name(inputs)["edge_vectors"].cpu().double() for inputs in nudged)
    return _mean(before, after, "edge_gradients") * (second - first)


def _check_geometry(run: Run, subject: PotentialSubject, inputs: Sequence[Tensor]) -> None:
    """Move the atoms, and then strain the structure, with the positions and the cell following the edges."""
    given, (step, _) = fields.by_name(inputs), _DIFFERENCES[subject.precision == torch.float64]
    lengths = given["edge_vectors"].norm(dim=1, keepdim=True)
    far_from_cutoff = (lengths - subject.module.cutoff).abs()[:, 0] > 20 * step
    edge_index, vectors = given["edge_index"][:, far_from_cutoff], given["edge_vectors"][far_from_cutoff]
    noise = torch.randn(len(given["owned"]) + 3, 3, generator=torch.Generator().manual_seed(0), device="cpu")
    moves, strain = (step * noise).to(vectors).split([len(given["owned"]), 3])

    def moved(moves: Tensor, strain: Tensor) -> list[Tensor]:
        extras = list(fields.extras_of(inputs))
        for i, one in enumerate(subject.module.extra_inputs):
            if one.is_geometry:
                extras[i] = (
                    extras[i] + (extras[i].view(-1, 3) @ strain).view_as(extras[i]) + (moves if one.per_atom else 0)
                )
        edge_vectors = vectors + vectors @ strain + moves[edge_index[1]] - moves[edge_index[0]]
        return list(fields.inputs_from(*extras, **{**given, "edge_index": edge_index, "edge_vectors": edge_vectors}))

    strain = (strain + strain.T) / (2 * subject.module.cutoff)
    for name, change in (("forces", (moves, 0 * strain)), ("virials", (0 * moves, strain))):
        before, after = run([moved(*(sign * x for x in change)) for sign in (-1, 1)])
        works = -2 * _mean(before, after, name) * change[name == "virials"].cpu().double()
        _check_gradient(subject, inputs, before, after, works)


def _check_gradient(
    subject: PotentialSubject, inputs: Sequence[Tensor], before: Outputs, after: Outputs, works: Tensor
) -> None:
    """Raise unless the work of the forces explains the change of the energy.

    The source cannot show this. After a `detach`, or an op with no derivative, its forces are wrong in the same way.
    """
    first = fields.by_name([x.cpu() for x in inputs])
    change = float((after["energies"] - before["energies"]).sum())
    species = torch.searchsorted(torch.tensor(subject.module.elements, device="cpu"), first["atomic_numbers"])
    # Reference energies are added in float64. The rest has the rounding of the model's own type.
    energies = before["energies"].cpu()
    learned = energies - subject.module.reference_energies.cpu()[species] * first["owned"]
    rounding = (
        torch.finfo(subject.precision).eps * learned.abs().sum() + torch.finfo(torch.float64).eps * energies.norm()
    )
    share = _DIFFERENCES[subject.precision == torch.float64][1]
    if not abs(change - works.sum()) <= share * works.norm() + 16 * rounding:
        raise ExportError(
            "verification failed: the forces are not the gradient of the energy. "
            f"A small move changes the energy by {change:.4g} eV, and the forces give {works.sum():.4g} eV. Look for a "
            "detach(), an op with no derivative, or a wrong backward method. No file was written."
        )


def _potential_cases(subject: PotentialSubject, graphs: Mapping[str, fields.Inputs]) -> Iterable[Case]:
    for variant, (description, graph) in enumerate(graphs.items()):
        try:
            yield case_of(subject, description, subject.placed(graph, variant))
        except ExportError:
            if fields.counts_of(graph)[fields.EDGES] > 1:  # some models cannot take fewer, though their packages can
                raise


def _in_one_call(cases: Sequence[Case]) -> Case:
    expected = {name: torch.cat([case.expected[name] for case in cases]) for name in cases[0].expected}
    return Case("on two structures in one call", list(fields.joined([tuple(c.inputs) for c in cases])), expected)


def _stretched(inputs: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Far inside any bond, models are so steep that an error is better measured as a share of the distance."""
    return _with_vectors(inputs, fields.by_name(inputs)["edge_vectors"] * factor)


def _with_vectors(inputs: Sequence[Tensor], vectors: Tensor) -> list[Tensor]:
    return list(fields.inputs_from(*fields.extras_of(inputs), **{**fields.by_name(inputs), "edge_vectors": vectors}))
