# mypy: ignore-errors
"""Each row's products with its experts, times their shares, added up."""

import triton
import triton.language as tl


@triton.jit
def combine_experts(products, shares, out, SLOTS: tl.constexpr, OUTPUTS: tl.constexpr, BLOCK: tl.constexpr):
    ACROSS: tl.constexpr = (OUTPUTS + BLOCK - 1) // BLOCK
    row, column = (tl.program_id(0) // ACROSS).to(tl.int64), tl.program_id(0) % ACROSS * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for slot in tl.static_range(SLOTS):
        pair = row * SLOTS + slot
        total += tl.load(products + pair * OUTPUTS + column, column < OUTPUTS).to(tl.float32) * tl.load(shares + pair)
    tl.store(out + row * OUTPUTS + column, total.to(out.dtype.element_ty), column < OUTPUTS)
