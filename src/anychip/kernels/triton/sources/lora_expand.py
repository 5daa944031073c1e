# mypy: ignore-errors
"""The second product of a LoRA term. A program has N outputs of one tile's tokens, and takes R ranks at a time."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.lora_shrink import RANK, read_tile
from anychip.kernels.triton.sources.tiles import activate, within


@triton.jit
def lora_expand(
    hidden, pool, tile_list, sums, rank_list, out, tokens, tiles, ranks,
    INPUTS: tl.constexpr, PARTS: tl.constexpr, SPLITS: tl.constexpr, PITCH: tl.constexpr, POOL: tl.constexpr,
    PIECES: tl.constexpr, OUTPUTS: tl.constexpr, ACROSS: tl.constexpr, ACTIVATION: tl.constexpr, GATED: tl.constexpr,
    TILE: tl.constexpr, R: tl.constexpr, S: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    number, busy = tl.program_id(0) // ACROSS, tl.where((tiles > 1) & (ranks > 1), tiles, 0)
    if sums is None:
        first, rank, token, live = read_tile(tile_list, number, TILE)
        has_work = rank > 0
    else:
        first, rank, token, live = _any_tile(tile_list, rank_list, number, busy, tokens, TILE)
        has_work = tl.max(live.to(tl.int32)) > 0
    token, live = token.to(tl.int64)[:, None], live[:, None]
    part, column, inside = _columns(tl.program_id(0) % ACROSS, PIECES, N)
    given = (out if sums is None else sums) + token * (OUTPUTS * (1 + GATED)) + column
    base = tl.load(given, live & inside)
    if GATED:
        other_base = tl.load(given + OUTPUTS, live & inside)
    term, other_term = tl.zeros((TILE, N), tl.float32), tl.zeros((TILE, N), tl.float32)
    for top in tl.range(0, rank, R):
        row = top + tl.arange(0, R)
        own, exists = hidden + (token * PARTS + part) * (SPLITS * PITCH) + row[None, :], (row < rank)[:, None]
        b = pool + (first + row).to(tl.int64)[:, None] * POOL + PARTS * INPUTS + column
        left = _splits(own, live, SPLITS, PITCH, S)
        other_left = _splits(own + SPLITS * PITCH, live, SPLITS, PITCH, S) if GATED and PARTS > 1 else left
        right = tl.load(b, exists & inside, 0.0)
        if GATED:
            other_right = tl.load(b + OUTPUTS, exists & inside, 0.0)
            other_term = _added(other_term, other_left, other_right)
        term = _added(term, left, right)
    if has_work:  # the products stay outside, since AMD's compiler cannot tell that all lanes agree on it
        result = activate(base.to(tl.float32) + term, ACTIVATION, out.dtype.element_ty != tl.float32)
        if GATED:
            result *= other_base.to(tl.float32) + other_term
        tl.store(out + token * OUTPUTS + column, result.to(out.dtype.element_ty), live & inside)


@triton.jit
def _any_tile(tile_list, rank_list, number, busy, tokens, TILE: tl.constexpr):
    """A tile of the list, or past the `busy` ones, those among TILE neighbouring tokens that get no term."""
    if number < busy:
        first, rank, token, live = read_tile(tile_list, number, TILE)
    else:
        first, rank, token = number * 0, number * 0, (number - busy) * TILE + tl.arange(0, TILE)
        live = (token < tokens) & (tl.load(rank_list + token * 2 + RANK, (token < tokens) & (busy > 0), 0) == 0)
    return first, rank, token, live


@triton.jit
def _columns(block, PIECES: tl.constexpr, N: tl.constexpr):
    """The piece that a block is in, its columns, and which of those exist."""
    part, start, width = block * 0, block * 0, block * 0 + PIECES[0]
    for earlier in tl.static_range(len(PIECES) - 1):
        is_later = block * N >= width
        block -= tl.where(is_later, (PIECES[earlier] + N - 1) // N, 0)
        part, start = part + is_later.to(tl.int32), start + tl.where(is_later, PIECES[earlier], 0)
        width = tl.where(is_later, PIECES[earlier + 1], width)
    column = block * N + tl.arange(0, N)[None, :]
    return part, start + column, column < width


@triton.jit
def _splits(hidden, live, SPLITS: tl.constexpr, PITCH: tl.constexpr, S: tl.constexpr):
    """All of them in one load: [TILE, S, R]."""
    split = tl.arange(0, S)[None, :, None]
    return tl.load(hidden[:, None, :] + split * PITCH, live[:, :, None] & within(split, SPLITS, S), 0.0)


@triton.jit
def _added(term, splits, b):
    return tl.dot(tl.sum(splits, 1).to(b.dtype), b, term, input_precision="ieee")
