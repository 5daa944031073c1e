"""Steps on small matrices that several kernels share."""

from collections.abc import Callable, Iterable, Sequence

from anychip.kernels.dsl.buffers import Buffer
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.values import Index, Type, Value, fma, shuffle


def add_outer_product(
    sums: list[Value], scalars: Iterable[Value], vectors: Sequence[Value], multiply: Callable[..., Value] = fma
) -> None:
    """Add an outer product to a tile of sums.

    `sums` is row-major, with a row for each scalar. Pass `scalars` lazily, so that only one needs a register.
    """
    for row, scalar in enumerate(scalars):
        for column, vector in enumerate(vectors):
            cell = row * len(vectors) + column
            sums[cell] = multiply(scalar, vector, sums[cell])


def fill(f: Function, target: Buffer, count: Index, number: float) -> None:
    """Fill memory with a number. `count` is a whole number of vectors."""
    for start in f.range(0, count, f.lanes):
        target.store(start, f.constant(number, Type("i32", f.lanes)) if target.dtype == "i32" else f.splat(number))


def copy_rows(
    f: Function,
    source: Buffer,
    source_pitch: Index,
    target: Buffer,
    target_pitch: Index,
    rows: Index,
    width: Index,
    exact: bool = False,
) -> None:
    """Copy a matrix, converting between the two buffers' types. `exact` promises a width of whole vectors."""
    for row in f.range(0, rows):
        read, written = source + row * source_pitch, target + row * target_pitch
        for column, mask in f.vectors(width, exact=exact):
            written.store(column, read.load(column, mask), mask)


def transpose(f: Function, source: Buffer, source_pitch: int, target: Buffer, target_pitch: int) -> None:
    """One square of `lanes` by `lanes`, in registers."""
    for row, vector in enumerate(transposed([source.load(row * source_pitch) for row in range(f.lanes)])):
        target.store(row * target_pitch, vector)


def transposed(rows: Sequence[Value]) -> Sequence[Value]:
    half = len(rows) // 2
    low = [lane + side for lane in range(half) for side in (0, len(rows))]
    high = [lane + half for lane in low]
    for _ in range(half.bit_length()):  # each round of interleaving moves one bit from the row to the column
        rows = [shuffle(rows[row], rows[row + half], picks) for row in range(half) for picks in (low, high)]
    return rows
