"""The results of several models as one, under the keys of MACE's calculator."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

WITH_SPREADS = ("energy", "forces", "stress")
SPREADS = [f"{name}_{suffix}" for name in WITH_SPREADS for suffix in ("comm", "var")]


def combined(members: Sequence[dict[str, Any]], added: Mapping[str, Any]) -> dict[str, Any]:
    """Return the means. `energy_comm` and its kind have each member's value, and `energy_var` their variance.

    `added` has the results of D3, which are added to each member's.
    """
    members = [{name: x + added[name] if name in added else x for name, x in one.items()} for one in members]
    if len(members) == 1:
        return members[0]
    results = {}
    for name in members[0]:
        values = np.array([member[name] for member in members])
        results[name] = values.mean(0)
        if name in (*WITH_SPREADS, "dipole"):
            results |= {f"{name}_comm": values, f"{name}_var": values.var(0)}
    return results
