# mypy: ignore-errors
"""`hopper_matmul` for a convolution. Its rows are a BOX of pixels, which TMA loads once for each tap, with the padding.

A stride splits each axis of the image in two: the steps of the window, and the places within one step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from anychip.kernels.triton.sources.hopper_matmul import STACKED, K, box_corner, count_tiles, own_corner, specialise
from anychip.kernels.triton.sources.renamed import async_load
from anychip.kernels.triton.sources.rings import claim

BOXES, STRIDED_BOXES = (gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=rank)) for rank in (4, 5))


@gluon.jit
def hopper_convolution(
    x, weight, bias, residual, out, batch, height, width, out_height, out_width,
    INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, DOWN: gl.constexpr, ACROSS: gl.constexpr, ACTIVATION: gl.constexpr,
    ORDER: gl.constexpr, BOX: gl.constexpr, N: gl.constexpr, SHARING: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    """BOX is images, lines and columns. DOWN and ACROSS are taps, stride, dilation and padding."""
    M: gl.constexpr = BOX[0] * BOX[1] * BOX[2]
    TAPS: gl.constexpr = DOWN[0] * ACROSS[0]
    DTYPE: gl.constexpr = x.dtype.element_ty
    x_slots = gl.allocate_shared_memory(DTYPE, [STAGES * SHARING, BOX[0], BOX[1], 1, BOX[2], K], STRIDED_BOXES)
    weight_slots = gl.allocate_shared_memory(DTYPE, [STAGES, 1, N, K], STACKED)
    staging = gl.allocate_shared_memory(DTYPE, [2 if SHARING == 1 else SHARING, BOX[0], BOX[1], BOX[2], N], BOXES)
    image = gl.cast(batch, gl.int32), gl.cast(out_height, gl.int32), gl.cast(out_width, gl.int32)
    boxes = gl.cdiv(image[0], BOX[0]) * gl.cdiv(image[1], BOX[1]) * gl.cdiv(image[2], BOX[2])
    inputs = (x, gl.cast(height, gl.int32), gl.cast(width, gl.int32), image)
    specialise(
        _load_inputs, (inputs, INPUTS, DOWN, ACROSS), _load_weights, (weight, INPUTS, TAPS), x_slots, weight_slots,
        staging, boxes * M, image, (), bias, residual, out,
        TAPS * ((INPUTS + K - 1) // K), OUTPUTS, ACTIVATION, ORDER, M, N, SHARING,
    )  # fmt: skip


@gluon.jit
def _reach(tap, SLIDE: gl.constexpr):
    """The steps and the places from a window's own pixel to a tap."""
    STEPS_BACK: gl.constexpr = (SLIDE[3] + SLIDE[1] - 1) // SLIDE[1]
    distance = tap * SLIDE[2] + (STEPS_BACK * SLIDE[1] - SLIDE[3])
    return distance // SLIDE[1] - STEPS_BACK, distance % SLIDE[1]


@gluon.jit
def _load_inputs(
    rows, ring, slots, inputs,
    STEPS: gl.constexpr, OUTPUTS: gl.constexpr, M: gl.constexpr, WIDTH: gl.constexpr, SHARING: gl.constexpr,
):  # fmt: skip
    x, height, width, image = inputs[0]
    CHANNELS: gl.constexpr = inputs[1]
    DOWN: gl.constexpr = inputs[2]
    ACROSS: gl.constexpr = inputs[3]
    TAPS: gl.constexpr = DOWN[0] * ACROSS[0]
    pitch = width.to(gl.int64) * CHANNELS
    blocks = tma.make_tensor_descriptor(
        x,
        [image[0], height // DOWN[1], DOWN[1], width // ACROSS[1], ACROSS[1] * CHANNELS],
        [height * pitch, DOWN[1] * pitch, pitch, ACROSS[1] * CHANNELS, 1],
        [slots.shape[1], slots.shape[2], 1, slots.shape[4], K],
        STRIDED_BOXES,
    )
    for number in range(count_tiles(rows, OUTPUTS, M * SHARING, WIDTH)):
        first, corners = own_corner(number, rows, OUTPUTS, M * SHARING, WIDTH)[0] // M, ()
        for part in gl.static_range(SHARING):
            corners += (box_corner(first + part, image, slots.shape[1], slots.shape[2], slots.shape[4]),)
        for step in range(STEPS):
            down, across = _reach(step % TAPS // ACROSS[0], DOWN), _reach(step % ACROSS[0], ACROSS)
            channel = across[1] * CHANNELS + step // TAPS * K
            slot, full = claim(ring, number * STEPS + step, 2 * SHARING * M * K)
            for part in gl.static_range(SHARING):
                at = [corners[part][0], corners[part][1] + down[0], down[1], corners[part][2] + across[0], channel]
                async_load(blocks, at, full, slots.index(slot * SHARING + part))


@gluon.jit
def _load_weights(
    rows, ring, slots, weights, STEPS: gl.constexpr, OUTPUTS: gl.constexpr, HEIGHT: gl.constexpr, WIDTH: gl.constexpr
):
    CHANNELS: gl.constexpr = weights[1]
    TAPS: gl.constexpr = weights[2]
    shape = [TAPS, OUTPUTS, CHANNELS]
    blocks = tma.make_tensor_descriptor(weights[0], shape, [CHANNELS, TAPS * CHANNELS, 1], [1, WIDTH, K], STACKED)
    for number in range(count_tiles(rows, OUTPUTS, HEIGHT, WIDTH)):
        left = own_corner(number, rows, OUTPUTS, HEIGHT, WIDTH)[1]
        for step in range(STEPS):
            slot, full = claim(ring, number * STEPS + step, 2 * WIDTH * K)
            async_load(blocks, [step % TAPS, left, step // TAPS * K], full, slots.index(slot))
