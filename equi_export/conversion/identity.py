"""Recognising other libraries' modules without importing those libraries."""

import re

import torch

from equi_export.torch_private.modules import has_hooks

_PLAIN_MACE_BLOCKS = {
    ("mace", "RealAgnosticInteractionBlock"),
    ("mace", "RealAgnosticResidualInteractionBlock"),
    ("mace", "RealAgnosticDensityInteractionBlock"),
    ("mace", "RealAgnosticDensityResidualInteractionBlock"),
}


def _library(kind: type) -> str:
    # torch.package, in which NequIP models are published, puts its own prefix before every module.
    return re.sub(r"^<torch_package_\d+>\.", "", kind.__module__).partition(".")[0]


def forward_owner(module: torch.nn.Module) -> tuple[str, str]:
    """The library and the class whose `forward` this module runs: a subclass counts unless it overrides that."""
    owner = next(kind for kind in type(module).__mro__ if "forward" in vars(kind))
    return _library(owner), owner.__name__


def ancestry(module: torch.nn.Module) -> list[tuple[str, str]]:
    return [(_library(kind), kind.__name__) for kind in type(module).__mro__]


def is_customised(module: torch.nn.Module) -> bool:
    """Whether a call does more than its class's `forward`, which a replacement would lose."""
    return "forward" in vars(module) or has_hooks(module)


def is_plain_mace_block(module: torch.nn.Module) -> bool:
    """Whether its convolution's weights are a network of the radial basis alone, with no bias."""
    return forward_owner(module) in _PLAIN_MACE_BLOCKS
