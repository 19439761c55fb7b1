"""Sorting atoms so that a kernel finds their partners without a list of pairs, of which D3 has up to 50,000 an atom.

Each cell is turned so that its first vector lies along x, and its second in the xy plane. Its atoms are then wrapped
into a rectangular *brick*, which tiles space just as the cell does. The brick is cut into *rods* along x. A rod holds
its atoms in the order of x, and goes on past both ends with their images. So the partners that an atom has in one
image of a rod are one run of memory. An open direction counts as periodic, with a gap that no pair can span.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from ase import units

from equi_export.dispersion.parameters import BOHR
from equi_export.structures.limits import checked_box

# In Bohr. Thinner rods fit the sphere of the cutoff better, but give shorter runs.
_ROD_WIDTH, _BIN_LENGTH = 16.0, 2.0
# In Bohr. The search reaches this far past the cutoff, to cover its own rounding.
MARGIN = 0.01
# In Bohr². A partner that is closer than this is the atom itself.
CLOSEST2 = 1e-6
# A kernel reads whole vectors, also at the end of the last run.
_PADDING = 64
# In Å. In a periodic structure, the time for an atom grows with the cube of the cutoff.
LONGEST_CUTOFF = 200.0

# The columns of `Layout.bricks` and `Layout.grids`. The vectors a, b and c are those of the turned cell.
BRICK = ("ax", "bx", "by", "cx", "cy", "cz", "far", "near", "hx", "hy", "hz")
GRID = ("nx", "ny", "nz", "first_bin")


class System(NamedTuple):
    """One structure, in Å. `box` is its cell as `checked_box` returns it."""

    numbers: np.ndarray
    positions: np.ndarray
    box: np.ndarray
    periodic: Sequence[bool]


def checked_system(numbers: np.ndarray, positions: np.ndarray, cell: np.ndarray, periodic: Sequence[bool]) -> System:
    return System(numbers, positions, checked_box(positions, cell, periodic), periodic)


class Layout(NamedTuple):
    """A batch of structures, in Bohr. A *slot* is an atom or one of its images, at its place in a rod."""

    positions: np.ndarray  # [atoms, 3]
    systems: np.ndarray  # [atoms]
    order: np.ndarray  # [atoms], in which successive atoms share most of their partners
    bricks: np.ndarray  # [systems, BRICK]: the cell, the two cutoffs, which are less in a molecule, and a bin's sides
    grids: np.ndarray  # [systems, GRID]: how many bins lie along each axis, and the number of the first
    starts: np.ndarray  # [bins + 1]: each bin's first slot
    slots: np.ndarray  # [3, slots]: their positions
    owners: np.ndarray  # [slots]: their atoms


def lay_out(batch: Sequence[System], cutoff: float, coordination_cutoff: float) -> tuple[Layout, np.ndarray]:
    """Also returns each system's rotation, which turns a row vector of the layout back. No system may be empty."""
    counts = np.array([len(one.numbers) for one in batch])
    systems = np.repeat(np.arange(len(batch)), counts)
    boxes, longest = map(np.array, zip(*(_closed_box(one, cutoff) for one in batch)))
    rotations, cells = (x.transpose(0, 2, 1) for x in np.linalg.qr(boxes.transpose(0, 2, 1) / BOHR))
    signs = np.sign(np.diagonal(cells, axis1=1, axis2=2))
    rotations, cells, longest = rotations * signs[:, :, None], cells * signs[:, None, :], longest / BOHR
    sides = np.diagonal(cells, axis1=1, axis2=2)
    positions = np.concatenate([one.positions @ (turn.T / BOHR) for one, turn in zip(batch, rotations)])
    for axis in (2, 1, 0):
        positions -= np.floor(positions[:, axis] / sides[systems, axis])[:, None] * cells[systems, axis]

    # Where most of a brick is empty, bins are larger, so that their number follows that of the atoms.
    overhang = longest + 2 * MARGIN
    spans = sides + np.outer(2 * overhang, [1, 0, 0])
    width = np.maximum(_ROD_WIDTH, np.sqrt(sides[:, 1] * sides[:, 2] / counts))
    rods = np.clip(np.round(sides[:, 1:] / width[:, None]), 1, counts[:, None])
    along = np.ceil(spans[:, 0] * np.minimum(1 / _BIN_LENGTH, 4 * counts / sides[:, 0] / rods.prod(1)))
    shape = np.column_stack([along, rods]).astype(np.int64)
    steps, bin_counts = spans / shape, shape.prod(1)
    first_bins = np.cumsum(bin_counts) - bin_counts

    period, before = sides[systems, 0], overhang[systems]
    lowest = np.ceil((-before - positions[:, 0]) / period)
    copies = (np.floor((period + before - positions[:, 0]) / period) - lowest + 1).astype(np.int64)
    owners = np.repeat(np.arange(len(positions)), copies)
    images = np.arange(len(owners)) - np.repeat(np.cumsum(copies) - copies - lowest, copies)
    x, of_slot = positions[owners, 0] + images * period[owners], systems[owners]

    y, z = np.clip(positions[:, 1:] // steps[systems, 1:], 0, shape[systems, 1:] - 1).astype(np.int64).T
    rod_starts = first_bins[systems] + (z * shape[systems, 1] + y) * shape[systems, 0]
    in_rod = np.minimum(((x + before[owners]) / steps[of_slot, 0]).astype(np.int64), shape[of_slot, 0] - 1)
    bins = rod_starts[owners] + in_rod
    by_bin = np.argsort(bins, kind="stable")
    starts = np.concatenate([[0], np.cumsum(np.bincount(bins, minlength=bin_counts.sum()))])
    order = owners[by_bin[images[by_bin] == 0]]

    padded = np.concatenate([by_bin, np.zeros(_PADDING, np.int64)])
    owners = owners[padded]
    slots = np.stack([x[padded], positions[owners, 1], positions[owners, 2]])
    near = np.minimum(longest, coordination_cutoff / units.Bohr)  # torch-dftd converts this one with ASE's Bohr
    bricks = np.column_stack([cells.reshape(-1, 9)[:, [0, 3, 4, 6, 7, 8]], longest, near, steps])
    grids = np.column_stack([shape, first_bins])
    return Layout(positions, systems, order, bricks, grids, starts, slots, owners), rotations


def _closed_box(system: System, cutoff: float) -> tuple[np.ndarray, float]:
    """Return a cell that is periodic in all directions, and the length past which no pair counts."""
    if any(system.periodic) and cutoff > LONGEST_CUTOFF:
        raise ValueError(f"D3's cutoff is {cutoff:g} Å, and the limit in a periodic structure is {LONGEST_CUTOFF:g} Å")
    if all(system.periodic):
        return system.box, cutoff
    extents = np.ptp(system.positions @ system.box.T, axis=0)  # the box has unit normals along the open directions
    longest = cutoff if any(system.periodic) else min(cutoff, float(np.linalg.norm(extents)) + 1)
    return system.box * np.where(system.periodic, 1, extents + longest + 1)[:, None], longest
