# mypy: ignore-errors
"""`activation(x @ weight.T + bias) + residual`, in tiles of M rows and N outputs, K inputs at a time."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    x,
    weight,
    bias,
    residual,
    out,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
    PERSISTENT: tl.constexpr,
    FEW_ROWS: tl.constexpr,
    FEW_M: tl.constexpr,
    FEW_N: tl.constexpr,
    FEW_K: tl.constexpr,
    FEW_STAGES: tl.constexpr,
    X: tl.constexpr,
):
    """Up to FEW_ROWS rows, large tiles would leave most of the chip idle, so a second tiling takes over."""
    buffers = (x, weight, out)
    if FEW_ROWS > 0 and rows <= FEW_ROWS:
        _tiles(
            buffers, bias, residual, rows, INPUTS, OUTPUTS, ACTIVATION, FEW_M, FEW_N, FEW_K, FEW_STAGES, False, False, X
        )
    else:
        _tiles(buffers, bias, residual, rows, INPUTS, OUTPUTS, ACTIVATION, M, N, K, STAGES, TMA, PERSISTENT, X)


@triton.jit
def _tiles(
    buffers,
    bias,
    residual,
    rows,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STAGES: tl.constexpr,
    TMA: tl.constexpr,
    PERSISTENT: tl.constexpr,
    X: tl.constexpr,
):
    """The programs share out the tiles, so a grid of any length is correct."""
    x, weight, out = buffers
    TMA_STORE: tl.constexpr = TMA and OUTPUTS % 8 == 0 and X != "p" and X != "ps"
    SPLIT: tl.constexpr = (X == "s" or X == "ps") and N >= 128
    if TMA:
        x_blocks = tl.make_tensor_descriptor(x, [rows, INPUTS], [INPUTS, 1], [M, K])
        weight_blocks = tl.make_tensor_descriptor(weight, [OUTPUTS, INPUTS], [INPUTS, 1], [N, K])
    if TMA_STORE:
        target = tl.make_tensor_descriptor(out, [rows, OUTPUTS], [OUTPUTS, 1], [M, N // 2 if SPLIT else N])
    else:
        target = out

    down = (rows + M - 1) // M
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    finished = tl.program_id(0)
    for tile in tl.range(
        tl.program_id(0),
        down * ACROSS,
        tl.num_programs(0),
        flatten=PERSISTENT,
        num_stages=STAGES if PERSISTENT else None,
    ):
        top, left = _corner(tile, down, ACROSS, M, N)
        if not TMA:
            # Past the edge the last row is read again: cheaper than a mask, and never stored.
            x_rows = x + tl.minimum(top + tl.arange(0, M), rows - 1).to(tl.int64)[:, None] * INPUTS
            weight_rows = weight + tl.minimum(left + tl.arange(0, N), OUTPUTS - 1).to(tl.int64)[:, None] * INPUTS
        total = tl.zeros((M, N), tl.float32)
        for step in tl.range(0, (INPUTS + K - 1) // K, num_stages=None if PERSISTENT else STAGES):
            depth = step * K + tl.arange(0, K)[None, :]
            if TMA:
                a = x_blocks.load([top, step * K])
                b = weight_blocks.load([left, step * K])
            elif INPUTS % K == 0:
                a = tl.load(x_rows + depth)
                b = tl.load(weight_rows + depth)
            else:
                a = tl.load(x_rows + depth, depth < INPUTS, 0.0)
                b = tl.load(weight_rows + depth, depth < INPUTS, 0.0)
            total = tl.dot(a, b.T, total, input_precision="ieee")

        if PERSISTENT:
            # A counter of its own lets the pipeliner load the next tile while this one is stored.
            top, left = _corner(finished, down, ACROSS, M, N)
            finished += tl.num_programs(0)
        if SPLIT:
            first, second = total.reshape(M, 2, N // 2).permute(0, 2, 1).split()
            _finish(first, bias, residual, target, top, left, rows, OUTPUTS, ACTIVATION, TMA_STORE)
            _finish(second, bias, residual, target, top, left + N // 2, rows, OUTPUTS, ACTIVATION, TMA_STORE)
        else:
            _finish(total, bias, residual, target, top, left, rows, OUTPUTS, ACTIVATION, TMA_STORE)


@triton.jit
def _corner(tile, down, ACROSS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    BAND: tl.constexpr = 8  # rows of tiles that are walked together, so that their operands stay in the L2 cache
    band_top = tile // (BAND * ACROSS) * BAND
    height = tl.minimum(down - band_top, BAND)
    place = tile % (BAND * ACROSS)
    return (band_top + place % height) * M, place // height * N


@triton.jit
def _finish(
    total, bias, residual, target, top, left, rows, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, TMA: tl.constexpr
):
    row = top + tl.arange(0, total.shape[0])[:, None]
    column = left + tl.arange(0, total.shape[1])[None, :]
    place = row.to(tl.int64) * OUTPUTS + column
    inside = (row < rows) & (column < OUTPUTS)
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
    total = _activate(total, ACTIVATION)
    if residual is not None:
        total += tl.load(residual + place, inside).to(tl.float32)
    if TMA:
        target.store([top, left], total.to(target.dtype))
    else:
        tl.store(target + place, total.to(target.dtype.element_ty), inside)


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # a maximum would swallow NaN
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_fast":
        t = tl.fdiv(1.0, 1 + 0.2316419 * tl.abs(x))
        tail = t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
        tail *= tl.exp2(x * x * -0.7213475204444817)
        x *= tl.where(x < 0, tail, 1 - tail)
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        # Near zero the subtraction cancels, so the Taylor series is used there.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        x = tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)
    return x
