# mypy: ignore-errors
"""The steps of a recurrent layer."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources import elementary, machine
from anychip.kernels.triton.sources.products import multiply
from anychip.kernels.triton.sources.tiles import activate


@triton.jit
def recurrence(
    gates, weight, bias, state, lengths, out, final, parts, length, batch,
    CELL: tl.constexpr, HIDDEN: tl.constexpr, GATES: tl.constexpr, ONNX: tl.constexpr, DIRECTIONS: tl.constexpr,
    REVERSE: tl.constexpr, BATCH_FIRST: tl.constexpr, PITCH: tl.constexpr, M: tl.constexpr, N: tl.constexpr,
    K: tl.constexpr, BLOCKS: tl.constexpr, CLUSTER: tl.constexpr, RESIDENT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A program has M sequences of one direction, and BLOCKS blocks of N units.

    `parts` has the hidden state before each step, in the weights' type: [length + 1, directions, batch, PITCH].
    What a step carries on in f32, which is an LSTM's cell state and a GRU's hidden state, it reads from `final`.
    """
    WIDTH: tl.constexpr = 2 * HIDDEN if CELL == "lstm" else HIDDEN
    series, first = tl.program_id(0) // CLUSTER, tl.program_id(0) % CLUSTER * (BLOCKS * N)
    side = series % DIRECTIONS
    sequence = (series // DIRECTIONS * M + tl.arange(0, M)[:, None]).to(tl.int64)
    exists, own = sequence < batch, side.to(tl.int64) * batch + sequence
    weight += side * (GATES * HIDDEN * HIDDEN)
    if lengths is not None:
        ends = tl.load(lengths + sequence, exists, 0)

    for block in range(BLOCKS):
        unit = first + block * N + tl.arange(0, N)[None, :]
        inside = exists & (unit < HIDDEN)
        hidden = tl.load(state + own * WIDTH + unit, inside, 0.0)
        tl.store(final + own * WIDTH + unit, hidden, inside)
        tl.store(parts + own * PITCH + unit, hidden.to(parts.dtype.element_ty), inside)
        if CELL == "lstm":
            memory = tl.load(state + own * WIDTH + HIDDEN + unit, inside, 0.0)
            tl.store(final + own * WIDTH + HIDDEN + unit, memory, inside)
    if RESIDENT:
        w0, w1, w2, w3 = _weights(weight, first + tl.arange(0, N)[None, :], 0, HIDDEN, GATES, K)

    for step in range(length):
        if CLUSTER > 1:
            machine.wait_for_cluster()
        else:
            tl.debug_barrier()
        time = length - 1 - step if REVERSE else step + side * (length - 1 - 2 * step)
        row = sequence * length + time if BATCH_FIRST else tl.cast(time, tl.int64) * batch + sequence
        row = row * DIRECTIONS + side
        before = parts + (tl.cast(step, tl.int64) * batch * DIRECTIONS + own) * PITCH
        after = parts + (tl.cast(step + 1, tl.int64) * batch * DIRECTIONS + own) * PITCH
        for block in range(BLOCKS):
            unit = first + block * N + tl.arange(0, N)[None, :]
            inside, kept = exists & (unit < HIDDEN), final + own * WIDTH + unit
            x0, x1, x2, x3 = _by_gate(gates + row * (GATES * HIDDEN) + unit, inside, HIDDEN, GATES)
            carried = tl.load(kept + (WIDTH - HIDDEN), inside, 0.0)
            zeros = tl.zeros((M, N), tl.float32)
            p0, p1, p2, p3 = zeros, zeros, zeros, zeros
            if RESIDENT:
                p0, p1, p2, p3 = _add(before, exists, 0, w0, w1, w2, w3, p0, p1, p2, p3, HIDDEN, GATES, K, PRECISION)
            else:
                for k in range(0, HIDDEN, K):
                    v0, v1, v2, v3 = _weights(weight, unit, k, HIDDEN, GATES, K)
                    p0, p1, p2, p3 = _add(before, exists, k, v0, v1, v2, v3, p0, p1, p2, p3, HIDDEN, GATES, K, PRECISION)
            if bias is not None:
                b0, b1, b2, b3 = _by_gate(bias + side * (GATES * HIDDEN) + unit, unit < HIDDEN, HIDDEN, GATES)
                p0, p1, p2, p3 = p0 + b0, p1 + b1, p2 + b2, p3 + b3
            hidden, carried = _cell(x0, x1, x2, x3, p0, p1, p2, p3, carried, CELL, ONNX)
            result, changes = hidden, inside
            if lengths is not None:
                result, changes = tl.where(time < ends, hidden, 0.0), inside & (time < ends)
                hidden = tl.where(time < ends, hidden, tl.load(kept, inside & (time >= ends), 0.0))
            tl.store(after + unit, hidden.to(parts.dtype.element_ty), inside)
            tl.store(out + row * HIDDEN + unit, result.to(out.dtype.element_ty), inside)
            tl.debug_barrier()  # a small block is repeated among the warps, and each of those has to read it first
            tl.store(kept, hidden, changes)
            if CELL == "lstm":
                tl.store(kept + HIDDEN, carried, changes)


@triton.jit
def _four(place, inside, APART: tl.constexpr, GATES: tl.constexpr):
    """A block for each gate. The first stands in for those that the cell lacks."""
    first = tl.load(place, inside, 0.0)
    second = tl.load(place + APART, inside, 0.0) if GATES > 1 else first
    third = tl.load(place + 2 * APART, inside, 0.0) if GATES > 2 else first
    fourth = tl.load(place + 3 * APART, inside, 0.0) if GATES > 3 else first
    return first, second, third, fourth


@triton.jit
def _by_gate(place, inside, HIDDEN: tl.constexpr, GATES: tl.constexpr):
    first, second, third, fourth = _four(place, inside, HIDDEN, GATES)
    return first.to(tl.float32), second.to(tl.float32), third.to(tl.float32), fourth.to(tl.float32)


@triton.jit
def _weights(weight, unit, k, HIDDEN: tl.constexpr, GATES: tl.constexpr, K: tl.constexpr):
    column = k + tl.arange(0, K)[:, None]
    return _four(weight + unit * HIDDEN + column, (unit < HIDDEN) & (column < HIDDEN), HIDDEN * HIDDEN, GATES)


@triton.jit
def _add(
    rows, exists, k, w0, w1, w2, w3, p0, p1, p2, p3,
    HIDDEN: tl.constexpr, GATES: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add the products of K columns of the hidden state."""
    column = k + tl.arange(0, K)[None, :]
    hidden = tl.load(rows + column, exists & (column < HIDDEN), 0.0, cache_modifier=".cg")
    p0 = multiply(hidden, w0, p0, PRECISION)
    if GATES > 1:
        p1, p2 = multiply(hidden, w1, p1, PRECISION), multiply(hidden, w2, p2, PRECISION)
    if GATES > 3:
        p3 = multiply(hidden, w3, p3, PRECISION)
    return p0, p1, p2, p3


@triton.jit
def _cell(x0, x1, x2, x3, p0, p1, p2, p3, carried, CELL: tl.constexpr, ONNX: tl.constexpr):
    """The hidden state and what is carried on, from each gate's input and product."""
    if CELL == "lstm":
        if ONNX:
            forget, new, emit = x2 + p2, x3 + p3, x1 + p1
        else:
            forget, new, emit = x1 + p1, x2 + p2, x3 + p3
        carried = _sigmoid(forget) * carried + _sigmoid(x0 + p0) * activate(new, "tanh", False)
        hidden = _sigmoid(emit) * activate(carried, "tanh", False)
    elif CELL == "gru":
        if ONNX:
            reset, keep = x1 + p1, x0 + p0
        else:
            reset, keep = x0 + p0, x1 + p1
        new = activate(x2 + _sigmoid(reset) * p2, "tanh", False)
        hidden = new + _sigmoid(keep) * (carried - new)
    else:
        hidden = activate(x0 + p0, CELL, False)
    return hidden, carried


@triton.jit
def _sigmoid(x):
    return elementary.sigmoid(x, False)
