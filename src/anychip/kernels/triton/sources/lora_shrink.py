# mypy: ignore-errors
"""The first product of a LoRA term. A program has one tile's tokens, R ranks of one part, and DEPTH of the inputs."""

import triton
import triton.language as tl

from anychip.core import lora
from anychip.kernels.triton.sources import machine

FIRST, RANK, COUNT, HEAD = map(tl.constexpr, (lora.FIRST, lora.RANK, lora.COUNT, lora.HEAD))


@triton.jit
def read_tile(tile_list, number, TILE: tl.constexpr):
    """Its adapter's first row and rank, its tokens, and which of those exist."""
    tile, lane = tile_list + number * (HEAD + TILE), tl.arange(0, TILE)
    return tl.load(tile + FIRST), tl.load(tile + RANK), tl.load(tile + HEAD + lane), lane < tl.load(tile + COUNT)


@triton.jit
def lora_shrink(
    x, pool, tile_list, after, out,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, SPLITS: tl.constexpr, PITCH: tl.constexpr, POOL: tl.constexpr,
    DEPTH: tl.constexpr, TILE: tl.constexpr, R: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    """`after` is the layer's product, which is not read. Since `x` is older, this runs beside that until it stores."""
    SHARES: tl.constexpr = PARTS * SPLITS
    share, rest = tl.program_id(0) % SHARES, tl.program_id(0) // SHARES
    first, rank, token, live = read_tile(tile_list, rest // (PITCH // R), TILE)
    top, token, live = rest % (PITCH // R) * R, token.to(tl.int64)[:, None], live[:, None]
    row, total = top + tl.arange(0, R), tl.zeros((TILE, R), tl.float32)
    if top < rank:
        left = pool + (first + row).to(tl.int64)[:, None] * POOL + share // SPLITS * INPUTS
        for step in tl.range(0, (DEPTH + K - 1) // K):
            column = share % SPLITS * DEPTH + step * K + tl.arange(0, K)[None, :]
            inside = (column < INPUTS) | (INPUTS % DEPTH == 0 and DEPTH % K == 0)
            given = tl.load(x + token * INPUTS + column, live & inside, 0.0)
            a = tl.load(left + column, (row < rank)[:, None] & inside, 0.0)
            total = tl.dot(given, a.T, total, input_precision="ieee")
    if after is not None:
        machine.wait_for_previous()
    tl.store(out + (token * SHARES + share) * PITCH + row[None, :], total, live & (top < rank))
