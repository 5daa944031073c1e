"""A GEMM for any device. A workgroup brings both sides into shared memory, and each thread sums a square."""

from anychip.core.sizes import ceil_div
from anychip.kernels.dsl.kahan import carry_all
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Index, Value, at_most, fma
from anychip.kernels.launch import Launch, TripCount, is_long
from anychip.kernels.spirv.products import Product, Side, SizesOf, tile_of

_UNROLLED = 16
_SEGMENT = 512  # inputs between two carries of a long sum


def tiled_gemm(product: Product, few: bool) -> Launch:
    """With `few` results, the tiles are small."""
    # A thread has `side` vectors each way. They lie apart, so that neighbouring threads read neighbouring memory.
    down, across, side, depth = (8, 8, 1, 32) if few else (16, 8, 2, 16)
    height, width, cells = 4 * down * side, 4 * across * side, 4 * side * side
    f, long = Shader(product.sizes, down * across), is_long(product.depth, product.dtype)
    *sides, finish = product.bind(f, 4)
    sizes, inputs = SizesOf(f), f.size("depth") if product.depth is None else product.depth
    rows, tall, wide = (
        product.rows(sizes),
        ceil_div(product.rows(sizes), height),
        ceil_div(product.columns(sizes), width),
    )

    with tile_of(f, sides[0], product.batch(sizes), tall * wide) as tile:
        item, top, left = tile // wide // tall, tile // wide % tall * height, tile % wide * width
        stages = _Stage(f, sides[0], item, top, height, depth), _Stage(f, sides[1], item, left, width, depth)
        ty, tx = f.thread // across, f.thread % across

        def fetch(first: Index) -> list[Value]:
            return f.prefetch(lambda: [stage.square(first) for stage in stages])

        def multiply(start: Index, stop: Index, carried: list[Value]) -> None:
            """`carried` is the sums, and then the items from `start` on."""
            for first in f.range(start, stop, depth, carried):
                with f.prefetched(carried[cells:]):
                    for stage in stages:
                        stage.put(stage.square(first))
                f.barrier()
                coming, sums = fetch(first + depth), carried[:cells]  # they arrive while these are multiplied
                for steps in f.range(0, depth, _UNROLLED, sums):
                    for step in (steps + n for n in range(_UNROLLED)):
                        factors = [part for n in range(side) for part in f.parts(stages[0].read(step, ty + n * down))]
                        vectors = [stages[1].read(step, tx + n * across) for n in range(side)]
                        sums[:] = [fma(factors[n // side], vectors[n % side], total) for n, total in enumerate(sums)]
                f.barrier()
                carried[:] = sums + coming

        state = [f.splat(0.0)] * (cells * (1 + long)) + fetch(0)
        if long:  # the sums' high parts come before their low ones
            for start in f.range(0, inputs, _SEGMENT, state):
                multiply(start, at_most(start + _SEGMENT, inputs), lows := state[cells:])
                state[:] = carry_all(state[:cells], lows[:cells]) + lows[cells:]
        else:
            multiply(0, inputs, state)

        for n, total in enumerate(state[:cells]):
            row = top + (ty + n // side // 4 * down) * 4 + n // side % 4
            with f.when(row < rows):
                finish(item, row, left + (tx + n % side * across) * 4, [total])

    by_block = depth // _UNROLLED + 2
    by_segment = (_SEGMENT // depth + 1) * by_block + 1
    if product.depth is None:
        turns = TripCount(by_segment, "depth", by_segment, _SEGMENT)
    else:
        segments = ceil_div(product.depth, _SEGMENT) if long else 0
        turns = TripCount((ceil_div(product.depth, depth) + 1 + segments) * by_block + segments)
    return f.finish(
        product.name,
        f"{height}x{width}x{depth}",
        lambda n: product.batch(n) * ceil_div(product.rows(n), height) * ceil_div(product.columns(n), width),
        turns,
    )


class _Stage:
    """`depth` inputs of `count` lines, with four lines to a vector. A thread brings a square of 16."""

    def __init__(self, f: Shader, side: Side, item: Value, top: Value, count: int, depth: int):
        self._f, self._turned, self._line = f, side.turned, count // 4 + 1  # the spare vector spreads out the writes
        self._memory, self._bringers = f.shared(depth * self._line), count * depth // 16
        self._vector, self._step = f.thread % self._bringers // (depth // 4), f.thread % (depth // 4) * 4
        self._lines = [side.line(item, top + self._vector * 4 + n) for n in range(1 if side.turned else 4)]

    def square(self, first: Index) -> list[Value]:
        """A thread's square, with a vector for each depth."""
        depth = self._step + first
        if self._turned:
            return [self._lines[0](depth + n).fours()[0] for n in range(4)]
        return self._f.transposed([line(depth).fours()[0] for line in self._lines])

    def put(self, square: list[Value]) -> None:
        with self._f.when(self._f.thread < self._bringers):
            for n, line in enumerate(square):
                self._memory.store((self._step + n) * self._line + self._vector, line)

    def read(self, step: Value, vector: Value) -> Value:
        return self._memory.load(step * self._line + vector)
