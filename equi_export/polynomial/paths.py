"""The general form of a layer: a sum of einsum paths over segments of flat operands."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np


class Segment(NamedTuple):
    """A row-major block of one operand's row, with an einsum letter for each axis."""

    operand: int
    offset: int
    modes: str
    shape: tuple[int, ...]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def squeezed(self) -> Segment:
        kept = [(mode, extent) for mode, extent in zip(self.modes, self.shape) if extent != 1]
        return self._replace(modes="".join(m for m, _ in kept), shape=tuple(e for _, e in kept))

    def stride(self, mode: str) -> int:
        """The distance between neighbours along `mode`; 0 if the segment lacks it."""
        return sum(math.prod(self.shape[i + 1 :]) for i, own in enumerate(self.modes) if own == mode)


class Path(NamedTuple):
    """output += einsum(coefficients, *factors). `coefficients` points into `PathSum.coefficients`."""

    coefficients: Segment
    factors: tuple[Segment, ...]
    output: Segment

    def free_modes(self) -> dict[str, int]:
        """The extent of each mode that the coefficients do not run over."""
        return {
            mode: extent
            for segment in (*self.factors, self.output)
            for mode, extent in zip(segment.modes, segment.shape)
            if mode not in self.coefficients.modes
        }


@dataclass(frozen=True)
class PathSum:
    input_sizes: tuple[int, ...]
    output_sizes: tuple[int, ...]
    paths: tuple[Path, ...]
    coefficients: tuple[float, ...]

    @property
    def is_dense(self) -> bool:
        """Whether some path is a matrix product, which BLAS does better than an unrolled kernel."""
        return any(
            len(modes := path.free_modes()) > 1 and not set(modes) <= set(path.output.modes) for path in self.paths
        )

    @classmethod
    def build(
        cls,
        input_sizes: Sequence[int],
        output_sizes: Sequence[int],
        paths: Iterable[tuple[str, Any, Sequence[Segment], Segment]],
    ) -> PathSum:
        """From (coefficient modes, coefficient array, factors, output) for each path."""
        built: list[Path] = []
        coefficients: list[float] = []
        for modes, values, factors, output in paths:
            array = np.asarray(values, dtype=np.float64)
            if array.size and all(segment.size for segment in (*factors, output)):
                built.append(Path(Segment(0, len(coefficients), modes, array.shape), tuple(factors), output))
                coefficients += array.ravel().tolist()
        return cls(tuple(input_sizes), tuple(output_sizes), tuple(built), tuple(coefficients))

    @classmethod
    def from_descriptor(cls, polynomial: Any) -> PathSum:
        """From a `cuequivariance.SegmentedPolynomial`."""
        num_inputs = polynomial.num_inputs
        starts = [[part.start for part in operand.segment_slices()] for operand in polynomial.operands]
        paths = []
        for operation, product in polynomial.operations:
            subscripts = [str(modes) for modes in product.subscripts.operands]
            shapes = [operand.segments for operand in product.operands]
            for path in product.paths:
                segments = [
                    Segment(buffer, int(starts[buffer][index]), modes, tuple(map(int, shape[index])))
                    for buffer, index, modes, shape in zip(operation.buffers, path.indices, subscripts, shapes)
                ]
                # cuequivariance sorts an operation's buffers, so its output comes last.
                output = segments[-1]._replace(operand=segments[-1].operand - num_inputs)
                paths.append((str(product.coefficient_subscripts), path.coefficients, segments[:-1], output))
        return cls.build(
            [int(operand.size) for operand in polynomial.inputs],
            [int(operand.size) for operand in polynomial.outputs],
            paths,
        )

    def to_plain(self) -> tuple[Any, ...]:
        """Built-in types only: this is what pickles hold, so its layout must not change."""
        paths = [[tuple(s) for s in (p.coefficients, *p.factors, p.output)] for p in self.paths]
        return self.input_sizes, self.output_sizes, paths, self.coefficients

    @classmethod
    def from_plain(cls, plain: tuple[Any, ...]) -> PathSum:
        input_sizes, output_sizes, paths, coefficients = plain
        segments = [[Segment(*segment) for segment in path] for path in paths]
        return cls(input_sizes, output_sizes, tuple(Path(s[0], tuple(s[1:-1]), s[-1]) for s in segments), coefficients)
