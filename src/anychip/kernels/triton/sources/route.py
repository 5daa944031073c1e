# mypy: ignore-errors
"""The SLOTS greatest of a row's scores, one after another, and their shares."""

import triton
import triton.language as tl


@triton.jit
def route(
    scores, out, sums,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, WEIGHING: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """`out` gets the shares, and `sums` the experts."""
    row, expert = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    x = tl.load(scores + row * EXPERTS + expert, expert < EXPERTS, -float("inf")).to(tl.float32)
    bits = x.to(tl.int32, bitcast=True)
    keys = tl.where(x != x, 0x7FFFFFFF, tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits))
    rank = tl.full((BLOCK,), SLOTS, tl.int32)
    for slot in tl.static_range(SLOTS):
        best = expert == tl.min(tl.where(keys == tl.max(keys), expert, BLOCK))
        rank, keys = tl.where(best, slot, rank), tl.where(best, -0x7FFFFFFF, keys)
    if WEIGHING != "scores":
        x = tl.exp(x - tl.max(x))
        x /= tl.sum(x if WEIGHING == "softmax" else tl.where(rank < SLOTS, x, 0.0))
    tl.store(out + row * SLOTS + rank, x, rank < SLOTS)
    tl.store(sums + row * SLOTS + rank, expert, rank < SLOTS)
