"""Dense layers as matrix products. Every backend runs them this way, and TorchScript compiles `evaluate_dense`."""

import functools
import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import opt_einsum
import torch
from torch import Tensor

from equi_export.polynomial.paths import PathSum, Segment
from equi_export.torch_private.tracing import statically_known_true

_TYPICAL_ROWS = 1000


class _Piece(NamedTuple):
    """A `Segment`, in types that TorchScript takes. In an einsum, the rows are one more mode, Z."""

    operand: int
    position: int  # among the pieces of that operand
    modes: str
    shape: list[int]


class DensePlan(NamedTuple):
    paths: list[tuple[list[_Piece], _Piece]]  # the factors of each, with its coefficients first, and its output
    # For each operand, the sizes of consecutive pieces that cover its row. The coefficients count as a last input.
    input_pieces: list[list[int]]
    output_pieces: list[list[int]]


def plan_dense(path_sum: PathSum) -> DensePlan:
    # TorchScript multiplies from left to right, so the largest factor, a matrix of weights, comes last.
    factors = [[p.coefficients._replace(operand=-1), *sorted(p.factors, key=lambda f: f.size)] for p in path_sum.paths]
    outputs = [path.output for path in path_sum.paths]
    reads = _pieces(itertools.chain(*factors), [*path_sum.input_sizes, len(path_sum.coefficients)])
    writes = _pieces(outputs, path_sum.output_sizes)

    def piece(segment: Segment, pieces: list[dict[int, int]]) -> _Piece:
        operand, offset, modes, shape = segment.squeezed()
        return _Piece(operand, list(pieces[operand]).index(offset), modes, list(shape))

    paths = [([piece(x, reads) for x in own], piece(y, writes)) for own, y in zip(factors, outputs)]
    return DensePlan(paths, [list(one.values()) for one in reads], [list(one.values()) for one in writes])


def _pieces(segments: Iterable[Segment], sizes: Sequence[int]) -> list[dict[int, int]]:
    """Cut each operand at the ends of its segments. Return the sizes of its pieces, by their offsets."""
    starts = [{0} for _ in sizes]
    for segment in segments:
        starts[segment.operand] |= {segment.offset, segment.offset + segment.size} - {sizes[segment.operand]}
    cuts = [[*sorted(own), size] for own, size in zip(starts, sizes)]
    return [{start: end - start for start, end in itertools.pairwise(own)} for own in cuts]


def evaluate_dense(plan: DensePlan, coefficients: Tensor, inputs: list[Tensor], rows: int) -> list[Tensor]:
    # One split has a cheaper backward than a slice for each path.
    pieces = [x.split(sizes, dim=1) for x, sizes in zip(inputs + [coefficients[None]], plan.input_pieces)]
    outputs: list[Tensor] = []
    for operand, sizes in enumerate(plan.output_pieces):
        sums: dict[int, Tensor] = {}
        for factors, output in plan.paths:
            if output.operand == operand:
                value = _contract([pieces[factor.operand][factor.position] for factor in factors], factors, output)
                sums[output.position] = sums[output.position] + value if output.position in sums else value
        parts = [sums[i].expand(rows, n) if i in sums else coefficients.new_zeros(rows, n) for i, n in enumerate(sizes)]
        outputs.append(torch.cat(parts, dim=1) if len(parts) > 1 else parts[0])
    return outputs


def _contract(tensors: list[Tensor], factors: list[_Piece], output: _Piece) -> Tensor:
    present = "".join([factor.modes for factor in factors])
    result = "".join([mode if mode in present else "" for mode in output.modes])
    if torch.jit.is_scripting() or torch.jit.is_tracing():  # neither may branch on a number of rows
        equation = ",".join(["Z" + factor.modes for factor in factors]) + "->Z" + result
        value = torch.ops.aten.einsum(equation, [x.reshape([x.shape[0]] + f.shape) for x, f in zip(tensors, factors)])
    else:
        value = _in_pairs(tensors, factors, result)
    rows = [value.shape[0]]
    shape = [extent if mode in present else 1 for mode, extent in zip(output.modes, output.shape)]
    return value.reshape(rows + shape).expand(rows + output.shape).unsqueeze(-1).flatten(1)


def _in_pairs(tensors: Sequence[Tensor], factors: Sequence[_Piece], result: str) -> Tensor:
    """Multiply two at a time, in the cheapest order. A factor that all rows share gets no axis for them."""
    operands, subscripts, shapes = [], [], []
    for x, factor in zip(tensors, factors):
        shared = statically_known_true(x.shape[0] == 1)
        operands.append(x.reshape(factor.shape if shared else (x.shape[0], *factor.shape)))
        subscripts.append(factor.modes if shared else "Z" + factor.modes)
        shapes.append(tuple(factor.shape) if shared else (_TYPICAL_ROWS, *factor.shape))
    has_rows = "Z" in "".join(subscripts)
    for positions, equation in _steps(",".join(subscripts) + ("->Z" if has_rows else "->") + result, tuple(shapes)):
        pair = [operands.pop(position) for position in positions]
        operands.append(torch.einsum(equation, *pair))
    return operands[0] if has_rows else operands[0][None]


@torch.compiler.assume_constant_result
def _steps(equation: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[tuple[tuple[int, ...], str], ...]:
    return _cached_steps(equation, shapes)


@functools.cache
def _cached_steps(equation: str, shapes: tuple[tuple[int, ...], ...]) -> tuple[tuple[tuple[int, ...], str], ...]:
    """Pairwise products for a typical batch. torch.einsum would plan on the real one, and freeze it."""
    _, info = opt_einsum.contract_path(equation, *shapes, shapes=True, optimize="optimal")
    return tuple((tuple(step[0]), step[2]) for step in info.contraction_list)
