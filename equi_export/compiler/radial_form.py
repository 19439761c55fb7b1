"""Whether a potential's package computes its radial functions, or takes them from tables."""

from typing import NamedTuple

import torch

# The errors that a table may have, by the float type whose bound the package is to meet. Each is 1/25 of that bound.
TOLERANCES = {torch.float32: 2e-6, torch.float64: 4e-11}


class RadialForm(NamedTuple):
    table_precision: torch.dtype | None  # None: there are no tables
    reason: str
    was_asked_for: bool = False  # if not, tables are given up when they turn out not to fit the model

    @property
    def name(self) -> str:
        return "tables" if self.table_precision else "exact"

    def __str__(self) -> str:
        return f"{'tables' if self.table_precision else 'exact radial functions'}, because {self.reason}"


def first_choice(tabulate: bool | None, dtype: torch.dtype, backend: str) -> RadialForm:
    if tabulate is not None:
        return RadialForm(torch.float32 if tabulate else None, f"tabulate={tabulate} was given", was_asked_for=True)
    if backend == "aten":
        return RadialForm(None, "tables need fused kernels, and the backend is aten")
    if dtype == torch.float64 and backend == "triton":
        return RadialForm(None, "tables within float64's bound are not known to be faster on a GPU")
    return RadialForm(dtype, f"they are faster, and meet {str(dtype).removeprefix('torch.')}'s bound")
