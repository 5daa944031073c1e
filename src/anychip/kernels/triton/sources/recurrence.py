# mypy: ignore-errors
"""The steps of a recurrent layer."""

import triton
import triton.language as tl

from anychip.kernels.triton.sources import elementary, machine
from anychip.kernels.triton.sources.products import multiply
from anychip.kernels.triton.sources.tiles import activate


@triton.jit
def recurrence(
    gates, weight, projection, bias, state, lengths, out, final, parts, length, batch,
    CELL: tl.constexpr, GATES: tl.constexpr, ONNX: tl.constexpr, HIDDEN: tl.constexpr, UNITS: tl.constexpr,
    WIDTH: tl.constexpr, MIDDLE: tl.constexpr, PITCH: tl.constexpr, DIRECTIONS: tl.constexpr, REVERSE: tl.constexpr,
    BATCH_FIRST: tl.constexpr, M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, CLUSTER: tl.constexpr,
    RESIDENT: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """A cluster has M sequences of one direction, and its programs take blocks of N units in turn.

    They exchange the hidden state through `parts` [length + 1, directions, batch, PITCH], in the weights' type. From
    column MIDDLE on, that has what a step's first phase leaves for its second. The f32 state is in `final`, and each
    element of it belongs to one program.
    """
    series, first = tl.program_id(0) // CLUSTER, tl.program_id(0) % CLUSTER * N
    side, lanes = series % DIRECTIONS, tl.arange(0, N)[None, :]
    sequence = (series // DIRECTIONS * M + tl.arange(0, M)[:, None]).to(tl.int64)
    exists, own = sequence < batch, side.to(tl.int64) * batch + sequence
    weight, kept = weight + side * (GATES * UNITS * HIDDEN), final + own * WIDTH
    if lengths is not None:
        ends = tl.load(lengths + sequence, exists, 0)

    for left in range(first, HIDDEN, CLUSTER * N):
        inside = exists & (left + lanes < HIDDEN)
        initial = tl.load(state + own * WIDTH + left + lanes, inside, 0.0)
        tl.store(kept + left + lanes, initial, inside)
        tl.store(parts + own * PITCH + left + lanes, initial.to(parts.dtype.element_ty), inside)
    if CELL == "lstm":
        for left in range(first, UNITS, CLUSTER * N):
            inside = exists & (left + lanes < UNITS)
            tl.store(kept + HIDDEN + left + lanes, tl.load(state + own * WIDTH + HIDDEN + left + lanes, inside), inside)
    if RESIDENT:
        w0, w1, w2, w3 = _weights(weight, first + lanes, 0, UNITS, HIDDEN, GATES, K)

    for step in range(length):
        _wait(CLUSTER)
        time = length - 1 - step if REVERSE else step + side * (length - 1 - 2 * step)
        row = sequence * length + time if BATCH_FIRST else tl.cast(time, tl.int64) * batch + sequence
        given, result = gates + (row * DIRECTIONS + side) * (GATES * UNITS), out + (row * DIRECTIONS + side) * HIDDEN
        before = parts + (tl.cast(step, tl.int64) * batch * DIRECTIONS + own) * PITCH
        after = parts + (tl.cast(step + 1, tl.int64) * batch * DIRECTIONS + own) * PITCH
        running = None
        if lengths is not None:
            running = time < ends

        if CELL == "gru_reset_first":
            for left in range(first, UNITS, CLUSTER * N):
                unit = left + lanes
                inside, gate = exists & (unit < UNITS), unit + ONNX * UNITS
                total = _products(before, exists, weight + ONNX * UNITS * HIDDEN, unit, UNITS, HIDDEN, 1, K, PRECISION)[
                    0
                ]
                total += tl.load(given + gate, inside, 0.0).to(tl.float32)
                if bias is not None:
                    total += tl.load(bias + side * (GATES * UNITS) + gate, unit < UNITS, 0.0).to(tl.float32)
                reset = _sigmoid(total) * tl.load(kept + unit, inside, 0.0)
                tl.store(after + MIDDLE + unit, reset.to(parts.dtype.element_ty), inside)
            _wait(CLUSTER)

        for left in range(first, UNITS, CLUSTER * N):
            unit = left + lanes
            inside = exists & (unit < UNITS)
            x0, x1, x2, x3 = _by_gate(given + unit, inside, UNITS, GATES)
            carried = tl.load(kept + (WIDTH - UNITS) + unit, inside, 0.0)
            if RESIDENT:
                p0 = tl.zeros((M, N), tl.float32)
                p0, p1, p2, p3 = _add(before, exists, 0, w0, w1, w2, w3, p0, p0, p0, p0, HIDDEN, GATES, K, PRECISION)
            elif CELL == "gru_reset_first":
                p0, p1, p2, p3 = _products(before, exists, weight, unit, UNITS, HIDDEN, 2, K, PRECISION)
                last = weight + 2 * UNITS * HIDDEN
                p2 = _products(after + MIDDLE, exists, last, unit, UNITS, HIDDEN, 1, K, PRECISION)[0]
            else:
                p0, p1, p2, p3 = _products(before, exists, weight, unit, UNITS, HIDDEN, GATES, K, PRECISION)
            if bias is not None:
                b0, b1, b2, b3 = _by_gate(bias + side * (GATES * UNITS) + unit, unit < UNITS, UNITS, GATES)
                p0, p1, p2, p3 = p0 + b0, p1 + b1, p2 + b2, p3 + b3
            hidden, carried = _cell(x0, x1, x2, x3, p0, p1, p2, p3, carried, CELL, ONNX)
            tl.debug_barrier()  # several warps may hold one element of the state, and all must have read it
            if CELL == "lstm":
                tl.store(kept + HIDDEN + unit, carried, inside if running is None else inside & running)
            if projection is None:
                _emit(hidden, result + unit, after + unit, kept + unit, inside, running)
            else:
                tl.store(after + MIDDLE + unit, hidden.to(parts.dtype.element_ty), inside)

        if projection is not None:
            _wait(CLUSTER)
            for left in range(first, HIDDEN, CLUSTER * N):
                unit, rows = left + lanes, projection + side * (HIDDEN * UNITS)
                hidden = _products(after + MIDDLE, exists, rows, unit, HIDDEN, UNITS, 1, K, PRECISION)[0]
                _emit(hidden, result + unit, after + unit, kept + unit, exists & (unit < HIDDEN), running)


@triton.jit
def _wait(CLUSTER: tl.constexpr):
    """Until all the threads that have these sequences are here. What they stored can then be read."""
    if CLUSTER > 1:
        machine.wait_for_cluster()
    else:
        tl.debug_barrier()


@triton.jit
def _emit(hidden, result, exchanged, kept, inside, running):
    """A sequence that is not `running` gives zeros, and keeps its state."""
    if running is None:
        tl.store(result, hidden.to(result.dtype.element_ty), inside)
        tl.store(kept, hidden, inside)
    else:
        tl.store(result, tl.where(running, hidden, 0.0).to(result.dtype.element_ty), inside)
        tl.store(kept, hidden, inside & running)
        hidden = tl.where(running, hidden, tl.load(kept, inside & ~running, 0.0))
    tl.store(exchanged, hidden.to(exchanged.dtype.element_ty), inside)


@triton.jit
def _four(place, inside, APART: tl.constexpr, GATES: tl.constexpr):
    """A block for each gate. The first stands in for those that the cell lacks."""
    first = tl.load(place, inside, 0.0)
    second = tl.load(place + APART, inside, 0.0) if GATES > 1 else first
    third = tl.load(place + 2 * APART, inside, 0.0) if GATES > 2 else first
    fourth = tl.load(place + 3 * APART, inside, 0.0) if GATES > 3 else first
    return first, second, third, fourth


@triton.jit
def _by_gate(place, inside, UNITS: tl.constexpr, GATES: tl.constexpr):
    first, second, third, fourth = _four(place, inside, UNITS, GATES)
    return first.to(tl.float32), second.to(tl.float32), third.to(tl.float32), fourth.to(tl.float32)


@triton.jit
def _weights(weight, unit, k, UNITS: tl.constexpr, DEPTH: tl.constexpr, GATES: tl.constexpr, K: tl.constexpr):
    column = k + tl.arange(0, K)[:, None]
    return _four(weight + unit * DEPTH + column, (unit < UNITS) & (column < DEPTH), UNITS * DEPTH, GATES)


@triton.jit
def _products(
    rows, exists, weight, unit,
    UNITS: tl.constexpr, DEPTH: tl.constexpr, GATES: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """The products of `rows` with a block of the units of each gate, where `weight` is [GATES, UNITS, DEPTH]."""
    zeros = tl.zeros((rows.shape[0], unit.shape[1]), tl.float32)
    p0, p1, p2, p3 = zeros, zeros, zeros, zeros
    for k in range(0, DEPTH, K):
        w0, w1, w2, w3 = _weights(weight, unit, k, UNITS, DEPTH, GATES, K)
        p0, p1, p2, p3 = _add(rows, exists, k, w0, w1, w2, w3, p0, p1, p2, p3, DEPTH, GATES, K, PRECISION)
    return p0, p1, p2, p3


@triton.jit
def _add(
    rows, exists, k, w0, w1, w2, w3, p0, p1, p2, p3,
    DEPTH: tl.constexpr, GATES: tl.constexpr, K: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Add the products of K columns."""
    column = k + tl.arange(0, K)[None, :]
    x = tl.load(rows + column, exists & (column < DEPTH), 0.0, cache_modifier=".cg")
    p0 = multiply(x, w0, p0, PRECISION)
    if GATES > 1:
        p1 = multiply(x, w1, p1, PRECISION)
    if GATES > 2:
        p2 = multiply(x, w2, p2, PRECISION)
    if GATES > 3:
        p3 = multiply(x, w3, p3, PRECISION)
    return p0, p1, p2, p3


@triton.jit
def _cell(x0, x1, x2, x3, p0, p1, p2, p3, carried, CELL: tl.constexpr, ONNX: tl.constexpr):
    """The hidden state and an LSTM's cell state, from each gate's input and product."""
    if CELL == "lstm":
        if ONNX:
            forget, new, emit = x2 + p2, x3 + p3, x1 + p1
        else:
            forget, new, emit = x1 + p1, x2 + p2, x3 + p3
        carried = _sigmoid(forget) * carried + _sigmoid(x0 + p0) * activate(new, "tanh", False)
        hidden = _sigmoid(emit) * activate(carried, "tanh", False)
    elif CELL == "tanh" or CELL == "relu":
        hidden = activate(x0 + p0, CELL, False)
    else:
        if ONNX:
            reset, keep = x1 + p1, x0 + p0
        else:
            reset, keep = x0 + p0, x1 + p1
        new = activate(x2 + (_sigmoid(reset) * p2 if CELL == "gru" else p2), "tanh", False)
        hidden = new + _sigmoid(keep) * (carried - new)
    return hidden, carried


@triton.jit
def _sigmoid(x):
    return elementary.sigmoid(x, False)
