"""MACE's layers with weights for each element, computed for the elements of a batch alone.

A foundation model has 89 elements, and a batch has a few. A package folds the weights of each element into constant
tables. In training the weights change and need gradients, so each step picks those of its own batch's elements.
"""

import math
from typing import Any

import torch
from torch import Tensor

from equi_export.conversion import e3nn_layers, mace_layers
from equi_export.conversion.comparison import compare
from equi_export.conversion.errors import NotConvertible
from equi_export.package.errors import ExportError

# Atoms of one element go through a matrix product this many at a time.
_BLOCK_ATOMS = 16


def use_present_elements(model: Any) -> None:
    """Make the contractions and the skip connections of a converted MACE skip the elements that a batch lacks."""
    for product in model.products:
        if isinstance(product.symmetric_contractions, mace_layers.SymmetricContraction):
            product.symmetric_contractions.skips_absent_elements = True
    for block in model.interactions:
        if _picks_a_matrix(source := getattr(block, "skip_tp", None)):
            block.skip_tp = ElementLinear(source)
            _require_agreement(block.skip_tp, source)


def _picks_a_matrix(layer: Any) -> bool:
    """Whether this is a fully connected product with one set of scalars, which in MACE is the element's one-hot."""
    return (
        type(layer) is e3nn_layers.TensorProduct
        and [ir.l for _, ir in layer.irreps_in2] == [0]
        and bool(layer.internal_weights)
        and all(step.connection_mode == "uvw" and step.has_weight for step in layer.instructions)
    )


class ElementLinear(torch.nn.Module):
    """The product of features with a one-hot, as a linear layer whose matrices are picked by each atom's element."""

    def __init__(self, product: Any) -> None:
        super().__init__()
        self.weight, self.instructions = product.weight, product.instructions
        self.num_elements = product.irreps_in2.dim
        self.inputs = [(mul, ir.dim) for mul, ir in product.irreps_in1]
        self.outputs = [(mul, ir.dim) for mul, ir in product.irreps_out]

    def forward(self, x: Tensor, node_attrs: Tensor) -> Tensor:
        # The number of blocks is needed on the host, so they are planned there.
        elements = mace_layers.elements_of(node_attrs, self.num_elements).cpu()
        block_elements, places = (one.to(x.device) for one in _blocks(elements, self.num_elements))
        blocks, rows = len(block_elements), len(block_elements) * _BLOCK_ATOMS
        padded = x.new_zeros(rows, x.shape[1]).index_copy(0, places, x)
        pieces = padded.split([mul * dim for mul, dim in self.inputs], dim=1)
        weights = self.weight.split([math.prod(step.path_shape) for step in self.instructions])
        sums: dict[int, Tensor] = {}
        for step, weight in zip(self.instructions, weights):
            mul, dim = self.inputs[step.i_in1]
            matrices = weight.view(step.path_shape).index_select(1, block_elements).transpose(0, 1)
            features = pieces[step.i_in1].unflatten(1, (mul, dim)).mT.reshape(blocks, _BLOCK_ATOMS * dim, mul)
            # Coupling with a scalar is the identity, over the root of the irrep's dimension.
            mixed = torch.bmm(features, matrices * (step.path_weight / dim**0.5))
            value = mixed.view(rows, dim, mixed.shape[2]).mT.flatten(1)
            sums[step.i_out] = sums[step.i_out] + value if step.i_out in sums else value
        parts = [sums[i] if i in sums else x.new_zeros(rows, mul * dim) for i, (mul, dim) in enumerate(self.outputs)]
        return torch.cat(parts, dim=1).index_select(0, places)


def _blocks(elements: Tensor, num_elements: int) -> tuple[Tensor, Tensor]:
    """Sort atoms into blocks of one element. Return each block's element, and each atom's row among all blocks."""
    counts = torch.bincount(elements, minlength=num_elements)
    padding = -counts % _BLOCK_ATOMS
    in_order, order = elements.sort(stable=True)
    rows = torch.arange(len(elements)) + (padding.cumsum(0) - padding)[in_order]
    block_elements = torch.repeat_interleave((counts + padding) // _BLOCK_ATOMS)
    return block_elements, torch.empty_like(rows).index_copy(0, order, rows)


def _require_agreement(layer: ElementLinear, source: Any) -> None:
    like = {"dtype": layer.weight.dtype, "device": layer.weight.device}
    x = torch.randn(3, source.irreps_in1.dim).to(**like)
    one_hot = torch.eye(layer.num_elements, **like)[[-1, 0, -1]]
    try:
        fault = compare(lambda: layer(x, one_hot), lambda: source(x, one_hot), x.device)
    except NotConvertible as reason:
        fault = str(reason)
    if fault:
        raise ExportError(f"a skip connection cannot be computed by element, because {fault}. Use mace_run_train.")
