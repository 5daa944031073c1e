"""The op's kernel for CUDA and ROCm, in Triton: a program for each row."""

import triton
import triton.language as tl

from anychip.extend import Configuration, product, triton_kernel


@triton.jit
def add_rms_norm(x, residual, weight, out0, out1, rows, eps: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr):
    column = tl.arange(0, BLOCK)
    place, inside = tl.program_id(0).to(tl.int64) * WIDTH + column, column < WIDTH
    total = tl.load(x + place, inside, 0).to(tl.float32) + tl.load(residual + place, inside, 0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(total * total) / WIDTH + eps)
    tl.store(out0 + place, total * scale * tl.load(weight + column, inside).to(tl.float32), inside)
    tl.store(out1 + place, total, inside)


def configure(x, residual, weight, eps):
    *leading, width = x.shape
    if not isinstance(width, int) or width > 8192 or (residual.shape, weight.shape) != (x.shape, (width,)):
        return None
    arguments = {"rows": product(leading), "WIDTH": width, "BLOCK": triton.next_power_of_2(width)}
    return Configuration(lambda given: (given["rows"],), arguments)


KERNEL = triton_kernel(add_rms_norm, configure)
