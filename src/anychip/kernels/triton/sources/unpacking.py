# mypy: ignore-errors
"""Write a quantized weight's values, as `packed_matmul` has them in registers. A program has N rows of K inputs."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources.packed_matmul import unpacked
from anychip.kernels.triton.sources.tiles import within


@triton.jit
def unpacking(
    weight, scales, zeros, out, parts,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ELEMENT: tl.constexpr, GROUP: tl.constexpr, RUN: tl.constexpr,
    TOGETHER: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
):  # fmt: skip
    CODES: tl.constexpr = 2 if ELEMENT == "int4" or ELEMENT == "fp4" else 1  # in a byte
    STEPS: tl.constexpr = (INPUTS + K - 1) // K
    step, row = tl.program_id(0) % STEPS, tl.program_id(0) // STEPS * N + tl.arange(0, N)[:, None]
    output, place = tl.minimum(row, OUTPUTS - 1).to(tl.int64), step * (K // CODES) + tl.arange(0, K // CODES)[None, :]
    codes = tl.load(weight + output * (INPUTS // CODES) + place, within(place, INPUTS // CODES, K // CODES), 0)
    DTYPE: tl.constexpr = parts.dtype.element_ty
    values = unpacked(codes, scales, zeros, output, step, DTYPE, INPUTS, ELEMENT, GROUP, RUN, TOGETHER, K)
    depth = step * K + tl.arange(0, K)[None, :]
    tl.store(parts + output * INPUTS + depth, values, within(row, OUTPUTS, N) & within(depth, INPUTS, K))
