# mypy: ignore-errors
"""`x @ y` for each batch item and head, with every size known only at run time if need be."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.products import multiply
from anychip.kernels.triton.sources.sums import carry


@triton.jit
def batched(
    x, y, out, heads, rows, columns, depth,
    x_offset, x_batch, x_head, x_row, y_offset, y_batch, y_head, y_row,
    TRANSPOSED: tl.constexpr, PRECISION: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
    SEGMENT: tl.constexpr,
):  # fmt: skip
    down, across = (rows + M - 1) // M, (columns + N - 1) // N
    matrix = (tl.program_id(0) // (down * across)).to(tl.int64)
    row = tl.program_id(0) // across % down * M + tl.arange(0, M)[:, None]
    column = tl.program_id(0) % across * N + tl.arange(0, N)[None, :]
    x += x_offset + matrix // heads * x_batch + matrix % heads * x_head + row.to(tl.int64) * x_row
    y += y_offset + matrix // heads * y_batch + matrix % heads * y_head
    y += column.to(tl.int64) * y_row if TRANSPOSED else column

    total = tl.zeros((M, N), tl.float32)
    high = total
    for step in range((depth + K - 1) // K):
        index = step * K + tl.arange(0, K)
        a = tl.load(x + index[None, :], (row < rows) & (index[None, :] < depth), 0.0)
        place = y + index[:, None] if TRANSPOSED else y + index[:, None].to(tl.int64) * y_row
        b = tl.load(place, (index[:, None] < depth) & (column < columns), 0.0)
        total = multiply(a, b, total, PRECISION)
        if SEGMENT > 0:  # noqa: SIM102, since this one is decided when the kernel is compiled
            if step % SEGMENT == SEGMENT - 1:
                high, total = carry(high, total)
    if SEGMENT > 0:
        total += high
    place = out + (matrix * rows + row) * columns + column
    tl.store(place, total.to(out.dtype.element_ty), (row < rows) & (column < columns))
