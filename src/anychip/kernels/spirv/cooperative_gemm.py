"""A GEMM on cooperative matrices. A workgroup brings both sides into shared memory, and each subgroup sums a block."""

from collections.abc import Callable
from typing import NamedTuple

from anychip.core.sizes import ceil_div
from anychip.core.target import Spirv
from anychip.kernels.dsl.matrices import Matrices, kernel_name
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Index, Value
from anychip.kernels.launch import Launch, TripCount
from anychip.kernels.spirv.products import Product, Side, SizesOf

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
    sizes, matrices = SizesOf(f), Matrices(f, side)
    rows = product.rows(sizes)
    tiles_down, tiles_across = ceil_div(rows, height), ceil_div(product.columns(sizes), width)
    left_size, right_size = _Stage.items(sides[0], height, depth), _Stage.items(sides[1], width, depth)
    stride = wide * side // 4 + 1  # of the sums, which pass through the same memory a row of matrices at a time
    memory = f.shared(max(left_size + right_size, tiling.down * tiling.across * side * stride), element="i32")
    subgroup, lane = f.thread // family.subgroup, f.thread % family.subgroup
    y, x = subgroup // tiling.across * (tall * side), subgroup % tiling.across * (wide * side)

    with f.workgroup(product.batch(sizes) * tiles_down * tiles_across) as tile:
        item, top, left = (
            tile // tiles_across // tiles_down,
            tile // tiles_across % tiles_down * height,
            tile % tiles_across * width,
        )
        stages = (
            _Stage(f, memory, 0, sides[0], item, top, height, depth, product.dtype),
            _Stage(f, memory, left_size, sides[1], item, left, width, depth, product.dtype),
        )

        def multiply(sums: list[Value]) -> None:
            for step in range(0, depth, side):
                a = [matrices.load("AOp", *stages[0].at(y + n * side, step), sides[0].turned) for n in range(tall)]
                for m in range(wide):
                    b = matrices.load("BOp", *stages[1].at(x + m * side, step), not sides[1].turned)
                    for n in range(tall):
                        sums[n * wide + m] = matrices.multiply_add(a[n], b, sums[n * wide + m])

        for put in [stage.fetch(0) for stage in stages]:
            put()
        sums = [matrices.zeros()] * (tall * wide)
        for first in f.range(depth, product.depth, depth, sums):
            f.barrier()
            coming = [stage.fetch(first) for stage in stages]  # they arrive while the last ones are multiplied
            multiply(sums)
            f.barrier()
            for put in coming:
                put()
        f.barrier()
        multiply(sums)

        own, runs = subgroup * (side * stride), wide * side // RUN
        for n in range(tall):
            f.barrier()
            for m in range(wide):
                matrices.store(sums[n * wide + m], memory, own + m * side // 4, stride)
            f.barrier()
            for number in f.range(lane, side * runs, family.subgroup):
                line, run = number // runs, number % runs
                with f.when((row := top + y + n * side + line) < rows):
                    fours = [
                        memory.load(own + line * stride + 2 * run + half).cast("bitcast", "f32") for half in (0, 1)
                    ]
                    finish(item, row, left + x + run * RUN, fours)

    return f.finish(
        kernel_name(product.name, product.dtype),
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

    def fetch(self, first: Index) -> Callable[[], None]:
        """Load a thread's runs. The function puts them into shared memory."""
        f, runs = self._f, [line(step + first) for line, step, _, _ in self._own]

        def put() -> None:
            for run, (_, _, number, place) in zip(runs, self._own, strict=True):
                with f.when(self._total % f.threads == 0 or number < self._total):
                    self._memory.store(place, run.words(f, self._dtype))

        return put

    def at(self, line: Value, step: int) -> tuple[Memory, Value, int]:
        """Where the matrix is that starts at this line and depth."""
        place = line // RUN + step * self._stride if self._turned else line * self._stride + step // RUN
        return self._memory, place + self._start, self._stride
