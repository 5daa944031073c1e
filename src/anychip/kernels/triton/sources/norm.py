# mypy: ignore-errors
"""Layer norm and RMS norm, of `x + residual`."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.sums import carry


@triton.jit
def norm(
    x, residual, weight, bias, out, sums, rows,
    WIDTH: tl.constexpr, EPSILON: tl.constexpr, CENTERED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    """Three passes over each row. When a row fits in one block, the compiler merges their loads into one."""
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    first = row.to(tl.int64) * WIDTH

    mean = tl.zeros((ROWS, 1), tl.float32)
    if CENTERED:
        low = mean
        for start in range(0, WIDTH, COLUMNS):
            column = start + tl.arange(0, COLUMNS)[None, :]
            values = _load(x, residual, first + column, (row < rows) & (column < WIDTH))
            mean, low = _add(mean, low, tl.sum(values, 1, keep_dims=True), WIDTH > COLUMNS)
        mean = tl.div_rn(mean, tl.full((ROWS, 1), WIDTH, tl.float32))  # exact, so that a constant row gives zeros

    # Subtracting the mean first keeps the variance of a row that lies far from zero.
    squares = tl.zeros((ROWS, 1), tl.float32)
    rest = squares
    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _load(x, residual, first + column, (row < rows) & (column < WIDTH))
        deviations = tl.where(column < WIDTH, values - mean, 0.0)
        squares, rest = _add(squares, rest, tl.sum(deviations * deviations, 1, keep_dims=True), WIDTH > COLUMNS)
    factor = tl.rsqrt(squares / WIDTH + EPSILON)

    for start in range(0, WIDTH, COLUMNS):
        column = start + tl.arange(0, COLUMNS)[None, :]
        values = _load(x, residual, first + column, (row < rows) & (column < WIDTH))
        if sums is not None:
            tl.store(sums + first + column, values.to(sums.dtype.element_ty), (row < rows) & (column < WIDTH))
        values = (values - mean) * factor
        if weight is not None:
            values *= tl.load(weight + column, column < WIDTH).to(tl.float32)
        if bias is not None:
            values += tl.load(bias + column, column < WIDTH).to(tl.float32)
        tl.store(out + first + column, values.to(out.dtype.element_ty), (row < rows) & (column < WIDTH))


@triton.jit
def _add(high, low, term, LONG: tl.constexpr):
    if LONG:
        high, low = carry(high, low + term)
    else:
        high += term
    return high, low


@triton.jit
def _load(x, residual, place, inside):
    values = tl.load(x + place, inside, 0.0)
    if residual is not None:
        values += tl.load(residual + place, inside, 0.0)
    return values.to(tl.float32)
