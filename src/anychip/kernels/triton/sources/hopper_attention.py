# mypy: ignore-errors
"""Attention for long sequences on Hopper, in Gluon, where the order of the products is ours to choose.

Three warps load. Two groups of warps, with 64 queries each, take turns at the tensor cores, so that one's softmax runs
beside the other's products. A program stays on its processor, and takes one block of 128 queries after another.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from anychip.kernels.triton.sources import machine
from anychip.kernels.triton.sources.renamed import async_load, async_store, wait_for_group
from anychip.kernels.triton.sources.rings import claim, end_turn, make_ring, release, take, wait_for_turn

LOG2_E = gl.constexpr(1.4426950408889634)
HIDDEN = gl.constexpr(float("-inf"))
LAYOUT = gl.constexpr(gl.NVMMASharedLayout(128, 16, rank=4))
BLOCK, HALF = gl.constexpr(128), gl.constexpr(64)  # keys in a step and queries in a block; one group's queries


@gluon.jit
def hopper_attention(
    q, k, v, out,
    batch, queries, keys,
    q_offset, q_batch, q_head, q_row,
    k_offset, k_batch, k_head, k_row,
    v_offset, v_batch, v_head, v_row,
    out_offset, out_batch, out_head, out_row,
    HEADS: gl.constexpr, GROUP: gl.constexpr, SIZE: gl.constexpr, SCALE: gl.constexpr, CAUSAL: gl.constexpr,
    EMPTY_IS_ZERO: gl.constexpr, STAGES: gl.constexpr,
):  # fmt: skip
    dtype: gl.constexpr = q.dtype.element_ty
    q_slots = _slots(dtype, 2, 1, HALF, SIZE)
    k_slots, v_slots = _slots(dtype, STAGES, 2, BLOCK, SIZE), _slots(dtype, STAGES, 2, BLOCK, SIZE)
    staging = gl.allocate_shared_memory(dtype, [2, 1, 1, HALF, SIZE], LAYOUT)
    hopper.fence_async_shared()
    counts = gl.cast(batch, gl.int32), gl.cast(queries, gl.int32), gl.cast(keys, gl.int32)
    results = _view(out, out_offset, out_batch, out_head, out_row)
    gl.warp_specialize(
        [
            (_attend, (counts, q_slots, k_slots, v_slots, staging, results,
                       0, HEADS, SCALE, CAUSAL, EMPTY_IS_ZERO)),
            (_attend, (counts, q_slots, k_slots, v_slots, staging, results,
                       1, HEADS, SCALE, CAUSAL, EMPTY_IS_ZERO)),
            (_load_queries, (counts, q_slots, _view(q, q_offset, q_batch, q_head, q_row), HEADS, CAUSAL)),
            (_load_by_key, (counts, k_slots, _view(k, k_offset, k_batch, k_head, k_row), HEADS, GROUP, CAUSAL)),
            (_load_by_key, (counts, v_slots, _view(v, v_offset, v_batch, v_head, v_row), HEADS, GROUP, CAUSAL)),
        ],
        [4, 1, 1, 1],
        [232, 40, 40, 40],
    )  # fmt: skip


@gluon.jit
def _view(buffer, offset, by_batch, by_head, by_row):
    return buffer + offset, gl.cast(by_batch, gl.int64), gl.cast(by_head, gl.int64), gl.cast(by_row, gl.int64)


@gluon.jit
def _describe(view, batch, heads, rows, slots):
    """It takes a microsecond, so each warp describes just what it moves."""
    SIZE: gl.constexpr = slots.shape[4]
    return tma.make_tensor_descriptor(
        view[0], [batch, heads, rows, SIZE], [view[1], view[2], view[3], 1], [1, 1, slots.shape[3], SIZE], LAYOUT
    )


@gluon.jit
def _slots(DTYPE: gl.constexpr, COUNT: gl.constexpr, READERS: gl.constexpr, ROWS: gl.constexpr, SIZE: gl.constexpr):
    return gl.allocate_shared_memory(DTYPE, [COUNT, 1, 1, ROWS, SIZE], LAYOUT), make_ring(COUNT, READERS)


@gluon.jit
def _fill(slots, number, blocks, item, head, row):
    slot, full = claim(slots[1], number, 2 * blocks.block_type.numel)
    async_load(blocks, [item, head, row, 0], full, slots[0].index(slot))


@gluon.jit
def _take(slots, number):
    return slots[0].index(take(slots[1], number)).reshape([slots[0].shape[3], slots[0].shape[4]])


@gluon.jit
def _count_blocks(counts, HEADS: gl.constexpr, CAUSAL: gl.constexpr):
    """That this program takes. Under a causal mask a long block is paired with a short one, to even out the work."""
    PAIR: gl.constexpr = 2 if CAUSAL else 1
    shares = counts[0] * HEADS * ((counts[1] + PAIR * BLOCK - 1) // (PAIR * BLOCK))
    return machine.own_share(shares) * PAIR


@gluon.jit
def _locate(number, counts, HEADS: gl.constexpr, CAUSAL: gl.constexpr):
    """A block's batch item, head and first query, and its steps through the keys."""
    PAIR: gl.constexpr = 2 if CAUSAL else 1
    blocks, steps = (counts[1] + BLOCK - 1) // BLOCK, (counts[2] + BLOCK - 1) // BLOCK
    share, by_head = gl.program_id(0) + number // PAIR * machine.workers(), (blocks + PAIR - 1) // PAIR
    block = share % by_head
    if CAUSAL:  # the middle one of an odd number is its own pair, and is done twice
        block = gl.where(number % 2 == 0, blocks - 1 - block, block)
        steps = gl.minimum(steps, block + 1)
    return share // by_head // HEADS, share // by_head % HEADS, block * BLOCK, steps


@gluon.jit
def _load_queries(counts, slots, view, HEADS: gl.constexpr, CAUSAL: gl.constexpr):
    blocks = _describe(view, counts[0], HEADS, counts[1], slots[0])
    for number in range(_count_blocks(counts, HEADS, CAUSAL)):
        item, head, top, _ = _locate(number, counts, HEADS, CAUSAL)
        for part in gl.static_range(2):
            _fill(slots, 2 * number + part, blocks, item, head, top + part * HALF)


@gluon.jit
def _load_by_key(counts, slots, view, HEADS: gl.constexpr, GROUP: gl.constexpr, CAUSAL: gl.constexpr):
    """The last keys come first, so that only the first step has any to hide."""
    blocks, done = _describe(view, counts[0], HEADS // GROUP, counts[2], slots[0]), 0
    for number in range(_count_blocks(counts, HEADS, CAUSAL)):
        item, head, _, steps = _locate(number, counts, HEADS, CAUSAL)
        for step in range(steps):
            _fill(slots, done + step, blocks, item, head // GROUP, (steps - 1 - step) * BLOCK)
        done += steps


@gluon.jit
def _attend(
    counts, q_slots, k_slots, v_slots, staging, results,
    PART: gl.constexpr, HEADS: gl.constexpr, SCALE: gl.constexpr, CAUSAL: gl.constexpr, EMPTY_IS_ZERO: gl.constexpr,
):  # fmt: skip
    SIZE: gl.constexpr = staging.shape[4]
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, BLOCK, 16])
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, SUMS, 2)
    ROWS: gl.constexpr = gl.SliceLayout(1, SCORES)
    out_blocks = _describe(results, counts[0], HEADS, counts[1], staging)
    unused = gl.zeros([HALF, BLOCK], gl.float32, SCORES)
    if PART == 1:
        end_turn(PART)
    done = 0
    for number in range(_count_blocks(counts, HEADS, CAUSAL)):
        item, head, top, steps = _locate(number, counts, HEADS, CAUSAL)
        top += PART * HALF
        q_block = _take(q_slots, 2 * number + PART)
        scores = hopper.warpgroup_mma(q_block, _take(k_slots, done).permute((1, 0)), unused, use_acc=False)
        release(k_slots[1], done)
        key = (steps - 1) * BLOCK + gl.arange(0, BLOCK, gl.SliceLayout(0, SCORES))
        last = gl.full([HALF], counts[2] - 1, gl.int32, ROWS)
        if CAUSAL:
            last = gl.minimum(last, top + gl.arange(0, HALF, ROWS))
        scores = gl.where(key[None, :] <= last[:, None], scores, HIDDEN)
        exact, peak, decay = _softmax(scores, gl.full([HALF], HIDDEN, gl.float32, ROWS), SCALE)
        weight_sums = _partial_sums(exact)
        weights = gl.convert_layout(exact.to(staging.dtype), WEIGHTS)
        total = gl.zeros([HALF, SIZE], gl.float32, SUMS)

        for step in range(done + 1, done + steps):
            k_block = _take(k_slots, step).permute((1, 0))
            wait_for_turn(PART)
            coming = hopper.warpgroup_mma(q_block, k_block, unused, use_acc=False, is_async=True)
            summing = hopper.warpgroup_mma(weights, _take(v_slots, step - 1), total, is_async=True)
            end_turn(PART)
            scores = hopper.warpgroup_mma_wait(1, [coming])
            release(k_slots[1], step)
            exact, peak, decay = _softmax(scores, peak, SCALE)
            weight_sums = _grown(weight_sums, decay, exact)
            total, weights = hopper.warpgroup_mma_wait(0, [summing, weights])
            release(v_slots[1], step - 1)
            weights = gl.convert_layout(exact.to(staging.dtype), WEIGHTS)
            total *= gl.convert_layout(decay, gl.SliceLayout(1, SUMS))[:, None]

        release(q_slots[1], 2 * number + PART)
        done += steps
        total = hopper.warpgroup_mma(weights, _take(v_slots, done - 1), total)
        release(v_slots[1], done - 1)
        weight_sum = gl.convert_layout(gl.sum(weight_sums, 1), gl.SliceLayout(1, SUMS))
        if EMPTY_IS_ZERO:
            weight_sum = gl.where(weight_sum == 0, 1.0, weight_sum)
        tma.store_wait(0)
        wait_for_group()
        staging.index(PART).reshape([HALF, SIZE]).store((total * (1 / weight_sum)[:, None]).to(staging.dtype))
        hopper.fence_async_shared()
        wait_for_group()
        async_store(out_blocks, [item, head, top, 0], staging.index(PART))
    tma.store_wait(0)


@gluon.jit
def _softmax(scores, peak, SCALE: gl.constexpr):
    """As in `flash_attention`, for a positive scale: the weights, the new peak, and what the earlier sums shrink by."""
    new_peak = gl.maximum(peak, gl.max(scores, 1))
    shift = gl.where(new_peak == HIDDEN, 0.0, new_peak)
    rate = gl.minimum(SCALE * LOG2_E, 1048576.0 / gl.maximum(gl.abs(shift), 1.0))
    weights = gl.exp2(scores * rate[:, None] - (shift * rate)[:, None])
    return weights, new_peak, gl.exp2((peak - shift) * (SCALE * LOG2_E))


@gluon.jit
def _partial_sums(weights):
    """Of the four threads that share a row, each sums its own elements. They are added up only at the end."""
    return gl.sum(gl.sum(weights.reshape(HALF, BLOCK // 8, 4, 2), 3), 1)


@gluon.jit
def _grown(sums, decay, weights):
    return sums * gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout))[:, None] + _partial_sums(weights)
