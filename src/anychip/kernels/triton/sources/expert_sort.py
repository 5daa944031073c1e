# mypy: ignore-errors
"""A stable sort of the pairs of a row and a slot by their experts. A program lists one expert's."""

import triton
import triton.language as tl


@triton.jit
def expert_sort(chosen, out, parts, rows, EXPERTS: tl.constexpr, SLOTS: tl.constexpr, BLOCK: tl.constexpr):
    """`parts` gets the place in `out` at which each expert's pairs end."""
    expert, pairs = tl.program_id(0), rows * SLOTS
    earlier = tl.zeros((BLOCK,), tl.int32)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        earlier += ((pair < pairs) & (expert_of(chosen, pair, pair < pairs, EXPERTS) < expert)).to(tl.int32)
    end = tl.sum(earlier)
    for start in range(0, pairs, BLOCK):
        pair = start + tl.arange(0, BLOCK)
        own = (pair < pairs) & (expert_of(chosen, pair, pair < pairs, EXPERTS) == expert)
        tl.store(out + end + tl.cumsum(own.to(tl.int32)) - 1, pair, own)
        end += tl.sum(own.to(tl.int32))
    tl.store(parts + expert, end)


@triton.jit
def expert_of(chosen, pair, exists, EXPERTS: tl.constexpr):
    return tl.minimum(tl.maximum(tl.load(chosen + pair, exists, 0), 0), EXPERTS - 1)
