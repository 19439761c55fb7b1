"""Choosing the intervals of a table, by their measured errors.

On each interval a function is the quintic that has its value and slope at both ends and in the middle. So energy and
forces are continuous, and vanish at the cutoff if the model's do. Distances are cut into zones of 0.1 Å from the cutoff
down, which puts the kinks of usual envelopes on knots. An interval is several whole zones, or an equal part of one.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from equi_export.compiler.log import Progress
from equi_export.compiler.radial import packing
from equi_export.package.errors import ExportError
from equi_export.polynomial.weights import DEGREE

# Of a function's largest value, or slope, at this distance and beyond.
TOLERANCE = 2e-6
ZONE = 0.1
_SHORTEST = 0.2
_WIDEST = 8  # zones in one interval
_MAX_INTERVALS = 512  # in one zone
# Places in an interval run from -1 to 1. The samples are where a quintic's errors in value and in slope peak.
_NODES = (-1.0, 0.0, 1.0)
_SAMPLES = (-0.86, -0.58, -0.3, 0.3, 0.58, 0.86)
_PAIRS_AT_A_TIME = 8

# Takes the pairs and lengths of some edges, and returns each function's values and slopes.
Functions = Callable[[Tensor, Tensor], Sequence[tuple[Tensor, Tensor]]]


class Intervals(NamedTuple):
    pairs: Tensor
    middles: Tensor
    radii: Tensor  # half of the width

    def points(self, places: Sequence[float]) -> tuple[Tensor, Tensor]:
        """Return the pairs and lengths at the first place of every interval, then at the second, and so on."""
        return torch.cat([self.pairs] * len(places)), torch.cat([self.middles + t * self.radii for t in places])

    def quintics(self, functions: Functions) -> list[Tensor]:
        """Return each function's coefficients of the powers of the place: [intervals, DEGREE + 1, width]."""
        count, found = self.pairs.shape[0], []
        for values, slopes in functions(*self.points(_NODES)):
            (left, middle, right), shape = values.view(3, count, values.shape[1]), (3, count, slopes.shape[1])
            falling, slope, rising = slopes.view(shape) * self.radii[:, None]
            # What the even powers, and the odd ones, add at the right end beyond the line through the middle.
            even, even_slope = (right + left) / 2 - middle, (rising - falling) / 4
            odd, odd_slope = (right - left) / 2 - slope, ((rising + falling) / 2 - slope) / 2
            powers = [2 * even - even_slope, 2.5 * odd - odd_slope, even_slope - even, odd_slope - 1.5 * odd]
            found.append(torch.stack([middle, slope, *powers], 1))
        return found


class _Spans(NamedTuple):
    """Runs of `zones` whole zones, each cut into `counts` equal intervals. At least one of the two is 1."""

    pairs: Tensor
    firsts: Tensor
    zones: Tensor
    counts: Tensor

    def pick(self, which: Tensor) -> _Spans:
        return _Spans(*(field[which] for field in self))

    def intervals(self, shortest: float) -> tuple[Intervals, Tensor]:
        """Return the intervals, and the span of each."""
        span, part = _parts(self.counts)
        radii = (self.zones.double() * ZONE / self.counts / 2)[span]
        middles = shortest + ZONE * self.firsts[span].double() + (2 * part + 1) * radii
        return Intervals(self.pairs[span], middles, radii), span

    def refined(self, factors: Tensor) -> _Spans:
        """Return these spans with intervals that are about `factors` times shorter."""
        pieces = torch.minimum(factors.clamp(max=_WIDEST).ceil().long(), self.zones)
        counts = torch.where(self.zones > 1, 1, (self.counts * factors).clamp(max=_MAX_INTERVALS).ceil().long())
        span, piece = _parts(pieces)
        begin, end = (self.zones[span] * (piece + i) // pieces[span] for i in (0, 1))
        return _Spans(self.pairs[span], self.firsts[span] + begin, end - begin, counts[span])


def _parts(counts: Tensor) -> tuple[Tensor, Tensor]:
    """For things with `counts` parts, return the thing that each part belongs to, and its position in that."""
    whole = torch.repeat_interleave(counts)
    return whole, torch.arange(len(whole)) - (counts.cumsum(0) - counts)[whole]


class Knots:
    """The intervals of `total` pairs. A function counts as its product with its entry in `matrices`, if any.

    If the tables will be `packed`, the errors are those of the quartics, and include the most that rounding can add.

    Attributes:
        intervals: In order of pair and distance. Each pair's last, of no width, serves the edges past the cutoff.
        starts, counts: For each pair and zone, its first interval and how many it has. A last zone is past the cutoff.
        errors: The largest in value and in slope.
    """

    def __init__(
        self,
        functions: Functions,
        matrices: Sequence[Tensor | None],
        total: int,
        cutoff: float,
        packed: bool,
        progress: Progress,
    ) -> None:
        self.functions, self.matrices, self.packed = functions, matrices, packed
        self.samples: Sequence[float] = packing.SAMPLES if packed else _SAMPLES
        self.degree = DEGREE - packed
        self.zones = max(1, math.ceil((cutoff - _SHORTEST) / ZONE - 1e-9))
        self.shortest = round(cutoff - self.zones * ZONE, 9)
        self.errors = torch.zeros(2, dtype=torch.float64)
        pairs, ones = torch.arange(total), torch.ones(total, dtype=torch.int64)
        found, batches = [_Spans(pairs, self.zones * ones, ones, ones)], pairs.split(_PAIRS_AT_A_TIME)
        for i, batch in enumerate(batches):
            if i % math.ceil(len(batches) / 10) == 0:
                progress(f"fitting tables, {int(batch[0]) + 1} of {total}")
            found += self._fitted(batch)
        spans = _Spans(*map(torch.cat, zip(*found)))
        spans = spans.pick((spans.pairs * (self.zones + 1) + spans.firsts).argsort())
        intervals, span = spans.intervals(self.shortest)
        beyond = spans.firsts[span] == self.zones
        self.intervals = Intervals(
            intervals.pairs, intervals.middles.masked_fill(beyond, 2 * cutoff + 2), intervals.radii * ~beyond
        )
        self.counts = spans.counts.repeat_interleave(spans.zones)
        self.starts = (spans.counts.cumsum(0) - spans.counts).repeat_interleave(spans.zones)

    def _fitted(self, pairs: Tensor) -> list[_Spans]:
        scales, found = self._scales(pairs), []
        owners, ends = torch.cartesian_prod(pairs, torch.arange(self.zones, 0, -_WIDEST)).T
        spans = _Spans(owners, (ends - _WIDEST).clamp(min=0), ends.clamp(max=_WIDEST), torch.ones_like(ends))
        while len(spans.pairs):
            intervals, span = spans.intervals(self.shortest)
            errors = self._errors(intervals, scales, int(pairs[0])).nan_to_num(math.inf)
            errors = errors.new_zeros(2, len(spans.pairs)).scatter_reduce(1, span.expand(2, -1), errors, "amax")
            excess = errors.amax(0) / TOLERANCE
            if (stuck := (excess > 1) & (spans.counts == _MAX_INTERVALS)).any():
                start = self.shortest + ZONE * int(spans.firsts[stuck].max())
                raise ExportError(
                    f"a radial function is not smooth between {start:.1f} and {start + ZONE:.1f} Å, so no table "
                    f"meets an error of {TOLERANCE:g}. Export without tables."
                )
            found.append(spans.pick(excess <= 1))
            self.errors = torch.maximum(self.errors, errors.masked_fill(excess > 1, 0).amax(1))
            # The slope's error goes with this power of the width.
            spans = spans.pick(excess > 1).refined(excess[excess > 1] ** (1 / self.degree))
        return found

    def _scales(self, pairs: Tensor) -> list[Tensor]:
        """Return what each function's errors count against: [value or slope, pairs, zones]."""
        middles = self.shortest + ZONE * (torch.arange(self.zones, dtype=torch.float64) + 0.5)
        scales = []
        sampled = self.functions(pairs.repeat_interleave(self.zones), middles.repeat(len(pairs)))
        for both, matrix in zip(sampled, self.matrices):
            largest = _largest(torch.stack(both), matrix).view(2, len(pairs), -1).flip(2).cummax(2).values.flip(2)
            # Near the end of its range, which for some pairs is short of the cutoff, a function vanishes. An error
            # there counts against its size halfway out.
            ends = middles[((largest > 0).sum(2, keepdim=True) - 1).clamp(min=0)]
            halfway = (middles < ends / 2).sum(2, keepdim=True)
            scales.append(torch.maximum(largest, largest.gather(2, halfway)).clamp(min=1e-300))
        return scales

    def _errors(self, intervals: Intervals, scales: Sequence[Tensor], first_pair: int) -> Tensor:
        """Return the largest error of any function: [value or slope, intervals]."""
        pairs, lengths = intervals.points(self.samples)
        zones = ((lengths - self.shortest) / ZONE).long()
        t, powers = torch.tensor(self.samples, dtype=torch.float64)[:, None], torch.arange(DEGREE + 1)
        basis, errors = torch.stack([t**powers, powers * t ** (powers - 1).clamp(min=0)]), []
        units = torch.stack([torch.ones_like(intervals.radii), intervals.radii])[:, None]  # slopes are by distance
        fitted, sampled = intervals.quintics(self.functions), self.functions(pairs, lengths)
        for ours, both, matrix, scale in zip(fitted, sampled, self.matrices, scales):
            ours = packing.quartics(ours) if self.packed else ours
            found = torch.einsum("ksp,ipw->ksiw", basis[..., : ours.shape[1]], ours) / units[..., None]
            error = _largest(found.flatten(1, 2) - torch.stack(both), matrix)
            if self.packed:
                error += (packing.rounding_errors(basis, _largest(ours[:, 3:], matrix)) / units).flatten(1)
            errors.append(error / scale[:, pairs - first_pair, zones])
        return torch.stack(errors).unflatten(2, (len(self.samples), -1)).amax((0, 2))


def _largest(rows: Tensor, matrix: Tensor | None) -> Tensor:
    """In pieces, so that the wide products stay in the cache."""
    pieces = rows.flatten(0, -2).split(128)
    return torch.cat([(x if matrix is None else x @ matrix).abs().amax(1) for x in pieces]).view(rows.shape[:-1])
