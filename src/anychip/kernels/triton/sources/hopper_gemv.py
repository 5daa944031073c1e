# mypy: ignore-errors
"""A linear layer for one row, with the RMS norm and the rounding of its input.

A program has 16 rows of the weight, which its warps share by inputs. They go straight to registers, and the first
DEPTH chunks are loaded while the previous kernel ends.

A *piece* is 16 bytes of a row, and a *chunk* is four pieces of all 16 rows: one for each lane, in two rows. In a turn
a warp takes 8 chunks. Each lane prepares the inputs of one piece, so column j of the product's right side belongs to
chunk j, and only that column of chunk j's sums is kept.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from anychip.kernels.triton.sources import machine, warp
from anychip.kernels.triton.sources.tiles import activate


@gluon.jit
def hopper_gemv(
    x, gain, multipliers, weight, scales, zeros, bias, residual, out,
    INPUTS: gl.constexpr, OUTPUTS: gl.constexpr, ACTIVATION: gl.constexpr, GATED: gl.constexpr, HALF: gl.constexpr,
    ELEMENT: gl.constexpr, GROUP: gl.constexpr, EPSILON: gl.constexpr, LARGEST: gl.constexpr, LEAST_PEAK: gl.constexpr,
    DEPTH: gl.constexpr,
):  # fmt: skip
    """With a LARGEST code, the input is rounded to ELEMENT. HALF says that the layer is in f16, and not in bf16."""
    WARPS: gl.constexpr = gl.num_warps()
    PIECE: gl.constexpr = 8 if ELEMENT is None else 32 if ELEMENT == "int4" else 16
    TURNS: gl.constexpr = (INPUTS // PIECE + 32 * WARPS - 1) // (32 * WARPS)
    DTYPE: gl.constexpr = gl.float16 if HALF else gl.bfloat16
    FACTORS: gl.constexpr = DTYPE if LARGEST is None else gl.float16
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, PIECE], [32, 1], [WARPS, 1], [0, 1])
    thread, column = gl.arange(0, 32 * WARPS, gl.SliceLayout(1, LAYOUT)), gl.arange(0, PIECE, gl.SliceLayout(0, LAYOUT))
    first = gl.program_id(0) * (8 if GATED else 16) + thread % 32 // 4
    outputs = (first, first if GATED else first + 8)
    rows = (gl.minimum(outputs[0], OUTPUTS - 1), gl.minimum(outputs[1], OUTPUTS - 1) + OUTPUTS * GATED)

    chunks, groups = (), (_groups(scales, zeros, rows, thread, 0, INPUTS, GROUP),)
    for n in gl.static_range(DEPTH if DEPTH < 8 * TURNS else 8 * TURNS):
        chunks += (_chunk(weight, rows, thread, n, INPUTS // PIECE),)
    places = ()
    for turn in gl.static_range(TURNS):
        places += ((turn * 32 * WARPS + thread[:, None]) * PIECE + column[None, :],)
    gains, smoothing = _by_turn(gain, places, INPUTS), _by_turn(multipliers, places, INPUTS)
    factors, biases = _of_rows(None if GROUP else scales, rows, 1.0), _of_rows(bias, rows, 0.0)
    machine.wait_for_previous()
    given, residuals = _by_turn(x, places, INPUTS), _of_rows(residual, rows, 0.0)
    given = given if EPSILON is None else _normed(given, gains, INPUTS, EPSILON, DTYPE)
    scale = 1.0
    if LARGEST is not None:
        given, scale = _rounded(given, smoothing, ELEMENT, LARGEST, LEAST_PEAK)

    zero = gl.zeros_like(thread).to(gl.float32)
    upper, lower = zero, zero
    for turn in gl.static_range(TURNS):
        if turn + 1 < TURNS:
            groups += (_groups(scales, zeros, rows, thread, turn + 1, INPUTS, GROUP),)
        words = _words(given[turn].to(FACTORS), column[None, :], ELEMENT)
        for j in gl.static_range(8):
            near = _numbers(chunks[8 * turn + j][0], groups[turn][0], scales, thread, j, ELEMENT, GROUP, FACTORS)
            far = _numbers(chunks[8 * turn + j][1], groups[turn][1], scales, thread, j, ELEMENT, GROUP, FACTORS)
            sums = (zero, zero, zero, zero)
            for k in gl.static_range(0, PIECE // 2, 2):
                sums = warp.multiply(near[k : k + 2], far[k : k + 2], words[k : k + 2], sums, FACTORS)
            if 8 * turn + j + DEPTH < 8 * TURNS:
                chunks += (_chunk(weight, rows, thread, 8 * turn + j + DEPTH, INPUTS // PIECE),)
            upper += gl.where(thread % 4 == j // 2, sums[j % 2], 0.0)
            lower += gl.where(thread % 4 == j // 2, sums[2 + j % 2], 0.0)

    upper, lower = _over_threads(upper, lower)
    NARROW: gl.constexpr = out.dtype.element_ty != gl.float32
    upper, lower = upper * factors[0] * scale + biases[0], lower * factors[1] * scale + biases[1]
    upper = activate(upper, ACTIVATION, NARROW)
    stores = (thread < 32) & (thread % 4 == 0)
    if GATED:
        gl.store(out + first, upper * lower, stores & (first < OUTPUTS))
    else:
        gl.store(out + first, upper + residuals[0], stores & (first < OUTPUTS))
        gl.store(out + outputs[1], activate(lower, ACTIVATION, NARROW) + residuals[1], stores & (outputs[1] < OUTPUTS))


@gluon.jit
def _chunk(weight, rows, thread, N: gl.constexpr, PIECES: gl.constexpr):
    """A thread's two pieces of chunk N. Past a row's end it is the last piece again, whose inputs are zeros."""
    own, later = thread // 32 * 32 + thread % 4, N // 8 * thread.shape[0] + N % 8 * 4
    if (N // 8 + 1) * thread.shape[0] > PIECES:
        later = gl.minimum(later, PIECES - 1 - own)
    starts = [weight + (row.to(gl.int64) * PIECES + own) * 16 for row in rows]
    return [warp.load_once(start + later * 16, 16) for start in starts]


@gluon.jit
def _groups(scales, zeros, rows, thread, TURN: gl.constexpr, INPUTS: gl.constexpr, GROUP: gl.constexpr):
    """For both rows, the scales and zeros of two of the turn's chunks. Four lanes have them all between them."""
    both = ((), ())
    if GROUP > 0:
        COUNT: gl.constexpr = 256 // GROUP
        start = gl.minimum(TURN * thread.shape[0] // 8 + thread // 32 * 4 + thread % 4, INPUTS // 256 - 1) * COUNT
        both = ()
        for n in gl.static_range(2):
            place = rows[n].to(gl.int64) * (INPUTS // GROUP) + start
            own = (warp.load_once(scales + place, 2 * COUNT),)
            if zeros is not None:
                own += (warp.load_once(zeros + place, COUNT),)
            both += (own,)
    return both


@gluon.jit
def _of_group(words, thread, J: gl.constexpr, GROUP: gl.constexpr, BYTES: gl.constexpr):
    """The scale or the zero of this thread's piece of chunk J, in the lowest bytes."""
    START: gl.constexpr = J % 2 * 128 // GROUP * BYTES
    low = warp.from_lane(words[START // 4], J // 2)
    high = warp.from_lane(words[START // 4 + 1], J // 2) if 128 // GROUP * BYTES > 4 else low
    byte = START % 4 + thread % 4 * 32 // GROUP * BYTES
    return warp.permute(low, high, byte * 0x11 + (0x10 if BYTES == 2 else 0x80)).to(gl.int16)  # 8 spreads the sign


@gluon.jit
def _numbers(
    piece, group, scales, thread, J: gl.constexpr, ELEMENT: gl.constexpr, GROUP: gl.constexpr, DTYPE: gl.constexpr
):
    """A piece's weights, two to a word."""
    words = piece
    if ELEMENT == "int4":
        scale = _of_group(group[0], thread, J, GROUP, 2).to(scales.dtype.element_ty, bitcast=True).to(DTYPE)
        zero = _of_group(group[1], thread, J, GROUP, 1) if len(group) > 1 else thread * 0
        words = ()
        for n in gl.static_range(16):
            words += (warp.int4_pair(piece[n // 4] >> n % 4 * 4, zero, scale),)
    elif ELEMENT is not None:
        words = ()
        for n in gl.static_range(8):
            if ELEMENT == "int8":
                words += (warp.int8_pair(piece[n // 2] >> n % 2 * 8, DTYPE),)
            else:
                words += (warp.fp8_pair(piece[n // 2] >> n % 2 * 16),)
    return words


@gluon.jit
def _words(given, column, ELEMENT: gl.constexpr):
    """A piece's inputs, in the same pairs as its weights. A thread has them all, so the reductions cost nothing."""
    APART: gl.constexpr = 4 if ELEMENT == "int4" else 2 if ELEMENT == "int8" else 1
    bits = given.to(gl.uint16, bitcast=True).to(gl.int32) << column // APART % 2 * 16
    words = ()
    for n in gl.static_range(given.shape[1] // 2):
        words += (gl.reduce(gl.where(column // (2 * APART) * APART + column % APART == n, bits, 0), 1, _either),)
    return words


@gluon.jit
def _either(a, b):
    return a | b


@gluon.jit
def _normed(given, gains, INPUTS: gl.constexpr, EPSILON: gl.constexpr, DTYPE: gl.constexpr):
    """The gains are used before the sum is known, which frees their registers."""
    squares, gained = gl.zeros_like(given[0]).to(gl.float32), ()
    for turn in gl.static_range(len(given)):
        squares += given[turn].to(gl.float32) * given[turn].to(gl.float32)
        gained += (given[turn].to(gl.float32) * gains[turn],)
    factor = gl.rsqrt(gl.sum(gl.sum(squares, 1), 0) / INPUTS + EPSILON)
    return [(each * factor).to(DTYPE) for each in gained]


@gluon.jit
def _rounded(given, multipliers, ELEMENT: gl.constexpr, LARGEST: gl.constexpr, LEAST_PEAK: gl.constexpr):
    """The codes' values, and their scale."""
    peaks, wide = gl.zeros_like(given[0]).to(gl.int32), ()
    for turn in gl.static_range(len(given)):
        wide += (given[turn].to(gl.float32) * multipliers[turn],)
        peaks = gl.maximum(peaks, gl.abs(wide[turn]).to(gl.int32, bitcast=True))  # among which NaN is the greatest
    peak = gl.max(gl.max(peaks, 1), 0).to(gl.float32, bitcast=True)
    scale = gl.where(peak < LEAST_PEAK, LEAST_PEAK, peak) / LARGEST
    return [_nearest(each / scale, ELEMENT) for each in wide], scale


@gluon.jit
def _nearest(level, ELEMENT: gl.constexpr):
    return (level.to(gl.float8e4nv) if ELEMENT == "fp8" else level + 12582912.0 - 12582912.0).to(gl.float16)


@gluon.jit
def _by_turn(vector, places, INPUTS: gl.constexpr):
    return [1.0 if vector is None else gl.load(vector + each, each < INPUTS, 0.0) for each in places]


@gluon.jit
def _of_rows(vector, rows, OTHERWISE: gl.constexpr):
    return [OTHERWISE if vector is None else gl.load(vector + row).to(gl.float32) for row in rows]


@gluon.jit
def _over_threads(upper, lower):
    """The sums of each row's threads, in all of those."""
    both = gl.join(upper, lower).reshape([upper.shape[0] // 32, 8, 4, 2])
    sums = gl.sum(gl.sum(both, 2, keep_dims=True), 0, keep_dims=True)
    near, far = gl.split(gl.broadcast(sums, both)[0].reshape([upper.shape[0], 2]))
    return gl.convert_layout(near, upper.type.layout), gl.convert_layout(far, upper.type.layout)
