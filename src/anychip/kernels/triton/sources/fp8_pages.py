# mypy: ignore-errors
"""Read a KV cache in fp8. Its codes are multiplied as f16, so the other sides must fit that range."""

import triton
import triton.language as tl


@triton.jit
def look_up(table, start, end, PAGE: tl.constexpr, N: tl.constexpr):
    """The pages of N keys, as scalars. A loop carries those, so that Triton prefetches its codes by all its stages."""
    pages = ()
    for n in tl.static_range(N // PAGE):
        pages += (tl.load(table + start // PAGE + n, start + n * PAGE < end, 0),)
    return pages


@triton.jit
def locate(
    cache, pages, kv_head, exists, KV_HEADS: tl.constexpr, PITCH: tl.constexpr, PAGE: tl.constexpr, N: tl.constexpr
):
    """For each of the pages' keys, a pointer to its codes, and the word with its scale and its value's."""
    CODES: tl.constexpr = 2 * KV_HEADS * PAGE * PITCH
    key, offsets = tl.arange(0, N), tl.zeros((N,), tl.int64)
    for n in tl.static_range(N // PAGE):
        offsets = tl.where(key // PAGE == n, pages[n].to(tl.int64) * (CODES + 4 * KV_HEADS * PAGE), offsets)
    firsts, row = cache + tl.multiple_of(offsets, 4 * PAGE), kv_head * PAGE + key % PAGE
    return firsts + row * PITCH, tl.load((firsts + CODES).to(tl.pointer_type(tl.int32)) + row, exists, 0)


@triton.jit
def numbers(codes, DTYPE: tl.constexpr, CONVERTS: tl.constexpr):
    """The values of e4m3 codes. Unless the chip CONVERTS those, an f16 with the same bits is 256 times smaller."""
    if CONVERTS:
        halves = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        halves = ((codes.to(tl.int16) << 7) & -0x4001).to(tl.int16).to(tl.float16, bitcast=True) * 256
    return halves.to(DTYPE)


@triton.jit
def key_scales(words):
    return (words << 16).to(tl.float32, bitcast=True)


@triton.jit
def value_scales(words):
    return (words & -0x10000).to(tl.float32, bitcast=True)


@triton.jit
def exponents(words):
    """What to add to a score, so that its weight times its value's scale is at most about 2 ** 14."""
    return (words >> 16 | 0x47800000).to(tl.float32, bitcast=True) - (65536 + 127 + 14)  # the bits as a logarithm


@triton.jit
def range_of(queries):
    """A power of two that brings the finite ones among them into f16's range."""
    if queries.dtype != tl.float16:
        bits = queries.to(tl.float32).to(tl.int32, bitcast=True) & 0x7F800000
        bits = tl.max(tl.where(bits < 0x7F800000, bits, 0))
        divisor = tl.maximum(bits - (14 << 23), 1 << 23).to(tl.float32, bitcast=True)
    else:
        divisor = 1.0
    return divisor


@triton.jit
def narrowed(queries, divisor):
    """Those in f32 stay so."""
    quotients = queries.to(tl.float32) * (1 / divisor)
    return quotients if queries.dtype == tl.float32 else quotients.to(tl.float16)


@triton.jit
def multiply(left, codes, total, CONVERTS: tl.constexpr, TRANSPOSED: tl.constexpr):
    """`left @ codes + total`. In f32, `left` is taken as the sum of two f16 values."""
    right, high = numbers(codes, tl.float16, CONVERTS), left.to(tl.float16)
    right = right.T if TRANSPOSED else right
    if left.dtype == tl.float32:
        total = tl.dot((left - high).to(tl.float16), right, total)
    return tl.dot(high, right, total)
