"""The options of one export, which every stage reads from the same record."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from equi_export.compiler.log import Log
from equi_export.potentials.choices import check_flags
from equi_export.torch_private.tracing import Op


@dataclass(frozen=True)
class Options:
    """The docstring of `export` describes each."""

    dynamic_shapes: Any = None
    device: torch.device | str | None = None
    dtype: torch.dtype | None = None
    head: str | None = None
    elements: Iterable[int | str] | None = None
    outputs: Iterable[str] = ()
    heat_flux: bool = False
    tabulate: bool | None = None
    fallback_ops: Sequence[Op] = ()
    cpu_arch: str = "native"
    verify: bool = True
    log: Log = field(default_factory=lambda: Log(progress=False))

    def __post_init__(self) -> None:
        check_flags(tabulate=False if self.tabulate is None else self.tabulate)
        check_flags(verify=self.verify, heat_flux=self.heat_flux)
        if self.dtype not in (None, torch.float32, torch.float64):
            raise ValueError(f"dtype must be torch.float32 or torch.float64, got {self.dtype!r}")
