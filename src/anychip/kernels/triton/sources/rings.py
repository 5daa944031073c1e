# mypy: ignore-errors
"""What the Gluon kernels share: rings of buffers between a loading warp and the others, and taking turns."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

_TURNS = gl.constexpr(8)  # the first of two hardware barriers that Triton does not use


@gluon.jit
def make_ring(COUNT: gl.constexpr, READERS: gl.constexpr, WRITERS: gl.constexpr = 1):
    """For each of COUNT slots, a barrier that says that it is full and one that says that it is free."""
    full = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for slot in gl.static_range(COUNT):
        mbarrier.init(full.index(slot), WRITERS)
        mbarrier.init(free.index(slot), READERS)
    return full, free


@gluon.jit
def claim(ring, number, BYTES: gl.constexpr):
    """The slot for the load with this number, once it is free, and the barrier that its BYTES will signal."""
    full, free = ring
    slot = number % full.shape[0]
    mbarrier.wait(free.index(slot), (number // full.shape[0] & 1) ^ 1)
    mbarrier.expect(full.index(slot), BYTES)
    return slot, full.index(slot)


@gluon.jit
def take(ring, number):
    """The slot of that load, once it is full."""
    slot = number % ring[0].shape[0]
    mbarrier.wait(ring[0].index(slot), number // ring[0].shape[0] & 1)
    return slot


@gluon.jit
def release(ring, number, wanted=True):
    mbarrier.arrive(ring[1].index(number % ring[1].shape[0]), pred=wanted)


@gluon.jit
def wait_for_turn(GROUP: gl.constexpr):
    """Of two groups of four warps."""
    _barrier("bar.sync $1, 256; mov.u32 $0, 0;", _TURNS + GROUP)


@gluon.jit
def end_turn(GROUP: gl.constexpr):
    _barrier("bar.arrive $1, 256; mov.u32 $0, 0;", _TURNS + 1 - GROUP)


@gluon.jit
def _barrier(TEXT: gl.constexpr, NUMBER: gl.constexpr):
    gl.inline_asm_elementwise(TEXT, "=r,r", [gl.to_tensor(NUMBER)], dtype=gl.int32, is_pure=False, pack=1)
