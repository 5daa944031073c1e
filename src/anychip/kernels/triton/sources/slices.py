# mypy: ignore-errors
"""Attention's scores for a head that is too wide to stay in registers."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.fp8_pages import numbers


@triton.jit
def sliced_scores(
    q_rows, q_exists, k_rows, k_exists, SIZE: tl.constexpr, SLICE: tl.constexpr, FP8: tl.constexpr = False
):
    """`q @ k.T`, from a column of pointers to the rows of each. Both are loaded SLICE columns at a time."""
    scores = tl.zeros((q_rows.shape[0], k_rows.shape[0]), tl.float32)
    end = SIZE * tl.num_programs(1)  # grids are flat, but LLVM cannot know that, and so does not unroll the loop
    for left in tl.range(0, end, SLICE, num_stages=1):
        column = left + tl.arange(0, SLICE)[None, :]
        in_row = (column < SIZE) | (SIZE % SLICE == 0)
        q_slice = tl.load(q_rows + column, q_exists & in_row, 0.0)
        k_slice = tl.load(k_rows + column, k_exists & in_row, 0.0)
        if FP8:
            k_slice = numbers(k_slice, q_slice.dtype, False)
        scores = tl.dot(q_slice, k_slice.T, scores, input_precision="ieee")
    return scores
