"""The algebra of frozen linear maps between the columns of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.kernels.block_matrix import Block
from equi_export.polynomial.paths import PathSum, Segment

# A path that needs more blocks than this is channel-wise, and no matrix product.
_MAX_BLOCKS = 512


class LinearMap(NamedTuple):
    """The sum of some blocks, each from the columns of its source, and of a bias.

    If it is not `dense` it only moves and scales columns, and its blocks' values are diagonals.
    """

    width: int
    parts: tuple[tuple[Any, Block], ...]
    dense: bool = False
    bias: Tensor | None = None  # [species or 1, width]

    @classmethod
    def identity(cls, source: Any, width: int) -> LinearMap:
        columns = torch.arange(width)
        return cls(width, ((source, Block(columns, columns, torch.ones(width, dtype=torch.float64))),))

    @classmethod
    def side_by_side(cls, maps: Sequence[LinearMap]) -> LinearMap:
        width, start = sum(one.width for one in maps), 0
        parts, bias = [], None
        for one in maps:
            parts += [(source, block._replace(writes=block.writes + start)) for source, block in one.parts]
            if one.bias is not None:
                bias = _sum(bias, torch.nn.functional.pad(one.bias, (start, width - start - one.width)))
            start += one.width
        return cls(width, tuple(parts), maps[0].dense, bias)

    @property
    def cost(self) -> int:
        return sum(len(block.reads) * len(block.writes) for _, block in self.parts) if self.dense else 0

    def unchanged_source(self) -> Any:
        """Return the source whose first columns this map merely copies, or None."""
        if self.dense or len({source for source, _ in self.parts}) != 1:
            return None
        same = all(torch.equal(b.reads, b.writes) and bool((b.values == 1).all()) for _, b in self.parts)
        return self.parts[0][0] if same and sum(len(b.writes) for _, b in self.parts) == self.width else None

    def _positions(self, block: Block, columns: Tensor) -> tuple[Tensor, Tensor]:
        """Which of `columns` the block writes, and where in the block; in the block's order."""
        inverse = torch.full((self.width,), -1).index_put_((block.writes,), torch.arange(len(block.writes)))
        hits = (inverse[columns] >= 0).nonzero()[:, 0]
        positions, order = inverse[columns[hits]].sort(stable=True)
        return hits[order], positions

    def take(self, columns: Tensor) -> LinearMap:
        parts = []
        for source, block in self.parts:
            writes, positions = self._positions(block, columns)
            if len(writes):
                reads = block.reads if self.dense else block.reads[positions]
                parts.append((source, Block(reads, writes, _columns(block.values, positions))))
        return LinearMap(len(columns), tuple(parts), self.dense, None if self.bias is None else self.bias[:, columns])

    def scaled(self, factors: Tensor) -> LinearMap:
        parts = tuple((source, b._replace(values=b.values * factors[b.writes])) for source, b in self.parts)
        return self._replace(parts=parts, bias=None if self.bias is None else self.bias * factors)

    def plus(self, other: LinearMap) -> LinearMap:
        return self._replace(parts=_coalesced(self.parts + other.parts), bias=_sum(self.bias, other.bias))

    def cost_after(self, outer: LinearMap) -> int:
        """The cost of `self.then(outer)`, before equal blocks are summed."""
        return sum(len(inner.reads) * len(block.writes) for _, inner, block, _, _ in self._meetings(outer))

    def _meetings(self, outer: LinearMap) -> Iterator[tuple[Any, Block, Block, Tensor, Tensor]]:
        for _, block in outer.parts:
            for source, inner in self.parts:
                rows, positions = self._positions(inner, block.reads)
                if len(rows):
                    yield source, inner, block, rows, positions

    def then(self, outer: LinearMap) -> LinearMap:
        """`outer` is dense, and takes this map's result as its one source."""
        parts, bias = [], outer.bias
        for source, inner, block, rows, positions in self._meetings(outer):
            first, second = _columns(inner.values, positions), block.values[:, rows]
            if self.dense:
                parts.append((source, Block(inner.reads, block.writes, first @ second)))
            else:
                parts.append((source, Block(inner.reads[positions], block.writes, first[:, None] * second)))
        for _, block in outer.parts if self.bias is not None else ():
            shift = (self.bias[:, None, block.reads] @ block.values)[:, 0]  # type: ignore[index]
            bias = _sum(bias, spread(shift, block.writes, outer.width))
        return LinearMap(outer.width, _coalesced(parts), True, bias)


def spread(x: Tensor, columns: Tensor, width: int) -> Tensor:
    """Return `x` in these columns, with zeros in the others. A linear layer that follows then skips the zeros."""
    return x.new_zeros(x.shape[0], width).index_copy(1, columns, x)


def _columns(values: Tensor, positions: Tensor) -> Tensor:
    return values if torch.equal(positions, torch.arange(values.shape[-1])) else values[..., positions]


def _sum(first: Tensor | None, second: Tensor | None) -> Tensor | None:
    return second if first is None else first if second is None else first + second


def _coalesced(parts: Iterable[tuple[Any, Block]]) -> tuple[tuple[Any, Block], ...]:
    sums: dict[Any, Block] = {}
    for source, block in parts:
        key = (source, block.reads.numpy().tobytes(), block.writes.numpy().tobytes())
        sums[key] = block._replace(values=block.values + sums[key].values) if key in sums else block
    return tuple((key[0], block) for key, block in sums.items())


def map_of_paths(path_sum: PathSum, coefficients: Tensor, tables: Sequence[Tensor | None]) -> LinearMap | None:
    """Turn a dense layer into a linear map of its one variable input, or return None if it is not such a map.

    `tables` holds the other inputs, each as [species or 1, size].
    """
    [width] = path_sum.output_sizes
    parts, bias = [], None
    for path in path_sum.paths:
        variable = [factor.squeezed() for factor in path.factors if tables[factor.operand] is None]
        frozen = [(coefficients[None], path.coefficients.squeezed())]
        frozen += [(table, f.squeezed()) for f in path.factors if (table := tables[f.operand]) is not None]
        read = variable[0] if variable else Segment(0, 0, "", ())
        if len(variable) > 1 or (blocks := _blocks(frozen, read, path.output.squeezed())) is None:
            return None
        for block in blocks:
            if variable:
                parts.append((None, block))
            else:
                bias = _sum(bias, spread(block.values[:, 0], block.writes, width))
    return LinearMap(width, _coalesced(parts), True, bias)


def _blocks(frozen: Sequence[tuple[Tensor, Segment]], read: Segment, write: Segment) -> list[Block] | None:
    """One block for each value of the modes that do not belong to a matrix, such as an irrep's component."""
    extents = {mode: extent for s in (read, write) for mode, extent in zip(s.modes, s.shape)}
    stepped = [m for m in extents if m in frozen[0][1].modes or (m in read.modes and m in write.modes)]
    if math.prod(extents[mode] for mode in stepped) > _MAX_BLOCKS:
        return None
    kept, blocks = [mode for mode in extents if mode not in stepped], []
    for values in torch.ones([extents[mode] for mode in stepped]).nonzero().tolist():
        point = dict(zip(stepped, values))

        def at(x: Tensor, segment: Segment, point: dict[str, int] = point) -> Tensor:
            part = x[:, segment.offset : segment.offset + segment.size].unflatten(1, (1, *segment.shape))[:, 0]
            return part[(slice(None), *(point.get(mode, slice(None)) for mode in segment.modes))]

        operands = [at(x, segment) for x, segment in frozen]
        if not operands[0].abs().max() <= 1e-14 * frozen[0][0].abs().nan_to_num(0, 0).max():  # a NaN has to stay
            subscripts = ["Z" + "".join(m for m in segment.modes if m not in point) for _, segment in frozen]
            # The ones supply any mode that the weights lack.
            equation = ",".join([*subscripts, *kept]) + "->Z" + "".join(kept)
            matrix = torch.einsum(equation, *operands, *(operands[0].new_ones(extents[mode]) for mode in kept))
            reads, writes = (at(torch.arange(s.offset + s.size)[None], s).flatten() for s in (read, write))
            blocks.append(Block(reads, writes, matrix.reshape(len(matrix), len(reads), len(writes))))
    return blocks
