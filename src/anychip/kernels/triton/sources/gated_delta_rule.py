# mypy: ignore-errors
"""The gated delta rule. A program keeps COLUMNS columns of one head's state in registers, along a run."""

import triton
import triton.language as tl

SPARE_TOKENS = tl.constexpr(32)


@triton.jit
def gated_delta_rule(
    q, k, v, g, beta, run_list, saves, states, out,
    tokens, runs, q_offset, q_head, q_row, k_offset, k_head, k_row, v_offset, v_head, v_row,
    HEADS: tl.constexpr, GROUP: tl.constexpr, KEY_SIZE: tl.constexpr, VALUE_SIZE: tl.constexpr, SCALE: tl.constexpr,
    EPSILON: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    STRIPS: tl.constexpr = (VALUE_SIZE + COLUMNS - 1) // COLUMNS
    run, head = tl.program_id(0) // (HEADS * STRIPS), (tl.program_id(0) // STRIPS % HEADS).to(tl.int64)
    row, column = tl.arange(0, ROWS), tl.program_id(0) % STRIPS * COLUMNS + tl.arange(0, COLUMNS)
    in_key, in_value = (row < KEY_SIZE) | (KEY_SIZE == ROWS), (column < VALUE_SIZE) | (VALUE_SIZE % COLUMNS == 0)
    first, count, slot = tl.load(run_list + 3 * run), tl.load(run_list + 3 * run + 1), tl.load(run_list + 3 * run + 2)
    is_followed = tl.load(run_list + 3 * run + 4, run + 1 < runs, 0) > 0
    following = tl.where(is_followed, tl.load(run_list + 3 * run + 3, run + 1 < runs, 0), tokens)
    end = first + count
    q += q_offset + head // GROUP * q_head + row
    k += k_offset + head // GROUP * k_head + row
    v += v_offset + head * v_head + column
    out += head * VALUE_SIZE + column

    if count > 0:
        states += head * (KEY_SIZE * VALUE_SIZE)
        cells, inside = row[:, None] * VALUE_SIZE + column[None, :], in_key[:, None] & in_value[None, :]
        state = tl.load(states + slot.to(tl.int64) * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, inside & (slot > 0), 0.0)
        given = q, k, v, g + head, beta + head, saves, q_row, k_row, v_row, in_key, in_value
        query, key, value, log_decay, rate, save = _operands(given, first, HEADS)
        for token in range(first, end):
            ahead = _operands(given, tl.minimum(token + 1, end - 1), HEADS)  # which come while this token is done
            wide_query, wide_key, query_scale, key_scale = query.to(tl.float32), key.to(tl.float32), SCALE, 1.0
            if EPSILON is not None:
                query_scale = SCALE * tl.rsqrt(tl.sum(wide_query * wide_query) + EPSILON)
                key_scale = tl.rsqrt(tl.sum(wide_key * wide_key) + EPSILON)
            decay, recalled = tl.exp(log_decay), tl.sum(state * wide_key[:, None], 0)
            correction = (value.to(tl.float32) - recalled * (decay * key_scale)) * (rate * key_scale)
            state = state * decay + wide_key[:, None] * correction[None, :]
            result = tl.sum(state * wide_query[:, None], 0) * query_scale
            tl.store(out + tl.cast(token, tl.int64) * (HEADS * VALUE_SIZE), result.to(out.dtype.element_ty), in_value)
            if save > 0:
                tl.store(states + save.to(tl.int64) * (HEADS * KEY_SIZE * VALUE_SIZE) + cells, state, inside)
            query, key, value, log_decay, rate, save = ahead

    # The tokens that are in no run: those up to the next run, and those before the first.
    if (count > 0) | (run == 0):
        _clear(out, end, following, in_value, HEADS * VALUE_SIZE)
        _clear(out, 0, tl.where(run == 0, first, 0), in_value, HEADS * VALUE_SIZE)


@triton.jit
def _operands(given, token, HEADS: tl.constexpr):
    q, k, v, g, beta, saves, q_row, k_row, v_row, in_key, in_value = given
    token = token.to(tl.int64)
    query, key = tl.load(q + token * q_row, in_key, 0.0), tl.load(k + token * k_row, in_key, 0.0)
    value = tl.load(v + token * v_row, in_value, 0.0)
    return query, key, value, tl.load(g + token * HEADS), tl.load(beta + token * HEADS), tl.load(saves + token)


@triton.jit
def _clear(out, begin, end, in_value, PITCH: tl.constexpr):
    for top in range(begin, end, SPARE_TOKENS):
        token = top + tl.arange(0, SPARE_TOKENS)[:, None]
        tl.store(out[None, :] + token.to(tl.int64) * PITCH, 0.0, (token < end) & in_value[None, :])
