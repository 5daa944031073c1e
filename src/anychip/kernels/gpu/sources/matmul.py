# mypy: ignore-errors
"""`activation(x @ weight.T + bias) + residual`, in tiles of M rows and N outputs, K inputs at a time."""

import triton
import triton.language as tl


@triton.jit
def matmul(
    x, weight, bias, residual, out, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, TRANSPOSED: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr, TMA: tl.constexpr,
    FEW_ROWS: tl.constexpr, FEW_M: tl.constexpr, FEW_N: tl.constexpr, FEW_K: tl.constexpr, FEW_STAGES: tl.constexpr,
):  # fmt: skip
    """With FEW_ROWS rows or fewer, large tiles would leave most of the chip idle, so a second tiling takes over."""
    if FEW_ROWS > 0 and rows <= FEW_ROWS:
        _tiles(
            x, weight, bias, residual, out, rows, INPUTS, OUTPUTS, ACTIVATION, TRANSPOSED,
            FEW_M, FEW_N, FEW_K, FEW_STAGES,
        )  # fmt: skip
    elif TMA:
        _persistent_tiles(
            x, weight, bias, residual, out, rows, INPUTS, OUTPUTS, ACTIVATION, TRANSPOSED, M, N, K, STAGES
        )
    else:
        _tiles(x, weight, bias, residual, out, rows, INPUTS, OUTPUTS, ACTIVATION, TRANSPOSED, M, N, K, STAGES)


@triton.jit
def _tiles(
    x, weight, bias, residual, out, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, TRANSPOSED: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """The programs share out the tiles, so a grid of any length is correct."""
    down = (rows + M - 1) // M
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    for tile in range(tl.program_id(0), down * ACROSS, tl.num_programs(0)):
        top, left = _corner(tile, down, ACROSS, M, N)
        row = top + tl.arange(0, M)[:, None]
        column = left + tl.arange(0, N)[:, None]
        x_rows = x + row.to(tl.int64) * INPUTS
        weight_rows = weight + column.to(tl.int64) * INPUTS
        total = tl.zeros((M, N), tl.float32)
        for step in tl.range(0, (INPUTS + K - 1) // K, num_stages=STAGES):
            depth = step * K + tl.arange(0, K)[None, :]
            a = tl.load(x_rows + depth, (row < rows) & _within(depth, INPUTS, K), 0.0)
            place = weight + column + depth.to(tl.int64) * OUTPUTS if TRANSPOSED else weight_rows + depth
            b = tl.load(place, _within(column, OUTPUTS, N) & _within(depth, INPUTS, K), 0.0)
            total = tl.dot(a, b.T, total, input_precision="ieee")
        _finish(total, bias, residual, out, top, left, rows, OUTPUTS, ACTIVATION)


@triton.jit
def _persistent_tiles(
    x, weight, bias, residual, out, rows,
    INPUTS: tl.constexpr, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr, TRANSPOSED: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr, STAGES: tl.constexpr,
):  # fmt: skip
    """One program on each processor, so that the microseconds spent building TMA descriptors are spent once."""
    x_blocks = tl.make_tensor_descriptor(x, [rows, INPUTS], [INPUTS, 1], [M, K])
    if TRANSPOSED:
        weight_blocks = tl.make_tensor_descriptor(weight, [INPUTS, OUTPUTS], [OUTPUTS, 1], [K, N])
    else:
        weight_blocks = tl.make_tensor_descriptor(weight, [OUTPUTS, INPUTS], [INPUTS, 1], [N, K])
    down = (rows + M - 1) // M
    ACROSS: tl.constexpr = (OUTPUTS + N - 1) // N
    # On a card with fewer processors than programs, the surplus would run afterwards, alone. They get no tiles.
    workers = tl.minimum(tl.num_programs(0), processors())
    first = tl.where(tl.program_id(0) < workers, tl.program_id(0), down * ACROSS)
    finishing = first  # a counter of its own lets the pipeliner load the next tile while this one is stored
    for tile in tl.range(first, down * ACROSS, workers, flatten=True, num_stages=STAGES):
        top, left = _corner(tile, down, ACROSS, M, N)
        total = tl.zeros((M, N), tl.float32)
        for step in range(0, (INPUTS + K - 1) // K):
            a = x_blocks.load([top, step * K])
            b = weight_blocks.load([step * K, left]) if TRANSPOSED else weight_blocks.load([left, step * K]).T
            total = tl.dot(a, b, total)

        top, left = _corner(finishing, down, ACROSS, M, N)
        finishing += workers
        # In halves, the epilogue needs fewer registers.
        near, far = total.reshape(M, 2, N // 2).permute(0, 2, 1).split()
        _finish(near, bias, residual, out, top, left, rows, OUTPUTS, ACTIVATION)
        _finish(far, bias, residual, out, top, left + N // 2, rows, OUTPUTS, ACTIVATION)


@triton.jit
def processors():
    return tl.inline_asm_elementwise("mov.u32 $0, %nsmid;", "=r", [], dtype=tl.int32, is_pure=True, pack=1)


@triton.jit
def _within(index, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    """`index < COUNT`, at no cost when the blocks leave no tail."""
    return (index < COUNT) | (COUNT % BLOCK == 0)


@triton.jit
def _corner(tile, down, ACROSS: tl.constexpr, M: tl.constexpr, N: tl.constexpr):
    BAND: tl.constexpr = 8  # rows of tiles that are walked together, so that their operands stay in the L2 cache
    band_top = tile // (BAND * ACROSS) * BAND
    height = tl.minimum(down - band_top, BAND)
    place = tile % (BAND * ACROSS)
    return (band_top + place % height) * M, place // height * N


@triton.jit
def _finish(total, bias, residual, out, top, left, rows, OUTPUTS: tl.constexpr, ACTIVATION: tl.constexpr):
    row = top + tl.arange(0, total.shape[0])[:, None]
    column = left + tl.arange(0, total.shape[1])[None, :]
    place = row.to(tl.int64) * OUTPUTS + column
    inside = (row < rows) & (column < OUTPUTS)
    if bias is not None:
        total += tl.load(bias + column, column < OUTPUTS).to(tl.float32)
    total = _activate(total, ACTIVATION)
    if residual is not None:
        total += tl.load(residual + place, inside).to(tl.float32)
    tl.store(out + place, total.to(out.dtype.element_ty), inside)


@triton.jit
def _activate(x, ACTIVATION: tl.constexpr):
    if ACTIVATION == "relu":
        x = tl.where(x < 0, 0.0, x)  # a maximum would swallow NaN
    elif ACTIVATION == "gelu":
        x = 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif ACTIVATION == "gelu_tanh":
        x *= tl.sigmoid(1.5957691216057308 * (x + 0.044715 * x * x * x))  # (1 + tanh(u)) / 2 is sigmoid(2u)
    elif ACTIVATION == "quick_gelu":
        x *= tl.sigmoid(1.702 * x)
    elif ACTIVATION == "silu":
        x *= tl.sigmoid(x)
    elif ACTIVATION == "tanh":
        # Near zero the subtraction cancels, so the Taylor series is used there.
        square = x * x
        series = x + x * square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        x = tl.where(square < 0.09, series, 2 * tl.sigmoid(2 * x) - 1)
    return x
