"""Flash attention on cooperative matrices. Each subgroup has one row of matrices' queries.

Vulkan does not say which thread holds which element of a matrix. So scores pass through the subgroup's own part of
shared memory, where a few threads share each query. Their weights, and a matrix of decays, go back the same way.
"""

import functools
import math
from collections.abc import Callable
from functools import partial

from anychip.core.sizes import round_up
from anychip.core.target import Spirv
from anychip.kernels.dsl.matrices import Matrices, kernel_name
from anychip.kernels.dsl.native import exp
from anychip.kernels.dsl.shader_memory import Memory, packed
from anychip.kernels.dsl.values import Index, Value, at_least, at_most
from anychip.kernels.sites import Attention
from anychip.kernels.spirv.cooperative_gemm import RUN
from anychip.kernels.spirv.heads import Head, Walk, shift_for

_SUBGROUPS = 4
_WIDE = 64  # the queries of a wider head come in pieces of this width


def cooperative_walk(site: Attention, family: Spirv) -> Walk:
    side, threads = family.tile, _SUBGROUPS * family.subgroup
    keys = side * (4 if max(site.head_size, site.value_size) <= 4 * side else 2)
    config, attend = f"{_SUBGROUPS * side}x{keys} in matrices of {side}", partial(_attend, side, keys)
    return Walk(
        kernel_name("attention", site.dtype), config, threads, family.subgroup, RUN, _SUBGROUPS * side, keys, 1, attend
    )


class _Stage:
    """Rows of queries, keys or values in shared memory, with zeros after their last column."""

    def __init__(self, head: Head, memory: Memory, name: str, rows: int, width: int):
        self._head, self._memory, self._name, self._rows = head, memory, name, rows
        self._runs, self.stride = width // RUN, width // RUN + 1

    def fetch(self, top: Index, left: int = 0) -> Callable[[], None]:
        """Load a thread's runs. The function puts them into shared memory."""
        head, name, total, loaded = self._head, self._name, self._rows * self._runs, []
        f, site, count = head.f, head.site, head.queries if name == "q" else head.keys
        columns = site.value_size if name == "v" else site.head_size
        for number in (f.thread + n for n in range(0, total, f.threads)):
            row, run = number // self._runs, number % self._runs
            start = head.start(name, at_most(row + top, count - 1))
            loaded.append(
                (number, row * self.stride + run, head.buffers[name].run(start, run * RUN + left, columns, RUN))
            )

        def put() -> None:
            for number, place, elements in loaded:
                with f.when(total % f.threads == 0 or number < total):
                    self._memory.store(place, elements.words(f, site.dtype))

        return put


def _attend(side: int, block: int, head: Head, top: Value) -> None:
    f, site, matrices = head.f, head.site, Matrices(head.f, side)
    depth, width, height = round_up(site.head_size, side), round_up(site.value_size, side), _SUBGROUPS * side
    piece, team, step = min(depth, _WIDE), f.subgroup // side, side // RUN
    scores_stride, weights_stride, tile_stride = block // 4 + 1, block // RUN + 1, side // 4 + 1
    staged = max(block * (max(depth, width) // RUN + 1), height * (piece // RUN + 1))
    private = side * max(scores_stride, weights_stride + tile_stride)
    memory = f.shared(staged + _SUBGROUPS * private, element="i32")
    q_stage, k_stage = _Stage(head, memory, "q", height, piece), _Stage(head, memory, "k", block, depth)
    v_stage = _Stage(head, memory, "v", block, width)
    subgroup, line, part = f.thread // f.subgroup, f.thread % f.subgroup // team, f.thread % team
    own, query, count = subgroup * private + staged, top + subgroup * side + line, block // team
    tile = own + side * weights_stride
    my_tile = [tile + line * tile_stride + part * (side // team // 4) + n for n in range(side // team // 4)]

    queries = []
    for left in range(0, depth, piece):
        q_stage.fetch(top, left)()
        f.barrier()
        places = (subgroup * (side * q_stage.stride) + n * step for n in range(min(piece, depth - left) // side))
        queries += [matrices.load("AOp", memory, place, q_stage.stride) for place in places]
        f.barrier()

    def product(lefts: list[Value], place: Callable[[int], int], stride: int, by_column: bool) -> Value:
        total = matrices.zeros()
        for n, a in enumerate(lefts):
            total = matrices.multiply_add(a, matrices.load("BOp", memory, place(n), stride, by_column), total)
        return total

    begin, end = head.visible_keys(top, height)
    with f.when(end > begin):
        k_stage.fetch(begin)()
    state = [f.scalar(-math.inf), f.scalar(0.0), *[matrices.zeros()] * (width // side)]  # the peak, and the sums
    for first in f.range(begin, end, block, state):
        f.barrier()
        put_values = v_stage.fetch(first)
        for m in range(block // side):
            dots = product(queries, lambda n, m=m: m * side * k_stage.stride + n * step, k_stage.stride, True)  # type: ignore[misc]
            matrices.store(dots, memory, own + m * side // 4, scores_stride)
        f.barrier()
        put_values()
        put_keys, mine = k_stage.fetch(first + block), own + line * scores_stride + part * (count // 4)
        found = [dot for n in range(count // 4) for dot in f.parts(memory.load(mine + n).cast("bitcast", "f32"))]
        scores = [head.score(dot, query, first + part * count + n) for n, dot in enumerate(found)]
        peak = f.fold(functools.reduce(at_least, scores, state[0]), at_least, team)
        shift = shift_for(peak)
        decay, fours = exp(state[0] - shift), [exp(f.vector(scores[n : n + 4]) - shift) for n in range(0, count, 4)]
        f.barrier()
        for n in range(count // RUN):
            place = own + line * weights_stride + part * (count // RUN) + n
            memory.store(place, packed(f, fours[2 * n : 2 * n + 2], site.dtype))
        for place in my_tile:
            memory.store(place, f.vector([decay.cast("bitcast", "i32")] * 4))
        f.barrier()
        weights = [matrices.load("AOp", memory, own + n * step, weights_stride) for n in range(block // side)]
        decays = matrices.load("COp", memory, tile, tile_stride)
        for m, sums in enumerate(state[2:]):  # matrix units round a long chain of sums worse than an addition does
            new = product(weights, lambda n, m=m: n * side * v_stage.stride + m * step, v_stage.stride, False)  # type: ignore[misc]
            state[2 + m] = matrices.each("addf", matrices.each("mulf", sums, decays), new)
        state[:2] = (
            peak,
            state[1] * decay + functools.reduce(Value.__add__, f.parts(functools.reduce(Value.__add__, fours))),
        )
        f.barrier()
        put_keys()

    divisor = head.divisor(f.fold(state[1], Value.__add__, team))
    for m, sums in enumerate(state[2:]):
        f.barrier()
        matrices.store(sums, memory, tile, tile_stride)
        f.barrier()
        with f.when(query < head.queries):
            fours = [memory.load(place).cast("bitcast", "f32") / divisor for place in my_tile]
            head.buffers["out"].put(head.start("out", query), part * (side // team) + m * side, site.value_size, fours)
