# mypy: ignore-errors
"""`matmul` for large products on Hopper, in Gluon. Two warps load, and groups of four warps multiply M rows each.

SHARING groups make one tile together, and read the same weights. Without any, two groups take tiles in turn, so that
one's epilogue runs beside the other's products. Each builds its own TMA descriptors, which take a microsecond.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anychip.kernels.triton.sources import machine
from anychip.kernels.triton.sources.inlined import is_inlined
from anychip.kernels.triton.sources.renamed import async_load, async_store, wait_for_group
from anychip.kernels.triton.sources.rings import claim, end_turn, make_ring, release, take, wait_for_turn
from anychip.kernels.triton.sources.tiles import activate, corner

K = gl.constexpr(64)
FLAT, STACKED = (gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=rank)) for rank in (2, 3))


@gluon.jit
def hopper_matmul(
    x, weight, bias, residual, out, rows, batch, out_height, out_width,
    INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, ACTIVATION: gl.constexpr, ORDER: gl.constexpr,
    TRANSPOSED: gl.constexpr, M: gl.constexpr, N: gl.constexpr, SHARING: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """A linear layer counts its rows in `rows`, and a convolution in the three others."""
    PARTS: gl.constexpr = 2 if ORDER == "gated" else 1
    GROUPS: gl.constexpr = 2 if SHARING == 1 else SHARING
    x_slots = gl.allocate_shared_memory(x.dtype.element_ty, [STAGES * SHARING, M, K], FLAT)
    if TRANSPOSED:
        weight_slots = gl.allocate_shared_memory(x_slots.dtype, [STAGES, K, N], FLAT)
    else:
        weight_slots = gl.allocate_shared_memory(x_slots.dtype, [STAGES, PARTS, N // PARTS, K], STACKED)
    staging = gl.allocate_shared_memory(x_slots.dtype, [GROUPS, M, N // PARTS], FLAT)
    ring, staged = make_ring(STAGES, SHARING, 2), make_ring(4, 1)[0]
    hopper.fence_async_shared()

    count = gl.cast(rows * batch * out_height * out_width, gl.int32)
    shared = count, ring, x_slots, weight_slots, staging, staged
    if GROUPS == 2:
        gl.warp_specialize(
            [
                (_sum, (shared, bias, residual, out, 0, INPUTS, OUTPUTS, ACTIVATION, ORDER, N, SHARING)),
                (_sum, (shared, bias, residual, out, 1, INPUTS, OUTPUTS, ACTIVATION, ORDER, N, SHARING)),
                (_load_inputs, (shared, x, INPUTS, OUTPUTS, SHARING)),
                (_load_weights, (shared, weight, INPUTS, OUTPUTS, SHARING)),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_sum, (shared, bias, residual, out, 0, INPUTS, OUTPUTS, ACTIVATION, ORDER, N, SHARING)),
                (_sum, (shared, bias, residual, out, 1, INPUTS, OUTPUTS, ACTIVATION, ORDER, N, SHARING)),
                (_sum, (shared, bias, residual, out, 2, INPUTS, OUTPUTS, ACTIVATION, ORDER, N, SHARING)),
                (_load_inputs, (shared, x, INPUTS, OUTPUTS, SHARING)),
                (_load_weights, (shared, weight, INPUTS, OUTPUTS, SHARING)),
            ],
            [4, 4, 1, 1],
            [152, 152, 40, 40],
        )


@gluon.jit
def _count_tiles(rows, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    """That this program takes."""
    tiles = (rows + HEIGHT - 1) // HEIGHT * ((OUTPUTS + WIDTH - 1) // WIDTH)
    return machine.own_share(tiles)


@gluon.jit
def _load_inputs(shared, x, INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, SHARING: gl.constexpr):
    rows, ring, slots, _, staging, _ = shared
    M: gl.constexpr = staging.shape[1]
    STEPS: gl.constexpr = (INPUTS + K - 1) // K
    blocks = tma.make_tensor_descriptor(x, [rows, INPUTS], [INPUTS, 1], [M, K], FLAT)
    for number in range(_count_tiles(rows, OUTPUTS, M * SHARING, staging.shape[2])):
        top = corner(gl.program_id(0) + number * machine.workers(), rows, OUTPUTS, M * SHARING, staging.shape[2])[0]
        for step in range(STEPS):
            slot, full = claim(ring, number * STEPS + step, 2 * SHARING * M * K)
            for part in gl.static_range(SHARING):
                place = slots.index(slot * SHARING + part)
                async_load(blocks, [top + part * M, step * K], full, place)


@gluon.jit
def _load_weights(shared, weight, INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, SHARING: gl.constexpr):
    rows, ring, _, slots, staging, _ = shared
    HEIGHT: gl.constexpr = staging.shape[1] * SHARING
    WIDTH: gl.constexpr = staging.shape[2]
    STEPS: gl.constexpr = (INPUTS + K - 1) // K
    if slots.rank == 3:
        blocks = tma.make_tensor_descriptor(weight, [INPUTS, OUTPUTS], [OUTPUTS, 1], [K, WIDTH], FLAT)
    else:
        PARTS: gl.constexpr = slots.shape[1]
        blocks = tma.make_tensor_descriptor(
            weight, [PARTS, OUTPUTS, INPUTS], [OUTPUTS * INPUTS, INPUTS, 1], [PARTS, WIDTH, K], STACKED
        )
    for number in range(_count_tiles(rows, OUTPUTS, HEIGHT, WIDTH)):
        left = corner(gl.program_id(0) + number * machine.workers(), rows, OUTPUTS, HEIGHT, WIDTH)[1]
        for step in range(STEPS):
            slot, full = claim(ring, number * STEPS + step, 2 * blocks.block_type.numel)
            if slots.rank == 3:
                async_load(blocks, [step * K, left], full, slots.index(slot))
            else:
                async_load(blocks, [0, left, step * K], full, slots.index(slot))


@gluon.jit
def _sum(
    shared, bias, residual, out,
    GROUP: gl.constexpr, INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, ACTIVATION: gl.constexpr, ORDER: gl.constexpr,
    N: gl.constexpr, SHARING: gl.constexpr,
):  # fmt: skip
    rows, ring, x_slots, weight_slots = shared[0], shared[1], shared[2], shared[3]
    staging, staged = shared[4].index(GROUP), shared[5].index(GROUP)
    RESIDUAL: gl.constexpr = residual is not None
    M: gl.constexpr = staging.shape[0]
    WIDTH: gl.constexpr = staging.shape[1]
    STEPS: gl.constexpr = (INPUTS + K - 1) // K
    IN_TURN: gl.constexpr = SHARING == 1
    PART: gl.constexpr = 0 if IN_TURN else GROUP
    target = out.arguments[0] if is_inlined(out) else out
    out_blocks = tma.make_tensor_descriptor(target, [rows, OUTPUTS], [OUTPUTS, 1], [M, WIDTH], FLAT)
    if RESIDUAL:
        residual_blocks = tma.make_tensor_descriptor(residual, [rows, OUTPUTS], [OUTPUTS, 1], [M, WIDTH], FLAT)
    if IN_TURN and GROUP == 1:
        end_turn(GROUP)
    for number in range(GROUP - PART, _count_tiles(rows, OUTPUTS, M * SHARING, WIDTH), 1 + IN_TURN):
        top, left = corner(gl.program_id(0) + number * machine.workers(), rows, OUTPUTS, M * SHARING, WIDTH)
        top += PART * M
        if RESIDUAL:
            tma.store_wait(0)
            wait_for_group()
            mbarrier.expect(staged, 2 * M * WIDTH)
            async_load(residual_blocks, [top, left], staged, staging)
        if IN_TURN:
            wait_for_turn(GROUP)
        total = gl.zeros([M, N], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16]))
        for step in range(STEPS):
            slot = take(ring, number * STEPS + step)
            b = weight_slots.index(slot)
            if weight_slots.rank == 4:
                b = b.reshape([N, K]).permute((1, 0))
            summing = hopper.warpgroup_mma(x_slots.index(slot * SHARING + PART), b, total, is_async=True)
            total = hopper.warpgroup_mma_wait(1, [summing])
            release(ring, number * STEPS + gl.maximum(step - 1, 0), step > 0)
        if IN_TURN:
            end_turn(GROUP)
        total = hopper.warpgroup_mma_wait(0, [total])
        release(ring, number * STEPS + STEPS - 1)

        if RESIDUAL:
            mbarrier.wait(staged, number // (1 + IN_TURN) & 1)
        result = _finish(total, bias, staging, left, OUTPUTS, ACTIVATION, ORDER, RESIDUAL and ORDER != "given")
        if is_inlined(out):
            result = _inlined(result, out, staging, top, left, rows, OUTPUTS, ORDER == "given")
        tma.store_wait(0)
        wait_for_group()
        staging.store(result.to(staging.dtype))
        hopper.fence_async_shared()
        wait_for_group()
        async_store(out_blocks, [top, left], staging)
    tma.store_wait(0)


@gluon.jit
def _inlined(result, out, staging, top, left, rows, OUTPUTS: gl.constexpr, STAGED: gl.constexpr):
    """The epilogue returns its one result. A tensor that it reads at the same places is STAGED, as a residual is."""
    row = top + gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
    column = left + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    given = (result.to(staging.dtype),)
    if STAGED:
        given += (staging.load(result.type.layout),)
    return out.function(given, (row, column), (row < rows, column < OUTPUTS), out.arguments)


@gluon.jit
def _finish(
    total, bias, staging, left,
    OUTPUTS: gl.constexpr, ACTIVATION: gl.constexpr, ORDER: gl.constexpr, RESIDUAL: gl.constexpr,
):  # fmt: skip
    if ORDER == "gated":
        result, factor = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
    else:
        result = total
    if bias is not None:
        column = left + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))
        result += gl.load(bias + column, column < OUTPUTS, 0).to(gl.float32)[None, :]
        if ORDER == "gated":
            factor += gl.load(bias + OUTPUTS + column, column < OUTPUTS, 0).to(gl.float32)[None, :]
    if RESIDUAL and ORDER == "residual first":
        result += staging.load(result.type.layout).to(gl.float32)
    result = activate(result, ACTIVATION, True)
    if ORDER == "gated":
        result *= factor
    if RESIDUAL and ORDER != "residual first":
        result += staging.load(result.type.layout).to(gl.float32)
    return result
