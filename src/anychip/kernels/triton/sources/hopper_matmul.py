# mypy: ignore-errors
"""`matmul` for large products on Hopper, in Gluon. Two warps load, and groups of four warps multiply M rows each.

SHARING groups make one tile together, and read the same weights. Without any, two groups take tiles in turn, so that
one's epilogue runs beside the other's products. Each builds its own TMA descriptors, which take a microsecond.
With `scales`, both sides are fp8 codes.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from anychip.kernels.triton.sources import machine
from anychip.kernels.triton.sources.hopper_fp8 import products_of_codes, scaled
from anychip.kernels.triton.sources.inlined import is_inlined
from anychip.kernels.triton.sources.renamed import async_load, async_store, wait_for_group
from anychip.kernels.triton.sources.rings import claim, end_turn, make_ring, release, take, wait_for_turn
from anychip.kernels.triton.sources.tiles import activate, corner

K = gl.constexpr(64)
FLAT, STACKED = (gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=rank)) for rank in (2, 3))
FLAT_CODES, STACKED_CODES = (gl.constexpr(gl.NVMMASharedLayout(128, 8, rank=rank)) for rank in (2, 3))


@gluon.jit
def hopper_matmul(
    x, row_scales, weight, scales, bias, residual, out, rows, batch, out_height, out_width,
    INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, ACTIVATION: gl.constexpr, ORDER: gl.constexpr,
    TRANSPOSED: gl.constexpr, M: gl.constexpr, N: gl.constexpr, SHARING: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """A linear layer counts its rows in `rows`, and a convolution in the three others."""
    PARTS: gl.constexpr = 2 if ORDER == "gated" else 1
    CODES: gl.constexpr = scales is not None
    DEPTH: gl.constexpr = 2 * K if CODES else K
    x_slots = gl.allocate_shared_memory(x.dtype.element_ty, [STAGES * SHARING, M, DEPTH], FLAT_CODES if CODES else FLAT)
    if TRANSPOSED:
        weight_slots = gl.allocate_shared_memory(x_slots.dtype, [STAGES, K, N], FLAT)
    else:
        LAYOUT: gl.constexpr = STACKED_CODES if CODES else STACKED
        weight_slots = gl.allocate_shared_memory(x_slots.dtype, [STAGES, PARTS, N // PARTS, DEPTH], LAYOUT)
    staging = gl.allocate_shared_memory(out.dtype.element_ty, [2 if SHARING == 1 else SHARING, M, N // PARTS], FLAT)
    specialise(
        _load_inputs, (x, INPUTS), _load_weights, (weight, INPUTS), x_slots, weight_slots, staging,
        gl.cast(rows * batch * out_height * out_width, gl.int32), (), (row_scales, scales) if CODES else (),
        bias, residual, out, (INPUTS + DEPTH - 1) // DEPTH, OUTPUTS, ACTIVATION, ORDER, M, N, SHARING,
    )  # fmt: skip


@gluon.jit
def specialise(
    load_inputs: gl.constexpr, inputs, load_weights: gl.constexpr, weights, x_slots, weight_slots, staging, rows, image,
    scales, bias, residual, out,
    STEPS: gl.constexpr, OUTPUTS: gl.constexpr, ACTIVATION: gl.constexpr, ORDER: gl.constexpr,
    M: gl.constexpr, N: gl.constexpr, SHARING: gl.constexpr,
):  # fmt: skip
    """Give the warps their work. If there is an `image`, each run of M rows is a box of its pixels."""
    ring, staged = make_ring(weight_slots.shape[0], SHARING, 2), make_ring(4, 1)[0]
    hopper.fence_async_shared()
    WIDTH: gl.constexpr = staging.shape[-1]
    shared = rows, ring, x_slots, weight_slots, staging, staged, image, scales
    if SHARING < 3:
        gl.warp_specialize(
            [
                (_sum, (shared, bias, residual, out, 0, STEPS, OUTPUTS, ACTIVATION, ORDER, M, N, SHARING)),
                (_sum, (shared, bias, residual, out, 1, STEPS, OUTPUTS, ACTIVATION, ORDER, M, N, SHARING)),
                (_call, (load_inputs, (rows, ring, x_slots, inputs, STEPS, OUTPUTS, M, WIDTH, SHARING))),
                (_call, (load_weights, (rows, ring, weight_slots, weights, STEPS, OUTPUTS, M * SHARING, WIDTH))),
            ],
            [4, 1, 1],
            [232, 40, 40],
        )
    else:
        gl.warp_specialize(
            [
                (_sum, (shared, bias, residual, out, 0, STEPS, OUTPUTS, ACTIVATION, ORDER, M, N, SHARING)),
                (_sum, (shared, bias, residual, out, 1, STEPS, OUTPUTS, ACTIVATION, ORDER, M, N, SHARING)),
                (_sum, (shared, bias, residual, out, 2, STEPS, OUTPUTS, ACTIVATION, ORDER, M, N, SHARING)),
                (_call, (load_inputs, (rows, ring, x_slots, inputs, STEPS, OUTPUTS, M, WIDTH, SHARING))),
                (_call, (load_weights, (rows, ring, weight_slots, weights, STEPS, OUTPUTS, M * SHARING, WIDTH))),
            ],
            [4, 4, 1, 1],
            [152, 152, 40, 40],
        )


@gluon.jit
def _call(function: gl.constexpr, arguments):
    """`warp_specialize` takes no function that is itself an argument."""
    function(*arguments)


@gluon.jit
def count_tiles(rows, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    """That this program takes."""
    tiles = (rows + HEIGHT - 1) // HEIGHT * ((OUTPUTS + WIDTH - 1) // WIDTH)
    return machine.own_share(tiles)


@gluon.jit
def own_corner(number, rows, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr):
    return corner(gl.program_id(0) + number * machine.workers(), rows, OUTPUTS, HEIGHT, WIDTH)


@gluon.jit
def box_corner(box, image, IMAGES: gl.constexpr, LINES: gl.constexpr, COLUMNS: gl.constexpr):
    """The first pixel of a box of that shape."""
    down, across = (image[1] + LINES - 1) // LINES, (image[2] + COLUMNS - 1) // COLUMNS
    return box // across // down * IMAGES, box // across % down * LINES, box % across * COLUMNS


@gluon.jit
def _load_inputs(
    rows, ring, slots, inputs,
    STEPS: gl.constexpr, OUTPUTS: gl.constexpr, M: gl.constexpr, WIDTH: gl.constexpr, SHARING: gl.constexpr,
):  # fmt: skip
    DEPTH: gl.constexpr = slots.shape[-1]
    blocks = tma.make_tensor_descriptor(inputs[0], [rows, inputs[1]], [inputs[1], 1], [M, DEPTH], slots.layout)
    for number in range(count_tiles(rows, OUTPUTS, M * SHARING, WIDTH)):
        top = own_corner(number, rows, OUTPUTS, M * SHARING, WIDTH)[0]
        for step in range(STEPS):
            slot, full = claim(ring, number * STEPS + step, 2 * SHARING * M * K)
            for part in gl.static_range(SHARING):
                place = slots.index(slot * SHARING + part)
                async_load(blocks, [top + part * M, step * DEPTH], full, place)


@gluon.jit
def _load_weights(
    rows, ring, slots, weights, STEPS: gl.constexpr, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
):
    INPUTS: gl.constexpr = weights[1]
    if slots.rank == 3:
        blocks = tma.make_tensor_descriptor(weights[0], [INPUTS, OUTPUTS], [OUTPUTS, 1], [K, WIDTH], FLAT)
    else:
        PARTS: gl.constexpr = slots.shape[1]
        DEPTH: gl.constexpr = slots.shape[-1]
        blocks = tma.make_tensor_descriptor(
            weights[0], [PARTS, OUTPUTS, INPUTS], [OUTPUTS * INPUTS, INPUTS, 1], [PARTS, WIDTH, DEPTH], slots.layout
        )
    BYTES: gl.constexpr = blocks.block_type.numel * slots.dtype.primitive_bitwidth // 8
    for number in range(count_tiles(rows, OUTPUTS, HEIGHT, WIDTH)):
        left = own_corner(number, rows, OUTPUTS, HEIGHT, WIDTH)[1]
        for step in range(STEPS):
            slot, full = claim(ring, number * STEPS + step, BYTES)
            if slots.rank == 3:
                async_load(blocks, [step * K, left], full, slots.index(slot))
            else:
                async_load(blocks, [0, left, step * DEPTH], full, slots.index(slot))


@gluon.jit
def _result_blocks(pointer, rows, image, staging, OUTPUTS: gl.constexpr):
    if len(image):
        pitch = gl.cast(image[2], gl.int64) * OUTPUTS
        shape = [image[0], image[1], image[2], OUTPUTS]
        blocks = tma.make_tensor_descriptor(
            pointer, shape, [image[1] * pitch, pitch, OUTPUTS, 1], staging.shape, staging.layout
        )
    else:
        blocks = tma.make_tensor_descriptor(pointer, [rows, OUTPUTS], [OUTPUTS, 1], staging.shape, FLAT)
    return blocks


@gluon.jit
def _matrix(slot, M: gl.constexpr):
    return slot if slot.rank == 2 else slot.reshape([M, slot.shape[-1]])


@gluon.jit
def _sum(
    shared, bias, residual, out,
    GROUP: gl.constexpr, STEPS: gl.constexpr, OUTPUTS: gl.constexpr, ACTIVATION: gl.constexpr, ORDER: gl.constexpr,
    M: gl.constexpr, N: gl.constexpr, SHARING: gl.constexpr,
):  # fmt: skip
    rows, ring, x_slots, weight_slots, image = shared[0], shared[1], shared[2], shared[3], shared[6]
    staging, staged = shared[4].index(GROUP), shared[5].index(GROUP)
    RESIDUAL: gl.constexpr = residual is not None
    WIDTH: gl.constexpr = staging.shape[-1]
    IN_TURN: gl.constexpr = SHARING == 1
    PART: gl.constexpr = 0 if IN_TURN else GROUP
    out_blocks = _result_blocks(out.arguments[0] if is_inlined(out) else out, rows, image, staging, OUTPUTS)
    if RESIDUAL:
        residual_blocks = _result_blocks(residual, rows, image, staging, OUTPUTS)
    if IN_TURN and GROUP == 1:
        end_turn(GROUP)
    for number in range(GROUP - PART, count_tiles(rows, OUTPUTS, M * SHARING, WIDTH), 1 + IN_TURN):
        top, left = own_corner(number, rows, OUTPUTS, M * SHARING, WIDTH)
        if len(image):
            box = box_corner(top // M + PART, image, staging.shape[0], staging.shape[1], staging.shape[2])
            at = box[0], box[1], box[2], left
        else:
            at = top + PART * M, left
        if RESIDUAL:
            tma.store_wait(0)
            wait_for_group()
            mbarrier.expect(staged, 2 * M * WIDTH)
            async_load(residual_blocks, at, staged, staging)
        if IN_TURN:
            wait_for_turn(GROUP)
        if len(shared[7]):
            total = products_of_codes(ring, x_slots, weight_slots, number * STEPS, STEPS, PART, M, N, SHARING)
            total = scaled(total, shared[7], at[0], left, rows, OUTPUTS, WIDTH)
        else:
            total = gl.zeros([M, N], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, N, 16]))
            for step in range(STEPS):
                slot = take(ring, number * STEPS + step)
                a, b = _matrix(x_slots.index(slot * SHARING + PART), M), weight_slots.index(slot)
                if weight_slots.rank == 4:
                    b = b.reshape([N, K]).permute((1, 0))
                total = hopper.warpgroup_mma_wait(1, [hopper.warpgroup_mma(a, b, total, is_async=True)])
                release(ring, number * STEPS + gl.maximum(step - 1, 0), step > 0)
            if IN_TURN:
                end_turn(GROUP)
            total = hopper.warpgroup_mma_wait(0, [total])
            release(ring, number * STEPS + STEPS - 1)

        if RESIDUAL:
            mbarrier.wait(staged, number // (1 + IN_TURN) & 1)
        result = _finish(
            total, bias, _matrix(staging, M), left, OUTPUTS, ACTIVATION, ORDER, RESIDUAL and ORDER != "given"
        )
        if is_inlined(out):
            result = _inlined(result, out, staging, at, rows, image, OUTPUTS, ORDER == "given")
        tma.store_wait(0)
        wait_for_group()
        _matrix(staging, M).store(result.to(staging.dtype))
        hopper.fence_async_shared()
        wait_for_group()
        async_store(out_blocks, at, staging)
    tma.store_wait(0)


@gluon.jit
def _inlined(result, out, staging, at, rows, image, OUTPUTS: gl.constexpr, STAGED: gl.constexpr):
    """The epilogue returns its one result. A tensor that it reads at the same places is STAGED, as a residual is."""
    row = gl.arange(0, result.shape[0], gl.SliceLayout(1, result.type.layout))[:, None]
    column = at[-1] + gl.arange(0, result.shape[1], gl.SliceLayout(0, result.type.layout))[None, :]
    if len(image):
        line, across = at[1] + row // staging.shape[2] % staging.shape[1], at[2] + row % staging.shape[2]
        number = at[0] + row // (staging.shape[1] * staging.shape[2])
        row = (number * image[1] + line) * image[2] + across
        exists = (number < image[0]) & (line < image[1]) & (across < image[2])
    else:
        row += at[0]
        exists = row < rows
    given = (result.to(staging.dtype),)
    if STAGED:
        given += (_matrix(staging, result.shape[0]).load(result.type.layout),)
    return out.function(given, (row, column), (exists, column < OUTPUTS), out.arguments)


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
