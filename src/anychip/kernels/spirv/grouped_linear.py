"""The products of a mixture of experts: a GEMV for few rows, and a sort and a batch of GEMMs for more.

Each item of that batch is a tile of one expert's pairs. An expert's tiles start at the number
`earlier pairs // height + expert`, which leaves room for its last, partial tile.
"""

import math

from anychip.core.records import replace
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Memory
from anychip.kernels.dsl.values import Value, at_least, at_most, where
from anychip.kernels.features import FLOATS, PACKINGS
from anychip.kernels.launch import Launch, TripCount
from anychip.kernels.registry import register
from anychip.kernels.sites import Band, ExpertSort, GroupedLinear, few_rows, max_rows
from anychip.kernels.spirv import gemv
from anychip.kernels.spirv.codes import PackedMatrix
from anychip.kernels.spirv.gemm import bands, gemm
from anychip.kernels.spirv.products import Finish, Line, Product, Side, dense

_THREADS = 128


def _expert(chosen: Memory, pair: Value, experts: int) -> Value:
    return at_most(at_least(chosen.load(pair), 0), experts - 1).cast("index_cast", "index")


@register(ExpertSort, "spirv", supports=["dtype=i32"], split=lambda site, _: [replace(site, band=Band(few_rows(site)))])
def expert_sort(site: ExpertSort, _: Spirv) -> Launch:
    """A workgroup lists one expert's pairs, and a thread those among a run of all. It notes where the list ends."""
    f = Shader(site.sizes, _THREADS)
    chosen, order, ends = (f.buffer(name, "i32") for name in ("chosen", "order", "ends"))
    earlier, own = (f.shared(_THREADS, False, "i32") for _ in range(2))
    pairs = f.value(f.size("rows")) * site.slots
    first = f.thread * (each := ceil_div(pairs, _THREADS))
    end = at_most(first + each, pairs)

    with f.workgroup(site.experts) as expert:
        counts = [f.value(0)] * 2
        for pair in f.range(first, end, carry=counts):
            its = _expert(chosen, pair, site.experts)
            counts[:] = (
                where(is_so, n + 1, n) for is_so, n in zip((its < expert, its.equals(expert)), counts, strict=True)
            )
        for memory, count in zip((earlier, own), counts, strict=True):
            memory.store(f.thread, count.cast("index_cast", "i32"))
        f.barrier()
        place = [f.value(0)]
        for other in f.range(0, _THREADS, carry=place):
            place[0] += earlier.index(other) + where(other < f.thread, own.index(other), 0)
        for pair in f.range(first, end, carry=place):
            with f.when(is_own := _expert(chosen, pair, site.experts).equals(expert)):
                order.store(place[0], pair.cast("index_cast", "i32"))
            place[0] = where(is_own, place[0] + 1, place[0])
        with f.when(f.thread.equals(_THREADS - 1)):
            ends.store(expert, place[0].cast("index_cast", "i32"))

    known, fixed = site.sizes["rows"].value, _THREADS + 2 * site.slots + 6
    steps = (
        TripCount(fixed + 2 * site.slots * known // _THREADS)
        if known
        else TripCount(fixed, "rows", 2 * site.slots, _THREADS)
    )
    return f.finish(
        "expert_sort", "a workgroup for each expert", lambda _: site.experts, steps, lambda _: 4 * site.experts
    )


def _bands(site: GroupedLinear, _: Spirv) -> list[GroupedLinear]:
    return [] if site.sizes["rows"].value else [replace(site, band=band) for band in bands([few_rows(site)])]


@register(GroupedLinear, "spirv", supports=[FLOATS, "by_slot", "bias", *PACKINGS], split=_bands)
def grouped_linear(site: GroupedLinear, family: Spirv) -> Launch:
    if max_rows(site) <= few_rows(site):
        return _gemv(site, family)
    return gemm(_product(site, 64 if family.tile and site.dtype != "f32" else 32), family, None)


class _Results:
    """The last buffers. Runs start at multiples of `alignment`."""

    def __init__(self, f: Shader, site: GroupedLinear, alignment: int):
        self._outputs, alignment = site.outputs, math.gcd(site.outputs, alignment)
        self._bias = f.buffer("bias", site.dtype, alignment) if site.bias else None
        self._out = f.buffer("out", site.dtype, alignment)

    def put(self, pair: Value, expert: Value, column: Value, sums: list[Value]) -> None:
        if self._bias:
            terms = self._bias.run(expert * self._outputs, column, self._outputs, 4 * len(sums)).fours()
            sums = list(map(Value.__add__, sums, terms))
        self._out.put(pair * self._outputs, column, self._outputs, sums)


def _row(site: GroupedLinear, pair: Value) -> Value:
    return pair if site.by_slot else pair // site.slots


def _gemv(site: GroupedLinear, family: Spirv) -> Launch:
    """A team of threads computes four outputs of one pair."""
    f = Shader(site.sizes, _THREADS, family.subgroup)
    chunks, dots = gemv.products(f, site.stacked())
    team = min(power_of_two(chunks), 32)
    chosen, results, groups = (
        f.buffer("chosen", "i32"),
        _Results(f, site, 4),
        ceil_div(site.outputs, 4 * _THREADS // team),
    )

    with f.workgroup(f.size("rows") * site.slots * groups) as group:
        pair, column = group // groups, (group % groups * (_THREADS // team) + f.thread // team) * 4
        expert, sums = _expert(chosen, pair, site.experts), [f.splat(0.0)]
        lines = [expert * site.outputs + at_most(column + n, site.outputs - 1) for n in range(4)]
        for chunk in f.range(f.thread % team, chunks, team, sums):
            sums[0] += f.vector(dots([_row(site, pair)], lines, chunk)[0])
        total = f.fold(sums[0], Value.__add__, team)
        with f.when((f.thread % team).equals(0)):
            results.put(pair, expert, column, [total])
    return f.finish(
        "grouped_gemv", f"{team} threads to 1x4", lambda n: n["rows"] * site.slots * groups, chunks // team + 2
    )


class _Tiles:
    """The sorted pairs, in tiles of `height`."""

    def __init__(self, f: Shader, experts: int, height: int):
        self._f, self._experts, self._height = f, experts, height
        self._order, self._ends = f.buffer("order", "i32"), f.buffer("groups", "i32")

    def find(self, tile: Value) -> Value:
        """Bisect for the tile's expert. Gives whether the tile has any pairs."""
        expert, first = self._f.value(0), self._f.value(0)
        for bit in reversed(range((self._experts - 1).bit_length())):
            end = self._ends.index(at_most(later := expert + (1 << bit), self._experts) - 1)
            begun = (later < self._experts) & (end // self._height + later < tile + 1)
            expert, first = where(begun, later, expert), where(begun, end, first)
        self.expert, self._end = expert, self._ends.index(expert)
        self._top = first + (tile - first // self._height - expert) * self._height
        return self.has(self._f.value(0))

    def has(self, row: Value) -> Value:
        return self._top + row < self._end

    def pair(self, row: Value) -> Value:
        return self._order.index(at_most(self._top + row, self._end - 1))


def _product(site: GroupedLinear, height: int) -> Product:
    inputs, outputs = site.inputs, site.outputs

    def bind(f: Shader, width: int) -> tuple[Side, Side, Finish]:
        x = f.buffer("x", site.dtype, math.gcd(inputs, width))
        if packed := site.packing and PackedMatrix(f, site.packing, inputs):
            matrices = packed.side(outputs, width, site.dtype)
        else:
            weight = f.buffer("weight", site.dtype, math.gcd(inputs, width))
            matrices = dense(weight, lambda expert: expert * (outputs * inputs), inputs, outputs, inputs, width)
        tiles, results = _Tiles(f, site.experts, height), _Results(f, site, width)

        def line(_: Value, number: Value) -> Line:
            start = _row(site, tiles.pair(number)) * inputs
            return lambda first: x.run(start, first, inputs, width)

        def finish(_: Value, row: Value, column: Value, sums: list[Value]) -> None:
            with f.when(tiles.has(row)):
                sums = packed.scaled(tiles.expert * outputs, column, outputs, sums) if packed else sums
                results.put(tiles.pair(row), tiles.expert, column, sums)

        return Side(line, begin=tiles.find), Side(lambda _, number: matrices.line(tiles.expert, number)), finish

    return Product(
        "grouped_matmul",
        site.dtype,
        site.sizes,
        lambda n: n["rows"] * site.slots // height + site.experts,
        lambda _: height,
        lambda _: outputs,
        inputs,
        bind,
    )
