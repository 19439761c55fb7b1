"""The results of several models as one, under the keys of MACE's calculator."""

from collections.abc import Sequence
from typing import Any

import numpy as np

_WITH_SPREADS = ("energy", "forces", "stress")
SPREADS = [f"{name}_{suffix}" for name in _WITH_SPREADS for suffix in ("comm", "var")]


def combined(members: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Return the means. `energy_comm` and its kind have each member's value, and `energy_var` their variance."""
    if len(members) == 1:
        return members[0]
    results = {}
    for name in members[0]:
        values = np.array([member[name] for member in members])
        results[name] = values.mean(0)
        if name in _WITH_SPREADS:
            results |= {f"{name}_comm": values, f"{name}_var": values.var(0)}
    return results
