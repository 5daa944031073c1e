# mypy: ignore-errors
"""The main loop of `hopper_matmul` for fp8.

Hopper sums those products with only 14 bits, so each step's sums are added in f32. They take registers of their own,
so a tile of 256 is multiplied in halves. While one group adds, the other has the tensor cores.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from anychip.kernels.triton.sources.rings import release, take
from anychip.kernels.triton.sources.tiles import within

HALF = gl.constexpr(128)


@gluon.jit
def products_of_codes(
    ring, x_slots, weight_slots, first,
    STEPS: gl.constexpr, PART: gl.constexpr, M: gl.constexpr, N: gl.constexpr, SHARING: gl.constexpr,
):  # fmt: skip
    """A tile's sums, from the loads that are numbered from `first` on."""
    zeros = gl.zeros([M, HALF], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, HALF, 32]))
    near, far = zeros, zeros
    for step in range(STEPS):
        slot = take(ring, first + step)
        a, b = x_slots.index(slot * SHARING + PART), weight_slots.index(slot).reshape([N, x_slots.shape[-1]])
        sums = _multiply(a, b.slice(0, HALF), zeros)
        if N > HALF:
            near = _added(near, sums)
            sums = _multiply(a, b.slice(HALF, HALF), zeros)
            release(ring, first + step)
            far = _added(far, sums)
        else:
            release(ring, first + step)
            near = _added(near, sums)
    if N > HALF:
        near = gl.join(near, far).permute(0, 2, 1).reshape(M, N)
    return gl.convert_layout(near, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16]), assert_trivial=True)


@gluon.jit
def _multiply(a, b, zeros):
    summing = hopper.warpgroup_mma(a, b.permute((1, 0)), zeros, use_acc=False, is_async=True)
    return hopper.warpgroup_mma_wait(0, [summing])


@gluon.jit
def _added(total, sums):
    """In this order. The compiler would otherwise put off the sum, and need a third set of registers."""
    return gl.inline_asm_elementwise("add.f32 $0, $1, $2;", "=f,f,f", [total, sums], gl.float32, False, 1)


@gluon.jit
def scaled(total, scales, top, left, rows, OUTPUTS: gl.constexpr, WIDTH: gl.constexpr):
    """`scales` has those of the rows and of the weights. A gated tile has WIDTH outputs, and twice the sums."""
    row = top + gl.arange(0, total.shape[0], gl.SliceLayout(1, total.type.layout))
    number = gl.arange(0, total.shape[1], gl.SliceLayout(0, total.type.layout))
    column = left + number % WIDTH
    total *= gl.load(scales[1] + column + number // WIDTH * OUTPUTS, within(column, OUTPUTS, WIDTH))[None, :]
    return total * gl.load(scales[0] + row, row < rows)[:, None]
