"""D3's sums in plain torch ops, over a list of pairs, for a machine that has a package but no compiler."""

from typing import Any

import torch
import vesin
from torch import Tensor

from equi_export.dispersion.terms import Terms

_PAIRS_AT_A_TIME = 1 << 16


def sum_pairs(terms: Terms, layout: Any, own: Tensor, other: Tensor, kinds: Tensor) -> Tensor:
    """As `cpp.sum_pairs`."""
    sums = own.new_zeros(len(own), len(terms.sums), dtype=torch.float64)
    names: dict[str, Any] = {"sqrt": torch.sqrt, "exp": torch.exp, "inside": lambda x: x}
    code = compile("\n".join([*terms.lines, f"values = [{', '.join(terms.sums)}]"]), "D3's terms", "exec")
    for system, (ax, bx, by, cx, cy, cz, far, near, *_) in enumerate(layout.bricks.tolist()):
        [atoms] = torch.where(layout.systems == system)
        search = vesin.NeighborList(cutoff=max(far if terms.cutoff == "far" else near, 1e-3), full_list=True)
        cell = [[ax, 0, 0], [bx, by, 0], [cx, cy, cz]]
        found = search.compute(layout.positions[atoms].double().cpu().numpy(), cell, True, "PD", copy=False)
        for first in range(0, len(found[0]), _PAIRS_AT_A_TIME):
            pairs, vectors = (x[first : first + _PAIRS_AT_A_TIME] for x in found)
            centres, partners = atoms[torch.tensor(pairs.T.astype("int64"), device=own.device)]
            vectors = own.new_tensor(vectors)
            names |= zip(("dx", "dy", "dz", "r2"), (*vectors.T, vectors.square().sum(1)))
            names |= {f"own{k}": x for k, x in enumerate(own[centres].T)}
            names |= {f"other{k}": x for k, x in enumerate(other[kinds[centres], :, partners].T)}
            exec(code, names)
            sums.index_add_(0, centres, torch.stack(names["values"], 1).double())
    return sums
