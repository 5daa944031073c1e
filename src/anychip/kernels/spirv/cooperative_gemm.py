"""A GEMM on cooperative matrices. A workgroup brings both sides into shared memory, and each subgroup sums a block."""

from functools import partial
from typing import NamedTuple

from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.matrices import Matrices
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Index, Value
from anychip.kernels.launch import Launch, TripCount
from anychip.kernels.spirv.products import Product, Side, SizesOf, tile_of

RUN = 8  # 16-bit floats in an item of shared memory


class Tiling(NamedTuple):
    """The matrices of a workgroup's tile along each axis, and how its subgroups share them."""

    height: int
    width: int
    depth: int
    down: int = 2
    across: int = 2


def cooperative_gemm(product: Product, family: Spirv, tiling: Tiling) -> Launch:
    assert product.depth is not None
    side, f = family.tile, Shader(product.sizes, tiling.down * tiling.across * family.subgroup, family.subgroup)
    height, width, depth = (count * side for count in tiling[:3])
    tall, wide = tiling.height // tiling.down, tiling.width // tiling.across  # a subgroup's matrices
    *sides, finish = product.bind(f, RUN)
    sizes, matrices = SizesOf(f), Matrices(f, side, product.dtype)
    rows = product.rows(sizes)
    tiles_down, tiles_across = ceil_div(rows, height), ceil_div(product.columns(sizes), width)
    left_size, right_size = _Stage.items(sides[0], height, depth), _Stage.items(sides[1], width, depth)
    stride = wide * side // 4 + 1  # of the sums, which pass through the same memory a row of matrices at a time
    memory = f.shared(max(left_size + right_size, tiling.down * tiling.across * side * stride), element="i32")
    subgroup, lane = f.thread // family.subgroup, f.thread % family.subgroup
    y, x = subgroup // tiling.across * (tall * side), subgroup % tiling.across * (wide * side)

    with tile_of(f, sides[0], product.batch(sizes), tiles_down * tiles_across) as tile:
        item, top, left = (
            tile // tiles_across // tiles_down,
            tile // tiles_across % tiles_down * height,
            tile % tiles_across * width,
        )
        stages = (
            _Stage(f, memory, 0, sides[0], item, top, height, depth, product.dtype),
            _Stage(f, memory, left_size, sides[1], item, left, width, depth, product.dtype),
        )

        def read(first: Index) -> list[Value]:
            return [words for stage in stages for words in stage.read(first)]

        count = tall * wide
        state = [matrices.zeros()] * count + f.prefetch(partial(read, 0))
        for first in f.range(0, product.depth, depth, state):
            with f.prefetched(state[count:]):
                for stage in stages:
                    stage.put(stage.read(first))
            state[count:] = f.prefetch(partial(read, first + depth))  # they arrive while these are multiplied
            f.barrier()
            for step in range(0, depth, side):
                a = [matrices.load("AOp", *stages[0].at(y + n * side, step), sides[0].turned) for n in range(tall)]
                for m in range(wide):
                    b = matrices.load("BOp", *stages[1].at(x + m * side, step), not sides[1].turned)
                    for n in range(tall):
                        state[n * wide + m] = matrices.multiply_add(a[n], b, state[n * wide + m])
            f.barrier()

        own, runs = subgroup * (side * stride), wide * side // RUN
        for n in range(tall):
            f.barrier()
            for m in range(wide):
                matrices.store(state[n * wide + m], memory, own + m * side // 4, stride)
            f.barrier()
            for number in f.range(lane, side * runs, family.subgroup):
                line, run = number // runs, number % runs
                with f.when((row := top + y + n * side + line) < rows):
                    fours = [
                        memory.load(own + line * stride + 2 * run + half).cast("bitcast", "f32") for half in (0, 1)
                    ]
                    finish(item, row, left + x + run * RUN, fours)

    return f.finish(
        product.name,
        f"{height}x{width}x{depth} in matrices of {side}",
        lambda n: product.batch(n) * ceil_div(product.rows(n), height) * ceil_div(product.columns(n), width),
        TripCount(ceil_div(product.depth, depth) + 1 + tall * (side * runs // family.subgroup + 2)),
    )


class _Stage:
    """`depth` inputs of `count` lines, from `start` on in shared memory, in the order that the side has them."""

    def __init__(
        self,
        f: Shader,
        memory: Memory,
        start: int,
        side: Side,
        item: Value,
        top: Value,
        count: int,
        depth: int,
        dtype: str,
    ):
        self._f, self._memory, self._start, self._turned, self._dtype = f, memory, start, side.turned, dtype
        runs, self._total = (count if side.turned else depth) // RUN, count * depth // RUN
        self._stride, self._own = runs + 1, []  # the spare item spreads a matrix's rows over the banks
        for number in (f.thread + n for n in range(0, self._total, f.threads)):
            outer, inner = number // runs, number % runs
            line, step = (inner * RUN, outer) if side.turned else (outer, inner * RUN)
            self._own.append((side.line(item, top + line), step, number, outer * self._stride + inner + start))

    @staticmethod
    def items(side: Side, count: int, depth: int) -> int:
        return depth * (count // RUN + 1) if side.turned else count * (depth // RUN + 1)

    def read(self, first: Index) -> list[Value]:
        """A thread's runs from that depth on."""
        return [line(step + first).words(self._f, self._dtype) for line, step, _, _ in self._own]

    def put(self, runs: list[Value]) -> None:
        for words, (_, _, number, place) in zip(runs, self._own, strict=True):
            with self._f.when(self._total % self._f.threads == 0 or number < self._total):
                self._memory.store(place, words)

    def at(self, line: Value, step: int) -> tuple[Memory, Value, int]:
        """Where the matrix is that starts at this line and depth."""
        place = line // RUN + step * self._stride if self._turned else line * self._stride + step // RUN
        return self._memory, place + self._start, self._stride
