"""Choosing the intervals of a table, by their measured errors.

On each interval a function is the quintic that has its value and slope at both ends and in the middle. So energy and
forces are continuous, and vanish at the cutoff if the model's do. Distances are cut into zones of 0.1 Å from the cutoff
down, which puts the kinks of usual envelopes on knots. An interval is several whole zones, or an equal part of one.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from equi_export.compiler.log import Progress
from equi_export.compiler.radial import packing
from equi_export.compiler.radial.unfit import UnfitForTables
from equi_export.polynomial.weights import DEGREE

ZONE = 0.1
_WIDEST = 8  # zones in one interval
_MAX_INTERVALS = 512  # in one zone
# Places in an interval run from -1 to 1. A quintic's error there has the shape of t² (t² - 1)², whose slope peaks at
# the samples. Its value peaks elsewhere, at a multiple of theirs.
_NODES = (-1.0, 0.0, 1.0)
_SAMPLES = (-0.84, 0.84)
_VALUE_PEAK = 2.43
PAIRS_AT_A_TIME = 16
_MOST_THREADS = 8  # more would only wait for Python's lock

# Takes the pairs and lengths of some edges, and returns each function's values and slopes.
Functions = Callable[[Tensor, Tensor], Sequence[tuple[Tensor, Tensor]]]


class NotSmooth(UnfitForTables):
    def __init__(self, start: float, end: float, tolerance: float) -> None:
        super().__init__(
            f"a radial function is not smooth between {start:.1f} and {end:.1f} Å, so no table meets an error of "
            f"{tolerance:g}"
        )
        self.start = start


class Demands(NamedTuple):
    tolerance: float  # of a function's largest value, or slope, at this distance and beyond
    packed: bool  # if so, the errors include the most that packing can add
    most_intervals: float

    def check_size(self, intervals: int) -> None:
        if intervals > self.most_intervals:
            raise UnfitForTables(
                f"tables with an error of {self.tolerance:g} are too large to store. Fewer `elements` may allow them"
            )


class Zones(NamedTuple):
    """All are `ZONE` wide, but for the first, which begins at `shortest` and ends at `first_end`."""

    shortest: float
    first_end: float
    total: int

    @classmethod
    def between(cls, shortest: float, cutoff: float) -> Zones:
        total = max(1, round((cutoff - shortest) / ZONE))
        return cls(shortest, round(cutoff - (total - 1) * ZONE, 9), total)

    @property
    def fewest_intervals(self) -> int:
        return math.ceil(self.total / _WIDEST)

    def positions(self, lengths: Tensor) -> Tensor:
        """Return the number of each length's zone, plus the share of that zone that lies below the length."""
        in_first = (lengths - self.shortest) / (self.first_end - self.shortest)
        return torch.where(lengths < self.first_end, in_first, (lengths - self.first_end) / ZONE + 1)

    def starts(self, zones: Tensor) -> Tensor:
        return torch.where(zones > 0, self.first_end + ZONE * (zones.double() - 1), self.shortest)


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

    def intervals(self, zones: Zones) -> tuple[Intervals, Tensor]:
        """Return the intervals, and the span of each."""
        span, part = _parts(self.counts)
        begins, ends = zones.starts(self.firsts), zones.starts(self.firsts + self.zones)
        radii = ((ends - begins) / self.counts / 2)[span]
        middles = begins[span] + (2 * part + 1) * radii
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
        zones: Zones,
        demands: Demands,
        progress: Progress,
    ) -> None:
        self.functions, self.zones, self.demands = functions, zones, demands
        self.matrices = [None if matrix is None else matrix.float() for matrix in matrices]
        self.errors = torch.zeros(2, dtype=torch.float64)
        pairs, ones = torch.arange(total), torch.ones(total, dtype=torch.int64)
        found, batches = [_Spans(pairs, zones.total * ones, ones, ones)], pairs.split(PAIRS_AT_A_TIME)
        with _one_core_each(len(batches)) as each:
            fits, count = each(self._fitted, batches), total
            for i, batch in enumerate(batches):
                if i % math.ceil(len(batches) / 10) == 0:
                    progress(f"fitting tables, {int(batch[0]) + 1} of {total}")
                for fitting, errors in next(fits):
                    found.append(fitting)
                    self.errors, count = torch.maximum(self.errors, errors), count + int(fitting.counts.sum())
                demands.check_size(count)
        spans = _Spans(*map(torch.cat, zip(*found)))
        spans = spans.pick((spans.pairs * (zones.total + 1) + spans.firsts).argsort())
        intervals, span = spans.intervals(zones)
        beyond, cutoff = spans.firsts[span] == zones.total, float(zones.starts(torch.tensor(zones.total)))
        self.intervals = Intervals(
            intervals.pairs, intervals.middles.masked_fill(beyond, 2 * cutoff + 2), intervals.radii * ~beyond
        )
        self.counts = spans.counts.repeat_interleave(spans.zones)
        self.starts = (spans.counts.cumsum(0) - spans.counts).repeat_interleave(spans.zones)

    def _fitted(self, pairs: Tensor) -> list[tuple[_Spans, Tensor]]:
        """Return the spans that each round of refining has settled, with their largest errors."""
        scales, found = self._scales(pairs), []
        owners, ends = torch.cartesian_prod(pairs, torch.arange(self.zones.total, 0, -_WIDEST)).T
        spans = _Spans(owners, (ends - _WIDEST).clamp(min=0), ends.clamp(max=_WIDEST), torch.ones_like(ends))
        while len(spans.pairs):
            intervals, span = spans.intervals(self.zones)
            errors = self._errors(intervals, scales, int(pairs[0])).nan_to_num(math.inf)
            errors = errors.new_zeros(2, len(spans.pairs)).scatter_reduce(1, span.expand(2, -1), errors, "amax")
            excess = errors.amax(0) / self.demands.tolerance
            if (stuck := (excess > 1) & (spans.counts == _MAX_INTERVALS)).any():
                start, end = self.zones.starts(spans.firsts[stuck].max() + torch.arange(2)).tolist()
                raise NotSmooth(start, end, self.demands.tolerance)
            found.append((spans.pick(excess <= 1), errors.masked_fill(excess > 1, 0).amax(1)))
            # The slope's error goes with this power of the width.
            spans = spans.pick(excess > 1).refined(excess[excess > 1] ** (1 / (DEGREE - self.demands.packed)))
        return found

    def _scales(self, pairs: Tensor) -> list[Tensor]:
        """Return what each function's errors count against: [value or slope, pairs, zones]."""
        bounds = self.zones.starts(torch.arange(self.zones.total + 1))
        middles, scales = (bounds[:-1] + bounds[1:]) / 2, []
        sampled = self.functions(pairs.repeat_interleave(len(middles)), middles.repeat(len(pairs)))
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
        count, (pairs, lengths) = len(intervals.pairs), intervals.points(_NODES + _SAMPLES)
        zones, errors = self.zones.positions(lengths[-len(_SAMPLES) * count :]).long().view(-1, count), []
        units = torch.stack([torch.ones_like(intervals.radii), intervals.radii])[:, None]  # slopes are by distance
        for (values, slopes), matrix, scale in zip(self.functions(pairs, lengths), self.matrices, scales):
            slopes = slopes.view(-1, count, slopes.shape[1]) * intervals.radii[:, None]
            values, slopes, width = values.reshape(len(slopes), -1), slopes.flatten(1), values.shape[1]
            found = (_MISSES[0] @ values).addmm_(_MISSES[1], slopes).view(2, len(_SAMPLES), count, width)
            error = _largest(found, matrix)
            if self.demands.packed:
                quintics = (_POWERS[0] @ values).addmm_(_POWERS[1], slopes).view(-1, count, width).transpose(0, 1)
                error += packing.largest_errors(_largest(packing.lossy_coefficients(quintics), matrix))[:, None]
            errors.append(error / units / scale[:, intervals.pairs - first_pair, zones])
        return torch.stack(errors).amax((0, 2))


@contextlib.contextmanager
def _one_core_each(jobs: int) -> Iterator[Callable[..., Iterator[Any]]]:
    """Yield a `map` that runs jobs side by side. Their tensors are too small for torch's own threads to share."""
    if jobs == 1:
        yield map
        return
    threads = torch.get_num_threads()
    pool = ThreadPoolExecutor(min(threads, _MOST_THREADS), initializer=torch.set_num_threads, initargs=(1,))
    try:
        yield pool.map
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)  # threads that start later would inherit the 1


def _hermite_matrices() -> tuple[Tensor, Tensor]:
    """Return what gives the quintic's coefficients, and its errors, from values and slopes at the nodes and samples.

    Each is [of the values or of the slopes, results, places]. The errors are the values' and then the slopes'.
    """
    at_nodes, at_samples = (packing.powers_and_slopes(places).flatten(0, 1) for places in (_NODES, _SAMPLES))
    powers = torch.nn.functional.pad(at_nodes.inverse().unflatten(1, (2, -1)), (0, len(_SAMPLES)))
    sampled = torch.eye(2 * len(_SAMPLES), dtype=torch.float64, device="cpu").unflatten(1, (2, -1))
    misses = torch.tensordot(at_samples, powers, 1) - torch.nn.functional.pad(sampled, (len(_NODES), 0))
    misses[: len(_SAMPLES)] *= _VALUE_PEAK
    return powers.transpose(0, 1).contiguous(), misses.transpose(0, 1).contiguous()


_POWERS, _MISSES = _hermite_matrices()


def _largest(rows: Tensor, matrix: Tensor | None) -> Tensor:
    """Return the largest entry of each row times the matrix. A few digits of that are enough."""
    sizes = rows.abs().amax(-1)
    if matrix is None:
        return sizes
    units = (rows / sizes.clamp(min=1e-300)[..., None]).flatten(0, -2).float()
    # In pieces, so that the wide products stay in the cache.
    return sizes * torch.cat([(x @ matrix).abs_().amax(1) for x in units.split(256)]).view_as(sizes)
