# mypy: ignore-errors
"""The causal convolution. A program has N channels, of the opening of a run or of M tokens.

A run's opening is its tokens that read its old state. Only the program that has those may replace that state.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.tiles import activate

RUNS, SAVES = tl.constexpr(64), tl.constexpr(1024)  # that are searched at a time


@triton.jit
def causal_convolution(
    x, weight, bias, run_list, saves, states, out,
    tokens, runs, x_offset, x_row,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr,
    OPENING: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
):  # fmt: skip
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    BLOCKS: tl.constexpr = (CHANNELS + N - 1) // N
    piece, column = tl.program_id(0) // BLOCKS, tl.program_id(0) % BLOCKS * N + tl.arange(0, N)[None, :]
    in_row = (column < CHANNELS) | (CHANNELS % N == 0)
    given = x + x_offset + column, x_row, states + column, in_row
    start = tl.zeros((1, N), tl.float32) if bias is None else tl.load(bias + column, in_row, 0.0).to(tl.float32)
    others = weight + column * TAPS, start, saves, out + column
    if piece < runs:
        first, count = tl.load(run_list + 3 * piece), tl.load(run_list + 3 * piece + 1)
        slot, row = tl.load(run_list + 3 * piece + 2), tl.arange(0, OPENING)[:, None]
        if count > 0:
            last = -1  # the token that saves to the run's own slot
            for top in range(first, first + count, SAVES):
                each = top + tl.arange(0, SAVES)
                last = tl.maximum(
                    last, tl.max(tl.where(tl.load(saves + each, each < first + count, -1) == slot, each, -1))
                )
            opening = (row < count) & (row < REACH)
            _convolve(given, others, first + row, opening, first, slot, CHANNELS, TAPS, DILATION, SILU, True)
            if (slot > 0) & (last >= 0):
                latest = _inputs(given, last - (REACH - 1) + row, row < REACH, first, slot, CHANNELS, REACH, True)
                tl.debug_barrier()
                tl.store(states + (slot.to(tl.int64) * REACH + row) * CHANNELS + column, latest, (row < REACH) & in_row)
    else:
        token = (piece - runs) * M + tl.arange(0, M)[:, None]
        offsets, slots = tl.full((M, 1), -1, tl.int32), tl.zeros((M, 1), tl.int32)
        for left in range(0, runs, RUNS):
            run = left + tl.arange(0, RUNS)[None, :]
            after = token - tl.load(run_list + 3 * run, run < runs, 0)
            owns = (after >= 0) & (after < tl.load(run_list + 3 * run + 1, run < runs, 0))
            offsets = tl.maximum(offsets, tl.max(tl.where(owns, after, -1), 1, keep_dims=True))
            slots += tl.sum(tl.where(owns, tl.load(run_list + 3 * run + 2, run < runs, 0), 0), 1, keep_dims=True)
        tl.store(out + token.to(tl.int64) * CHANNELS + column, 0.0, (offsets < 0) & (token < tokens) & in_row)
        if tl.max(offsets) >= REACH:
            _convolve(given, others, token, offsets >= REACH, 0, slots, CHANNELS, TAPS, DILATION, SILU, False)


@triton.jit
def _convolve(
    given, others, token, wanted, first, slot,
    CHANNELS: tl.constexpr, TAPS: tl.constexpr, DILATION: tl.constexpr, SILU: tl.constexpr, OPENS: tl.constexpr,
):  # fmt: skip
    """The results of a column of tokens, and their saves to other slots than their runs' own."""
    REACH: tl.constexpr = (TAPS - 1) * DILATION
    states, in_row = given[2], given[3]
    weight, total, saves, out = others
    save = tl.load(saves + token, wanted, 0)
    for tap in tl.static_range(TAPS):
        inputs = _inputs(given, token - (REACH - tap * DILATION), wanted, first, slot, CHANNELS, REACH, OPENS)
        total += inputs.to(tl.float32) * tl.load(weight + tap, in_row, 0.0).to(tl.float32)
    if SILU:
        total = activate(total, "silu", False)
    tl.store(out + token.to(tl.int64) * CHANNELS, total.to(out.dtype.element_ty), wanted & in_row)
    is_saved = (save > 0) & (save != slot)
    if tl.max(is_saved.to(tl.int32)) > 0:
        for row in range(REACH):
            latest = _inputs(given, token - (REACH - 1) + row, is_saved, first, slot, CHANNELS, REACH, OPENS)
            tl.store(states + (save.to(tl.int64) * REACH + row) * CHANNELS, latest, is_saved & in_row)


@triton.jit
def _inputs(given, token, wanted, first, slot, CHANNELS: tl.constexpr, REACH: tl.constexpr, OPENS: tl.constexpr):
    """Those of a column of tokens. Those before the `first` of a run are in its old state."""
    x, x_row, states, in_row = given
    inputs = tl.load(x + token.to(tl.int64) * x_row, wanted & (token >= first) & in_row, 0.0)
    if OPENS:
        places = states + ((slot.to(tl.int64) + 1) * REACH + (token - first)) * CHANNELS
        inputs = tl.where(token >= first, inputs, tl.load(places, wanted & (token < first) & (slot > 0) & in_row, 0.0))
    return inputs
