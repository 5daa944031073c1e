"""Pages of the KV cache in fp8, and their reference in NumPy. They are part of the format.

A page has the e4m3 codes [2, heads, PAGE, pitch], and then the bf16 scales [heads, PAGE, 2]. So one word has the scales
of a token's key and its value. A row of codes is padded with zeros to whole words. An element is its code times its
row's scale, and that scale is NaN if any element was not finite.

A row's scale maps its peak to one of a few large codes, whichever leaves the least squared error.
"""

import math
from collections.abc import Sequence
from typing import Any

import ml_dtypes
import numpy as np

from anychip.core.dtypes import NUMPY, Array
from anychip.core.paging import PAGE
from anychip.core.sizes import round_up

# The sizes of a step's input `fp8`. The last is for checks: the cache holds floats, but each token is stored one page
# further on than the table says. So attention reads only what was there before.
IN_FLOATS, IN_FP8, STORED_AHEAD = 1, 2, 3
# The codes that a key's peak may get, and a value's. The error of keys matters far more, as the softmax amplifies it.
PEAK_CODES = ((448, 416, 384, 352, 320, 288, 256, 240), (448,))
MIN_PEAK = 2.0**-64  # stands in for a smaller one, so that kernels can divide by a scale and add up the quotients
_E4M3: Any = ml_dtypes.float8_e4m3fn


def pitch(size: int) -> int:
    """The bytes in a row of codes."""
    return round_up(size, 4)


def code_bytes(heads: int, size: int) -> int:
    """Of one page, which its scales follow."""
    return 2 * heads * PAGE * pitch(size)


def page_bytes(shape: Sequence[int]) -> int:
    """The size of a page that has this shape in floats."""
    return math.prod(shape[:-1]) * (pitch(shape[-1]) + 2)


def parts(cache: Array) -> tuple[Array, Array]:
    """Views of the codes [pages, 2, heads, PAGE, pitch] and the scales [pages, 2, heads, PAGE] in a cache's memory."""
    (*_, heads, _, size), each = cache.shape, page_bytes(cache.shape[1:])
    count = cache.nbytes // each
    pages = cache.reshape(-1).view(np.uint8)[: count * each].reshape(count, each)
    codes, scales = np.split(pages, [code_bytes(heads, size)], 1)
    by_token = scales.view(NUMPY["bf16"]).reshape(count, heads, PAGE, 2)
    return codes.view(_E4M3).reshape(count, 2, heads, PAGE, -1), np.moveaxis(by_token, -1, 1)


@np.errstate(all="ignore")
def dequantize(cache: Array) -> Array:
    """All the pages that a cache's memory has room for, in f32."""
    codes, scales = parts(cache)
    values: Array = codes[..., : cache.shape[-1]].astype(np.float32) * scales[..., None].astype(np.float32)
    return values


@np.errstate(all="ignore")
def quantize(rows: Array, peak_codes: Sequence[int]) -> tuple[Array, Array]:
    """The codes and the scales of rows of floats, both in f32."""
    rows = rows.astype(np.float32)
    peaks = np.maximum(np.abs(rows).max(-1, keepdims=True), np.float32(MIN_PEAK))
    scales = np.stack([peaks / np.float32(code) for code in peak_codes]).astype(NUMPY["bf16"]).astype(np.float32)
    codes = (rows / scales).astype(_E4M3).astype(np.float32)
    best = np.square((codes * scales - rows) / peaks).sum(-1, keepdims=True).argmin(0)[None]
    codes, scales = (np.take_along_axis(each, best, 0)[0] for each in (codes, scales))
    return codes, np.where(np.isfinite(peaks), scales, np.float32(np.nan))[..., 0]


def store(cache: Array, pages: Array, slots: Array, keys: Array, values: Array) -> None:
    """Write each token's keys and values, which are [tokens, heads, size], to its slot of its page."""
    codes, scales = parts(cache)
    for half, rows in enumerate((keys, values)):
        levels, scales[pages, half, :, slots] = quantize(rows, PEAK_CODES[half])
        codes[pages, half, :, slots] = np.pad(levels, ((0, 0), (0, 0), (0, codes.shape[-1] - rows.shape[-1])))
