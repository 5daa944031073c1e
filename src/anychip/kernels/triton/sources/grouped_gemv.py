# mypy: ignore-errors
"""A grouped product for very few rows, which is bound by reading the weights, and needs no sort.

A program has N sums of one pair. With `shares`, it has those of all P slots of a row, and adds them up.
"""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.expert_sort import expert_of
from anychip.kernels.triton.sources.gates import gated, weight_row
from anychip.kernels.triton.sources.tiles import within


@triton.jit
def grouped_gemv(
    x, weight, scales, zeros, bias, chosen, shares, out,
    EXPERTS: tl.constexpr, SLOTS: tl.constexpr, SHARING: tl.constexpr, INPUTS: tl.constexpr, OUTPUTS: tl.constexpr,
    GATE: tl.constexpr, ACTIVATION: tl.constexpr, LIMIT: tl.constexpr, SHIFT: tl.constexpr,
    ELEMENT: tl.constexpr, GROUP: tl.constexpr,
    P: tl.constexpr, N: tl.constexpr, K: tl.constexpr, UNROLLED: tl.constexpr,
):  # fmt: skip
    """It takes K elements of `weight` at a time. Those are words, if it has codes."""
    ACROSS: tl.constexpr = ((OUTPUTS if GATE is None else 2 * OUTPUTS) + N - 1) // N
    CODES: tl.constexpr = 1 if ELEMENT is None else 8 if ELEMENT == "int4" or ELEMENT == "fp4" else 4
    WIDTH: tl.constexpr = INPUTS // CODES
    row, left, slot = tl.program_id(0) // ACROSS, tl.program_id(0) % ACROSS * N, tl.arange(0, P)[:, None]
    pair = row + slot if shares is None else row * SLOTS + tl.minimum(slot, SLOTS - 1)
    output = weight_row(expert_of(chosen, pair, True, EXPERTS), left + tl.arange(0, N)[None, :], OUTPUTS, GATE)
    x, lines = x + (pair // SHARING * INPUTS)[:, :, None], output[:, :, None]
    total = tl.zeros((P, N, K), tl.float32)
    for first in tl.range(0, WIDTH, K, loop_unroll_factor=UNROLLED):
        column = first + tl.arange(0, K)[None, None, :]
        inside = within(column, WIDTH, K)
        place = lines * WIDTH + column
        if ELEMENT is not None:  # a thread then has the words that go with its inputs
            place = tl.multiple_of(place, [1, 1, 1])
        b = tl.load(weight + place, inside, 0)
        if ELEMENT is None:
            total += b.to(tl.float32) * tl.load(x + column, inside, 0.0).to(tl.float32)
        else:
            a = tl.load((x + column * CODES)[:, :, :, None] + tl.arange(0, CODES), inside[:, :, :, None], 0.0)
            zero = 0.0
            if GROUP > 0:
                grid = lines * ((INPUTS + GROUP - 1) // GROUP) + column // (GROUP // CODES)
                if zeros is not None:
                    zero = tl.load(zeros + grid, inside, 0).to(tl.float32)
            sums = _dot(b, a, zero, ELEMENT, 0, 1)
            total += sums * tl.load(scales + grid, inside, 0.0).to(tl.float32) if GROUP > 0 else sums
    result = tl.sum(total, 2)
    if ELEMENT == "fp4" or ELEMENT == "fp8":
        result *= 16384.0 if ELEMENT == "fp4" else 256.0
    if ELEMENT is not None and GROUP == 0:
        result *= tl.load(scales + output)
    if bias is not None:
        result += tl.load(bias + output).to(tl.float32)
    if GATE is not None:
        result, left = gated(result, ACTIVATION, LIMIT, SHIFT, out.dtype.element_ty != tl.float32), left // 2
    if shares is not None:
        result = tl.sum(tl.where(slot < SLOTS, result * tl.load(shares + pair), 0.0), 0, keep_dims=True)
    at = left + tl.arange(0, result.shape[1])[None, :]
    tl.store(out + row * OUTPUTS + at, result.to(out.dtype.element_ty), at < OUTPUTS)


@triton.jit
def _dot(words, a, zero, ELEMENT: tl.constexpr, FIRST: tl.constexpr, STEP: tl.constexpr):
    """The last axis of `a` times the codes FIRST, FIRST + STEP and so on of each word."""
    if a.shape[3] == 2:
        even, odd = a.to(tl.float32).split()
        sums = even * _code(words, zero, ELEMENT, FIRST) + odd * _code(words, zero, ELEMENT, FIRST + STEP)
    else:
        even, odd = a.reshape(a.shape[0], 1, a.shape[2], a.shape[3] // 2, 2).split()
        sums = _dot(words, even, zero, ELEMENT, FIRST, 2 * STEP) + _dot(
            words, odd, zero, ELEMENT, FIRST + STEP, 2 * STEP
        )
    return sums


@triton.jit
def _code(words, zero, ELEMENT: tl.constexpr, PLACE: tl.constexpr):
    """A float's bits go into an f16, where they count for a power of two less. Both halves of a word share that work.

    An integer becomes the last bits of an f32 that counts in ones.
    """
    BITS: tl.constexpr = 4 if ELEMENT == "int4" or ELEMENT == "fp4" else 8
    if ELEMENT == "fp4" or ELEMENT == "fp8":
        top = words << (16 - BITS - PLACE * BITS % 16)
        both = (top & -0x7FFF8000) | ((top >> 3) & 0x0E000E00 if BITS == 4 else (top >> 1) & 0x3F803F80)
        number = (both >> (PLACE * BITS // 16 * 16)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    else:
        HALF: tl.constexpr = 1 << (BITS - 1)
        counted = ((words >> (PLACE * BITS)) & (2 * HALF - 1)) ^ (0x4B000000 + HALF)
        number = counted.to(tl.float32, bitcast=True) - (zero + (8388608.0 + HALF))
    return number
