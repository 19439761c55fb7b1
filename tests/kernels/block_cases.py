"""Random block matrices, and their products against a whole matrix."""

import torch
from hypothesis import strategies as st

from equi_export.kernels.block_matrix import Block, BlockMatrix
from equi_export.kernels.block_product import BlockProduct
from equi_export.kernels.cpp.compiler import vector_bytes
from tests.support import assert_matches


@st.composite
def block_matrices(draw, sizes=None):
    def columns(size):
        start, stride = draw(st.integers(0, size - 1)), draw(st.integers(1, 3))
        chosen = torch.arange(start, size, stride)[: draw(st.integers(1, 70))]
        return chosen[torch.randperm(len(chosen))] if draw(st.booleans()) else chosen

    sizes, blocks = sizes or (draw(st.integers(1, 70)), draw(st.integers(1, 70))), []
    for _ in range(draw(st.integers(1, 4))):
        reads, writes = map(columns, sizes)
        reads = torch.cat([reads, reads[: draw(st.integers(0, 1))]])  # as after a broadcast
        classes = draw(st.sampled_from([1, 3]))
        blocks.append(Block(reads, writes, torch.randn(classes, len(reads), len(writes), dtype=torch.float64)))
    return BlockMatrix(*sizes, tuple(blocks))


def assert_product_is_right(matrix, dtype, rows, device):
    whole = torch.zeros(matrix.input_size, matrix.output_size, 3, dtype=torch.float64)
    for block in matrix.blocks:
        whole.index_put_((block.reads[:, None], block.writes), block.values.permute(1, 2, 0), accumulate=True)
    x, classes = torch.randn(rows, matrix.input_size, dtype=dtype, requires_grad=True), torch.randint(3, (rows,))
    product = BlockProduct(matrix, dtype, vector_bytes() if device == "cpu" else 0).to(device)
    outputs = [product(x.to(device), classes.to(device)), (x.double()[:, None] @ whole.movedim(2, 0)[classes])[:, 0]]
    cotangent = torch.randn_like(outputs[0])
    assert_matches(*([y, *torch.autograd.grad(y, x, cotangent.to(y))] for y in outputs))
