"""Flash attention on cooperative matrices. Each subgroup has one row of matrices' queries.

Vulkan does not say which thread holds which element of a matrix. So scores pass through the subgroup's own part of
shared memory, where a few threads share each query. Their weights, and a matrix of decays, go back the same way.
"""

import functools
import math
from functools import partial

from anychip.core.sizes import round_up
from anychip.core.target import Spirv
from anychip.kernels.dsl.matrices import Matrices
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
    keys = 2 * side  # twice as many took twice as long on an H100
    config, attend = f"{_SUBGROUPS * side}x{keys} in matrices of {side}", partial(_attend, side, keys)
    return Walk(config, threads, family.subgroup, RUN, _SUBGROUPS * side, keys, 1, attend)


class _Stage:
    """Rows of queries, keys or values in shared memory, with zeros after their last row and column."""

    def __init__(self, head: Head, memory: Memory, name: str, rows: int, width: int):
        self._head, self._memory, self._name, self._rows = head, memory, name, rows
        self._runs, self.stride = width // RUN, width // RUN + 1

    def _numbers(self) -> list[Value]:
        return [self._head.f.thread + n for n in range(0, self._rows * self._runs, self._head.f.threads)]

    def read(self, top: Index, left: int = 0) -> list[Value]:
        """A thread's runs, from that row and that column on."""
        head, name, site, found = self._head, self._name, self._head.site, []
        count, columns = head.queries if name == "q" else head.keys, head.columns if name == "v" else site.head_size
        for number in self._numbers():
            row = number // self._runs + top
            start, column = head.start(name, at_most(row, count - 1)), number % self._runs * RUN + left
            found.append(head.source(name).run(start, column, columns, RUN, row < count).words(head.f, site.dtype))
        return found

    def put(self, runs: list[Value]) -> None:
        f, total = self._head.f, self._rows * self._runs
        for number, words in zip(self._numbers(), runs, strict=True):
            with f.when(total % f.threads == 0 or number < total):
                self._memory.store(number // self._runs * self.stride + number % self._runs, words)


def _attend(side: int, block: int, head: Head, top: Value) -> None:
    f, site, matrices = head.f, head.site, Matrices(head.f, side, head.site.dtype)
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

    def read(first: Index) -> tuple[list[Value], list[Value]]:
        return k_stage.read(first), v_stage.read(first)

    def product(lefts: list[Value], start: int, apart: int, stride: int, by_column: bool) -> Value:
        total = matrices.zeros()
        for n, a in enumerate(lefts):
            total = matrices.multiply_add(a, matrices.load("BOp", memory, start + n * apart, stride, by_column), total)
        return total

    (begin, end), queries, last = head.visible_keys(top, height), [], 2 + width // side
    # The peak, the weights' sum, the matrices of results, and from `last` on the next keys and values.
    state = [f.scalar(-math.inf), f.scalar(0.0), *[matrices.zeros()] * (last - 2), *f.prefetch(partial(read, begin))]
    for left in range(0, depth, piece):
        q_stage.put(q_stage.read(top, left))
        f.barrier()
        places = (subgroup * (side * q_stage.stride) + n * step for n in range(min(piece, depth - left) // side))
        queries += [matrices.load("AOp", memory, place, q_stage.stride) for place in places]
        f.barrier()

    for first in f.range(begin, end, block, state):
        with f.prefetched(state[last:]):
            keys, values = read(first)
        k_stage.put(keys)
        f.barrier()
        for m in range(block // side):
            dots = product(queries, m * side * k_stage.stride, step, k_stage.stride, True)
            matrices.store(dots, memory, own + m * side // 4, scores_stride)
        f.barrier()
        v_stage.put(values)
        state[last:], mine = f.prefetch(partial(read, first + block)), own + line * scores_stride + part * (count // 4)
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
        for m, sums in enumerate(state[2:last]):  # matrix units round a long chain of sums worse than additions do
            new = product(weights, m * step, side * v_stage.stride, v_stage.stride, False)
            state[2 + m] = matrices.each("addf", matrices.each("mulf", sums, decays), new)
        state[:2] = (
            peak,
            state[1] * decay + functools.reduce(Value.__add__, f.parts(functools.reduce(Value.__add__, fours))),
        )
        f.barrier()

    divisor = head.divisor(f.fold(state[1], Value.__add__, team), state[0])
    for m, sums in enumerate(state[2:last]):
        f.barrier()
        matrices.store(sums, memory, tile, tile_stride)
        f.barrier()
        with f.when(query < head.queries):
            fours = [memory.load(place).cast("bitcast", "f32") / divisor for place in my_tile]
            head.buffers["out"].put(head.start("out", query), part * (side // team) + m * side, head.columns, fours)
