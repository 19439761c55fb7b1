"""The Triton kernel that multiplies rows by a block matrix. block_plan.py makes its tables."""

import triton
import triton.language as tl


@triton.jit
def _columns(starts, COUNT: tl.constexpr, RUN: tl.constexpr):  # type: ignore[no-untyped-def]
    """Return `COUNT` columns that come in aligned runs, and which of them are not padding."""
    place = tl.arange(0, COUNT)
    start = tl.load(starts + place // RUN)
    return tl.max_contiguous(tl.multiple_of(start + place % RUN, RUN), RUN), start >= 0


@triton.jit
def _on_tensor_cores(left, right_high, right_low):  # type: ignore[no-untyped-def]
    """Tensor cores take 11 bits of each number. Three products, of high and low parts, give float32's accuracy.

    They also round every sum toward zero. So the small products come first, and the caller adds up the results.
    """
    high = ((left.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    product = tl.dot(left - high, right_high, input_precision="tf32")
    product = tl.dot(high, right_low, product, input_precision="tf32")
    return tl.dot(high, right_high, product, input_precision="tf32")


@triton.jit(do_not_specialize=["rows"])
def multiply_blocks(  # type: ignore[no-untyped-def]
    x,
    y,
    weights,
    reads,
    writes,
    steps,
    spans,
    sorted_classes,
    order,
    rows,
    INPUT_SIZE: tl.constexpr,
    OUTPUT_SIZE: tl.constexpr,
    CLASSES: tl.constexpr,
    ROWS: tl.constexpr,
    DEPTH: tl.constexpr,
    WIDTH: tl.constexpr,
    READ_RUN: tl.constexpr,
    WRITE_RUN: tl.constexpr,
):
    """A program computes one tile of output columns for some rows that are neighbours in the order of their classes."""
    tile = tl.program_id(1)
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    live = row < rows
    if CLASSES > 1:
        row_class = tl.load(sorted_classes + row, mask=live, other=CLASSES)
        row = tl.load(order + row, mask=live, other=0)
    else:
        row_class = tl.where(live, 0, CLASSES).to(tl.int64)
    in_panel = tl.arange(0, DEPTH)[:, None] + tl.arange(0, WIDTH)[None, :] * DEPTH
    first, last = tl.load(spans + 2 * tile), tl.load(spans + 2 * tile + 1)
    total = tl.zeros((ROWS, WIDTH), x.dtype.element_ty)
    # Most programs hold one class. One that holds several makes a pass for each, with the other rows as zeros.
    current = tl.min(row_class, 0)
    while current < CLASSES:
        for step in range(first, last):
            read, is_read = _columns(reads + step * (DEPTH // READ_RUN), DEPTH, READ_RUN)
            taken = (row_class == current)[:, None] & is_read[None, :]
            left = tl.load(x + row[:, None] * INPUT_SIZE + read[None, :], mask=taken, other=0.0)
            panel = tl.load(steps + 2 * step) + current * tl.load(steps + 2 * step + 1)
            if x.dtype.element_ty == tl.float32:
                right = weights + panel * (2 * DEPTH * WIDTH) + in_panel
                total += _on_tensor_cores(left, tl.load(right), tl.load(right + DEPTH * WIDTH))
            else:
                right = weights + panel * (DEPTH * WIDTH) + in_panel
                total = tl.dot(left, tl.load(right), total, input_precision="ieee", out_dtype=tl.float64)
        current = tl.min(tl.where(row_class > current, row_class, CLASSES), 0)
    write, is_written = _columns(writes + tile * (WIDTH // WRITE_RUN), WIDTH, WRITE_RUN)
    tl.store(y + row[:, None] * OUTPUT_SIZE + write[None, :], total, mask=live[:, None] & is_written[None, :])
