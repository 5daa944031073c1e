"""A tiled GEMM for linear layers. A workgroup brings both sides into shared memory, and each thread sums a square."""

from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.kahan import carry_all
from anychip.kernels.dsl.native import ACTIVATIONS
from anychip.kernels.dsl.shader import Memory, Shader
from anychip.kernels.dsl.values import Index, Value, at_most, fma
from anychip.kernels.features import FLOATS, one_of
from anychip.kernels.launch import (
    Declined,
    Launch,
    TripCount,
    is_long,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Band, Linear

FEW_ROWS = 512
_UNROLLED = 16
_SEGMENT = 512  # inputs between two carries of a long sum
_MIN_WEIGHTS = 128 * 128
_FEATURES = (FLOATS, "bias", one_of("activation", ACTIVATIONS), "residual", "transposed", "wide_result")


def _bands(site: Linear, _: Spirv) -> list[Linear]:
    if site.sizes["rows"].value or site.inputs * site.outputs < _MIN_WEIGHTS:
        return []
    return [replace(site, band=band) for band in (Band(0, FEW_ROWS), Band(FEW_ROWS))]


@register(Linear, "spirv", supports=_FEATURES, split=_bands)
def matmul(site: Linear, _: Spirv) -> Launch | Declined:
    if site.inputs * site.outputs < _MIN_WEIGHTS:
        return Declined("the matrix is too small")
    few = (site.sizes["rows"].value or (site.band and site.band.max_work) or FEW_ROWS + 1) <= FEW_ROWS
    # A thread has `side` vectors each way. They lie apart, so that neighbouring threads read neighbouring memory.
    down, across, side, depth = (8, 8, 1, 32) if few else (16, 8, 2, 16)
    height, width, whole = 4 * down * side, 4 * across * side, site.outputs % 4 == 0
    f, long = Shader(site.sizes, down * across), is_long(site.inputs, site.dtype)
    x = f.buffer("x", site.dtype, site.inputs % 4 == 0)
    weight = f.buffer("weight", site.dtype, whole if site.transposed else site.inputs % 4 == 0)
    bias, residual = (
        f.buffer(name, site.dtype, whole) if getattr(site, name) else None for name in ("bias", "residual")
    )
    out = f.buffer("out", "f32" if site.wide_result else site.dtype, whole)
    rows, columns = f.value(f.size("rows")), ceil_div(site.outputs, width)
    left_side, right_side = _Stage(f, height, depth), _Stage(f, width, depth)

    with f.workgroup(ceil_div(rows, height) * columns) as tile:
        top, left, ty, tx = tile // columns * height, tile % columns * width, f.thread // across, f.thread % across

        def fetch(first: Index) -> list[Value]:
            inputs = left_side.fetch(x, top, rows, first, site.inputs)
            return inputs + right_side.fetch(weight, left, site.outputs, first, site.inputs, site.transposed)

        def multiply(first: Value, state: list[Value]) -> list[Value]:
            """`state` is the inputs from `first` on, and then the sums."""
            left_side.put(state[:4])
            right_side.put(state[4:8])
            f.barrier()
            coming, sums = fetch(first + depth), state[8:]  # they arrive while these are multiplied
            for steps in f.range(0, depth, _UNROLLED, sums):
                for step in (steps + n for n in range(_UNROLLED)):
                    factors = [part for n in range(side) for part in f.parts(left_side.read(step, ty + n * down))]
                    vectors = [right_side.read(step, tx + n * across) for n in range(side)]
                    sums[:] = [fma(factors[n // side], vectors[n % side], total) for n, total in enumerate(sums)]
            f.barrier()
            return coming + sums

        cells = 4 * side * side
        state = fetch(0) + [f.splat(0.0)] * (cells * (1 + long))
        if long:  # the sums' high parts come before their low ones
            for start in f.range(0, site.inputs, _SEGMENT, state):
                lows = state[:8] + state[-cells:]
                for first in f.range(start, at_most(start + _SEGMENT, site.inputs), depth, lows):
                    lows[:] = multiply(first, lows)
                state[:] = lows[:8] + carry_all(state[8:-cells], lows[8:])
        else:
            for first in f.range(0, site.inputs, depth, state):
                state[:] = multiply(first, state)

        for n, total in enumerate(state[8 : 8 + cells]):
            row = top + (ty + n // side // 4 * down) * 4 + n // side % 4
            column = left + (tx + n % side * across) * 4
            with f.when(row < rows):
                total = total + bias.four(0, column, site.outputs) if bias else total
                total = ACTIVATIONS[site.activation](total) if site.activation else total
                total = total + residual.four(row * site.outputs, column, site.outputs) if residual else total
                out.put_four(row * site.outputs, column, site.outputs, total)

    segments = ceil_div(site.inputs, _SEGMENT) if long else 0
    turns = TripCount((ceil_div(site.inputs, depth) + 1 + segments) * (depth // _UNROLLED + 2) + segments)
    return f.finish("matmul", f"{height}x{width}x{depth}", lambda n: ceil_div(n["rows"], height) * columns, turns)


class _Stage:
    """`depth` inputs of `count` rows, with four rows to a vector. A thread brings a square of 16."""

    def __init__(self, f: Shader, count: int, depth: int):
        self._f, self._line = f, count // 4 + 1  # the spare vector spreads the writes over the banks
        self._memory, self._bringers = f.shared(depth * self._line), count * depth // 16
        self._vector, self._step = f.thread % self._bringers // (depth // 4), f.thread % (depth // 4) * 4

    def fetch(
        self, source: Memory, top: Value, rows: Index, first: Index, inputs: int, turned: bool = False
    ) -> list[Value]:
        """Load a thread's square. A `turned` source has a row for each input."""
        f, row, depth = self._f, top + self._vector * 4, self._step + first
        if not turned:
            return f.transposed([source.four(at_most(row + n, rows - 1) * inputs, depth, inputs) for n in range(4)])
        assert isinstance(rows, int)
        square = [source.four(at_most(depth + n, inputs - 1) * rows, row, rows) for n in range(4)]
        return [f.or_zeros(depth + n < inputs, line) for n, line in enumerate(square)]

    def put(self, square: list[Value]) -> None:
        with self._f.when(self._f.thread < self._bringers):
            for n, line in enumerate(square):
                self._memory.store((self._step + n) * self._line + self._vector, line)

    def read(self, step: Value, vector: Value) -> Value:
        return self._memory.load(step * self._line + vector)
