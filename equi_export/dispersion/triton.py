"""D3's sums on a GPU, in Triton. A program is one warp, which takes a share of one atom's layers of rods."""

import functools
from typing import Any

import torch
from torch import Tensor

from equi_export.dispersion.layout import BRICK, CLOSEST2, GRID, MARGIN
from equi_export.dispersion.terms import Terms
from equi_export.kernels.triton.source import define
from equi_export.package.machine import on_device

# They fill a GPU even with few atoms, and keep each sum short enough for float32.
_SHARES = 8

# The search is that of sums.cpp.
_KERNEL = """
import triton
import triton.language as tl
from triton.language import exp, floor, sqrt

@triton.jit(do_not_specialize=["count"])
def equi_d3(positions, bricks, slots, own, other, systems, order, grids, starts, kinds, sums, count):
    atom, share, lane = tl.load(order + tl.program_id(0)), tl.program_id(1), tl.arange(0, 32)
    system, count = tl.load(systems + atom), count.to(tl.int64)
    other += tl.load(kinds + atom) * {terms.other} * count
    {loads}
    limit = {terms.cutoff}
    reach = limit + {margin}
    {zeros}
    kz = floor((z0 - reach) / hz) + share
    while kz * hz < z0 + reach:
        nc = floor((kz + 0.5) / nz)
        y1, z = y0 - nc * cy, z0 - nc * cz
        gap_z = tl.maximum(tl.maximum(kz * hz - z0, z0 - (kz + 1) * hz), 0)
        across2 = tl.maximum(reach * reach - gap_z * gap_z, 0)
        across = sqrt(across2)
        ky = floor((y1 - across) / hy)
        while ky * hy < y1 + across:
            nb = floor((ky + 0.5) / ny)
            x1 = x0 - nc * cx - nb * bx
            x, y = x1 - floor(x1 / ax) * ax, y1 - nb * by
            gap_y = tl.maximum(tl.maximum(ky * hy - y1, y1 - (ky + 1) * hy), 0)
            along, middle = sqrt(tl.maximum(across2 - gap_y * gap_y, 0)), x + far + 2 * {margin}
            rod = starts + first_bin + ((kz - nc * nz).to(tl.int64) * ny + (ky - nb * ny).to(tl.int64)) * nx
            first = tl.load(rod + tl.minimum(tl.maximum(((middle - along) / hx).to(tl.int64), 0), nx))
            end = tl.load(rod + tl.minimum(((middle + along) / hx).to(tl.int64) + 1, nx))
            while first < end:
                slot = first + lane
                live = slot < end
                dx = tl.load(slots + slot, live, 0) - x
                dy = tl.load(slots + count + slot, live, 0) - y
                dz = tl.load(slots + 2 * count + slot, live, 0) - z
                r2 = dx * dx + dy * dy + dz * dz
                counts = live & (r2 < limit * limit) & (r2 > {closest2})
                r2 = tl.where(counts, r2, 1)
                {body}
                first += 32
            ky += 1
        kz += {shares}
    row = atom * {shares} + share
    {stores}
"""


@functools.cache
def _kernel(terms: Terms) -> Any:
    rows = {
        "positions + 3 * atom": ("x0", "y0", "z0"),
        f"bricks + {len(BRICK)} * system": BRICK,
        f"grids + {len(GRID)} * system": GRID,
        f"own + {terms.own} * atom": [f"own{k}" for k in range(terms.own)],
    }
    loads = [f"{name} = tl.load({row} + {k})" for row, names in rows.items() for k, name in enumerate(names)]
    body = [f"other{k} = tl.load(other + {k} * count + slot, live, 1)" for k in range(terms.other)]
    body += [*terms.lines, *(f"sum{k} += {value}" for k, value in enumerate(terms.sums))]
    sums = range(len(terms.sums))
    source = _KERNEL.format(
        terms=terms,
        margin=MARGIN,
        closest2=CLOSEST2,
        shares=_SHARES,
        loads="\n    ".join(loads),
        zeros="\n    ".join(f"sum{k} = tl.zeros([32], x0.dtype)" for k in sums),
        body=("\n" + 16 * " ").join(body).replace("inside(", "tl.where(~counts, 0, "),
        stores="\n    ".join(f"tl.store(sums + row * {len(sums)} + {k}, tl.sum(sum{k}))" for k in sums),
    )
    return define("equi_d3", source)


def sum_pairs(terms: Terms, layout: Any, own: Tensor, other: Tensor, kinds: Tensor) -> Tensor:
    """As `cpp.sum_pairs`."""
    sums = own.new_empty(len(own), _SHARES, len(terms.sums))
    floats = (layout.positions, layout.bricks, layout.slots, own, other.index_select(2, layout.owners))
    indices = (layout.systems, layout.order, layout.grids, layout.starts, kinds)
    with on_device(own.device):
        _kernel(terms)[len(own), _SHARES](*floats, *indices, sums, len(layout.owners), num_warps=1)
    return sums.sum(1, dtype=torch.float64)
