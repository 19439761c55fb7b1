"""Comparing a package with the model that it came from."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.compiler.subject import Subject
from equi_export.compiler.tracing.trace import Traced
from equi_export.compiler.verification.resizing import resized_examples
from equi_export.package import fields
from equi_export.package.errors import ExportError
from equi_export.package.inputs import named_outputs
from equi_export.package.manifest import Verification
from equi_export.potentials import structures

# Of an output's largest value.
_TOLERANCES = {torch.float64: 1e-9, torch.float32: 5e-5, torch.float16: 1e-2, torch.bfloat16: 5e-2}
# For finite differences, by whether the model computes in float64: the step in Å, and the share of error allowed.
_DIFFERENCES = {True: (1e-5, 0.01), False: (3e-3, 0.05)}

Outputs = dict[str, Any]
# Calls the package with each list of input tensors.
Run = Callable[[Sequence[list[Tensor]]], list[Any]]


class _Case(NamedTuple):
    description: str
    inputs: list[Tensor]
    expected: Outputs


class _Comparison:
    def __init__(self, precision: torch.dtype) -> None:
        self.precision = precision
        self.record: Verification = {"errors": {}, "shapes": []}
        self.typical: dict[str, float] = {}

    def add(self, case: _Case, actual: Outputs, floors: Mapping[str, float], noise: Mapping[str, Tensor]) -> None:
        """Raise unless the outputs agree. `floors` has least scales, and `noise` errors that the source itself has."""
        shapes = [list(x.shape) for x in case.inputs]
        where = f"{case.description}, with input shapes {shapes}"
        if actual.keys() != case.expected.keys():
            raise ExportError(f"the package returns {list(actual)}, but the model returns {list(case.expected)}")
        for name, expected in case.expected.items():
            error, largest = _difference(name, actual[name], expected, noise.get(name, 0.0), where)
            # A small case can have outputs near zero, whose rounding errors are still of the usual size.
            scale = max(largest, self.typical.setdefault(name, largest), floors.get(name, 0.0))
            tolerance = _tolerance(expected, self.precision)
            if not error <= tolerance * scale:
                raise ExportError(
                    f"verification failed: `{name}` differs from the source model's by {error:.3g}, where its "
                    f"largest value is {scale:.3g} and {tolerance:g} of that is allowed ({where}). No file was written."
                )
            self.record["errors"][name] = max(self.record["errors"].get(name, 0.0), error / scale if scale else 0.0)
        self.record["shapes"].append(shapes)


def verify_module(run: Run, subject: Subject, traced: Traced) -> Verification:
    """Compare on the example and at other sizes. Raise unless they agree."""
    cases: list[_Case] = []
    refusal = None
    for tensors in resized_examples(subject.signature, traced):
        try:
            cases.append(_case(subject, "on a resized example" if cases else "on the example", tensors))
        except ExportError as failure:
            if not cases:
                raise
            # A made-up input need not be valid: cutting rows can orphan an index, and many models need some rows.
            refusal = refusal if any(x.numel() == 0 for x in tensors) else failure.__cause__
    if len(cases) == 1 and refusal is not None:
        raise ExportError(
            f"the package cannot be verified at other sizes, because the source model fails on resized inputs: "
            f"{refusal}. Fix the sizes that must not change with `dynamic_shapes`, or pass verify=False."
        ) from refusal
    comparison = _Comparison(subject.precision)
    for case, outputs in zip(cases, run([case.inputs for case in cases])):
        comparison.add(case, named_outputs(outputs), {}, {})
    return comparison.record


def verify_potential(run: Run, subject: Subject, is_tabulated: bool, is_local: bool) -> Verification:
    """Compare on made-up structures, and on two of them in one call. Raise unless they agree."""
    elements, cutoff = subject.potential.elements, subject.potential.cutoff
    cases = list(_potential_cases(subject, structures.verification_graphs(elements, cutoff)))
    if is_local:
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
    comparison = _Comparison(torch.float32 if is_tabulated else subject.precision)
    for case, actual in zip(cases, results):
        # Reference energies can be thousands of eV, and a share of those would hide any error in the rest.
        given = fields.by_name([x.cpu() for x in case.inputs])
        offsets, expected = alone[given["atomic_numbers"]] * given["owned"], case.expected
        noise = {"energies": rounding * offsets.abs()}
        if case.description == structures.CLOSEST_PAIRS:
            shaken = _case(
                subject, case.description, _stretched(case.inputs, 1 + _TOLERANCES[comparison.precision])
            ).expected
            noise = {name: noise.get(name, 0) + (shaken[name] - y).abs().cpu() for name, y in expected.items()}
        case = case._replace(expected={**expected, "energies": expected["energies"].cpu() - offsets})
        # An energy's rounding goes with the terms that it is summed from, which a force over 1 Å stands for.
        floors = {"energies": _largest(cases[0].expected["forces"])}
        comparison.add(case, {**actual, "energies": actual["energies"].cpu() - offsets}, floors, noise)
    _check_gradient(subject, nudged, before, after)
    return comparison.record


def _nudged(inputs: Sequence[Tensor], cutoff: float, precision: torch.dtype) -> list[list[Tensor]]:
    """Return the inputs with each edge moved a little way, and as far the other way. None crosses the cutoff."""
    given, (step, _) = fields.by_name(inputs), _DIFFERENCES[precision == torch.float64]
    vectors = given["edge_vectors"]
    steps = step * torch.randn(vectors.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(vectors)
    steps *= vectors.norm(dim=1, keepdim=True) < cutoff - 10 * step
    return [_with_vectors(inputs, vectors + sign * steps) for sign in (-1, 1)]


def _check_gradient(subject: Subject, nudged: Sequence[list[Tensor]], before: Outputs, after: Outputs) -> None:
    """Raise unless the forces explain the change of the energy.

    The source cannot show this. After a `detach`, or an op with no derivative, its forces are wrong in the same way.
    """
    first, second = (fields.by_name([x.cpu() for x in inputs]) for inputs in nudged)
    gradients = (before["edge_gradients"] + after["edge_gradients"]).cpu().double() / 2
    works = gradients * (second["edge_vectors"].double() - first["edge_vectors"].double())
    change = float((after["energies"] - before["energies"]).sum())
    species = torch.searchsorted(torch.tensor(subject.potential.elements, device="cpu"), first["atomic_numbers"])
    # Reference energies are added in float64. The rest has the rounding of the model's own type.
    energies = before["energies"].cpu()
    learned = energies - subject.potential.reference_energies.cpu()[species] * first["owned"]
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


def _potential_cases(subject: Subject, graphs: Mapping[str, fields.Inputs]) -> Iterable[_Case]:
    for variant, (description, graph) in enumerate(graphs.items()):
        try:
            yield _case(subject, description, subject.placed(graph, variant))
        except ExportError:
            if fields.counts_of(graph)[fields.EDGES] > 1:  # some models cannot take fewer, though their packages can
                raise


def _case(subject: Subject, description: str, inputs: list[Tensor]) -> _Case:
    args, kwargs = subject.signature.call_with(inputs)
    try:
        expected = named_outputs(subject.reference(*args, **kwargs))
        for name, y in expected.items():
            if isinstance(y, Tensor | float) and torch.as_tensor(y).isnan().any():
                raise FloatingPointError(f"its `{name}` holds NaN")
    except Exception as failure:
        raise ExportError(f"the source model fails {description}, so it cannot be verified: {failure}") from failure
    return _Case(description, inputs, expected)


def _in_one_call(cases: Sequence[_Case]) -> _Case:
    expected = {name: torch.cat([case.expected[name] for case in cases]) for name in cases[0].expected}
    return _Case("on two structures in one call", list(fields.joined([tuple(c.inputs) for c in cases])), expected)


def _stretched(inputs: Sequence[Tensor], factor: float) -> list[Tensor]:
    """Far inside any bond, models are so steep that an error is better measured as a share of the distance."""
    return _with_vectors(inputs, fields.by_name(inputs)["edge_vectors"] * factor)


def _with_vectors(inputs: Sequence[Tensor], vectors: Tensor) -> list[Tensor]:
    return list(fields.inputs_from(*fields.extras_of(inputs), **{**fields.by_name(inputs), "edge_vectors": vectors}))


def _tolerance(expected: Any, precision: torch.dtype) -> float:
    if not isinstance(expected, Tensor):
        return _TOLERANCES[precision] if isinstance(expected, float) else 0.0
    return max(_TOLERANCES[expected.dtype], _TOLERANCES[precision]) if expected.dtype in _TOLERANCES else 0.0


def _largest(x: Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max())


def _difference(name: str, actual: Any, expected: Any, noise: Tensor | float, where: str) -> tuple[float, float]:
    """Return the largest error beyond `noise`, and the largest finite value of `expected`."""
    if actual is None or expected is None or isinstance(expected, str):
        return 0.0 if actual == expected else float("inf"), 0.0
    ours, theirs = (torch.as_tensor(x).detach().to("cpu", torch.float64) for x in (actual, expected))
    if ours.shape != theirs.shape:
        raise ExportError(
            f"verification failed: `{name}` has shape {list(ours.shape)}, and the source model's has "
            f"{list(theirs.shape)} ({where}). No file was written."
        )
    if theirs.numel() == 0:
        return 0.0, 0.0
    return torch.where(ours == theirs, 0, ((ours - theirs).abs() - noise).clamp(min=0)).max().item(), _largest(theirs)
