"""Verifying the package of a module, on its example and at other sizes."""

from collections.abc import Iterator

import torch
from torch import Tensor

from equi_export.compiler.subject import Run, Subject
from equi_export.compiler.tracing.signature import Signature
from equi_export.compiler.tracing.trace import Traced
from equi_export.compiler.verification.comparison import Case, Comparison, case_of
from equi_export.package.errors import ExportError
from equi_export.package.inputs import named_outputs
from equi_export.package.manifest import Verification


def verify_module(run: Run, subject: Subject, traced: Traced) -> Verification:
    """Compare on the example and at other sizes. Raise unless they agree."""
    cases: list[Case] = []
    refusal = None
    for tensors in _resized_examples(subject.signature, traced):
        try:
            cases.append(case_of(subject, "on a resized example" if cases else "on the example", tensors))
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
    comparison = Comparison(subject.precision)
    for case, outputs in zip(cases, run([case.inputs for case in cases])):
        comparison.add(case, named_outputs(outputs), {}, {})
    return comparison.record


def _resized_examples(signature: Signature, traced: Traced) -> Iterator[list[Tensor]]:
    """Yield the example, then versions of it at larger and smaller sizes."""
    tensors = list(signature.tensors.values())
    yield tensors
    example = {e: size for shape, x in zip(traced.shapes, tensors) for e, size in zip(shape, x.shape) if e.is_Symbol}
    generator = torch.Generator().manual_seed(0)
    tried = [example]
    # torch traces and compiles for sizes from 2, and takes it on trust that the same code serves 1 and 0.
    for resize in (lambda n, i: n + n // 4 + 3 + i, lambda n, i: n // 2 + 1, lambda n, i: 1, lambda n, i: 0):
        sizes = {}
        for i, (symbol, size) in enumerate(example.items()):
            lower, upper = traced.bounds[symbol]
            sizes[symbol] = max(lower, min(resize(size, i), upper or 2**62))
        if sizes not in tried and traced.accepts(sizes):
            tried.append(sizes)
            yield [
                _resized(x, [int(e.xreplace(sizes)) for e in shape], generator)
                for x, shape in zip(tensors, traced.shapes)
            ]


def _resized(x: Tensor, shape: list[int], generator: torch.Generator) -> Tensor:
    resized = x.detach()
    for dim, size in enumerate(shape):
        if x.shape[dim] == 0:
            return x.new_zeros(shape)
        resized = resized.index_select(dim, torch.arange(size, device=x.device) % x.shape[dim])
    # Repeated rows could be atoms on top of each other. Whole numbers may be labels, and stay.
    if x.is_floating_point() and resized.numel() > x.numel() and not torch.equal(x, x.round()):
        noise = torch.rand(shape, generator=generator, device="cpu").to(resized)
        resized = resized * (1 - 0.3 * noise)
    return resized.requires_grad_(x.requires_grad)
