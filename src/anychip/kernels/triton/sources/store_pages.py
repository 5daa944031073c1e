# mypy: ignore-errors
"""Write to a paged KV cache. A program has HEADS_BLOCK heads of one token."""

import triton
import triton.language as tl


@triton.jit
def store_pages(
    k, v, positions, starts, table, out,
    k_offset, k_head, k_row, v_offset, v_head, v_row, fp8,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, AHEAD: tl.constexpr,
    HEADS_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    token, head, page, slot = destination(positions, starts, table, HEADS, PAGE, HEADS_BLOCK)
    column = tl.arange(0, BLOCK)[None, :]
    inside = (head < HEADS) & (column < WIDTH)
    keys = tl.load(k + k_offset + token * k_row + head * k_head + column, inside)
    values = tl.load(v + v_offset + token * v_row + head * v_head + column, inside)
    out += (((page + fp8 // AHEAD) * (2 * HEADS) + head) * PAGE + slot) * WIDTH + column
    tl.store(out, keys, inside)
    tl.store(out + HEADS * PAGE * WIDTH, values, inside)


@triton.jit
def destination(positions, starts, table, HEADS: tl.constexpr, PAGE: tl.constexpr, HEADS_BLOCK: tl.constexpr):
    """This program's token, a column of its heads, and the token's page and its slot in that."""
    SHARES: tl.constexpr = (HEADS + HEADS_BLOCK - 1) // HEADS_BLOCK
    token = (tl.program_id(0) // SHARES).to(tl.int64)
    head = (tl.program_id(0) % SHARES * HEADS_BLOCK + tl.arange(0, HEADS_BLOCK)[:, None]).to(tl.int64)
    position = tl.load(positions + token)
    return token, head, tl.load(table + tl.load(starts + token) + position // PAGE).to(tl.int64), position % PAGE
