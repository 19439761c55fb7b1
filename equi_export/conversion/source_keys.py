"""Giving a replacement the state dict of the module that it replaces, so that each loads into the other."""

from typing import Any

import torch
from torch import Tensor

from equi_export.nn.cuet_checkpoints import is_coefficient_key
from equi_export.nn.evaluator import same_coefficients


class SourceKeys:
    """State dict hooks that stand for the difference between a layer's keys and its source's.

    Attributes:
        constants: The source's tensors that the layer has built into its coefficients, such as
            Clebsch-Gordan tables. They are saved as they are, and must be unchanged when loaded.
        own: The layer's keys that the source lacks. They are not saved, but they still load.
    """

    def __init__(self, layer: torch.nn.Module, source: torch.nn.Module) -> None:
        ours, theirs = layer.state_dict(), source.state_dict()
        # On the CPU, because moving the layer does not move these.
        self.constants = {
            key: x if x.is_meta else x.to("cpu", copy=True) for key, x in theirs.items() if key not in ours
        }
        self.own = [key for key in ours if key not in theirs]

    def attach(self, layer: torch.nn.Module) -> None:
        layer.register_state_dict_post_hook(self)
        layer.register_load_state_dict_pre_hook(self.absorb)

    def __call__(self, layer: torch.nn.Module, state_dict: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        """The hook after saving. torch sets an attribute on this hook, which a bound method would not allow."""
        for key in self.own:
            del state_dict[prefix + key]
        # Copies, because an edit of the state dict must not change what a later one is checked against.
        state_dict.update({prefix + key: value.clone() for key, value in self.constants.items()})

    def absorb(self, layer: torch.nn.Module, state_dict: dict[str, Tensor], prefix: str, *rest: Any) -> None:
        """The hook before loading. The constants are optional, since the layer does not read them."""
        errors = rest[-1]
        for key, value in self.constants.items():
            if prefix + key not in state_dict or is_coefficient_key(key):  # a drop-in checks cuEquivariance's itself
                continue
            given = state_dict.pop(prefix + key)
            if not value.is_meta and not same_coefficients(given, value.double()):
                errors.append(
                    f"{prefix}{key} differs from the value that this layer was converted with: the checkpoint comes "
                    "from another basis or Clebsch-Gordan convention. Load it into the source model, and convert that."
                )
