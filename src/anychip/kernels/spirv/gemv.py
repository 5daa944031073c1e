"""A linear layer for very few rows, which is bound by reading its weight.

A team of threads computes four outputs of a row, or of four. Each takes 16 bytes of each output's weights at a time.
"""

import functools
import math
from collections.abc import Callable

from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Type, Value, at_most, fma
from anychip.kernels.launch import Launch
from anychip.kernels.sites import Linear
from anychip.kernels.spirv.codes import PackedMatrix, numbers
from anychip.kernels.spirv.products import Epilogue
from anychip.weights.packing import Packing

_THREADS, _OUTPUTS = 128, 4
_BUSY = 1 << 16  # threads that a large card needs
# From the rows of the inputs, those of the weight and a chunk's number, it gives each input row's products there.
_Dots = Callable[[list[Value], list[Value], Value], list[list[Value]]]


def gemv(site: Linear, family: Spirv, height: int) -> Launch:
    """A team takes `height` rows."""
    f, teams = Shader(site.sizes, _THREADS, family.subgroup), ceil_div(site.outputs, _OUTPUTS)
    chunks, dots = products(f, site)
    team = min(power_of_two(chunks), max(power_of_two(ceil_div(_BUSY, teams * height)), 32), _THREADS)
    epilogue, groups = Epilogue(f, site, math.gcd(site.outputs, _OUTPUTS)), ceil_div(teams, _THREADS // team)
    blocks = ceil_div(count := f.size("rows"), height)

    with f.workgroup(groups * blocks) as group:
        top, lane = group % blocks * height, f.thread % team
        column = (group // blocks * (_THREADS // team) + f.thread // team) * _OUTPUTS
        rows, sums = [at_most(top + n, count - 1) for n in range(height)], [f.splat(0.0)] * height
        lines = [at_most(column + n, site.outputs - 1) for n in range(_OUTPUTS)]
        for chunk in f.range(lane, chunks, team, sums):
            sums[:] = map(Value.__add__, sums, map(f.vector, dots(rows, lines, chunk)))
        for n, total in enumerate([f.fold(each, Value.__add__, team) for each in sums]):
            with f.when(lane.equals(0) & (top + n < count)):
                epilogue.put(top + n, 0, column, site.outputs, [total])

    config = f"{team} threads to {height}x{_OUTPUTS}"
    return f.finish("gemv", config, lambda n: ceil_div(n["rows"], height) * groups, chunks // team + 2)


def products(f: Shader, site: Linear) -> tuple[int, _Dots]:
    """Bind both sides. Gives the number of chunks in a row, and their products."""
    if (packing := site.packing) is None:
        return _of_floats(f, site)
    return _of_integers(f, site, packing) if packing.rounds else _of_codes(f, site, packing)


def _dot(f: Shader, xs: list[Value], weights: list[Value]) -> Value:
    total = xs[0] * weights[0]
    for x, weight in zip(xs[1:], weights[1:], strict=True):
        total = fma(x, weight, total)
    return functools.reduce(Value.__add__, f.parts(total))


def _of_floats(f: Shader, site: Linear) -> tuple[int, _Dots]:
    inputs, width = site.inputs, 4 if site.dtype == "f32" else 8
    x, weight = (f.buffer(name, site.dtype, math.gcd(inputs, width)) for name in ("x", "weight"))
    count = None if inputs % width == 0 else inputs

    def dots(rows: list[Value], lines: list[Value], chunk: Value) -> list[list[Value]]:
        runs = [weight.run(line * inputs, chunk * width, count, width) for line in lines]
        xs = [x.run(row * inputs, chunk * width, count, width).fours() for row in rows]
        weights = [run.fours() for run in runs]
        return [[_dot(f, each, line) for line in weights] for each in xs]

    return ceil_div(inputs, width), dots


def _words_in_chunk(packing: Packing, inputs: int) -> int:
    """Four, unless a chunk would then cross the end of a row or of a group."""
    return 1 if math.gcd(inputs, packing.group) % (4 * packing.per_word) else 4


def _of_codes(f: Shader, site: Linear, packing: Packing) -> tuple[int, _Dots]:
    words = _words_in_chunk(packing, site.inputs)
    width, x = words * packing.per_word, f.buffer("x", site.dtype, math.gcd(site.inputs, words * packing.per_word))
    weight = PackedMatrix(f, packing, site.inputs, words)
    chunks, count = weight.words // words, None if site.inputs % width == 0 else site.inputs

    def dots(rows: list[Value], lines: list[Value], chunk: Value) -> list[list[Value]]:
        loaded = [(weight.codes.load(line * chunks + chunk), weight.grid(line, chunk * width)) for line in lines]
        xs, found = [x.run(row * site.inputs, chunk * width, count, width).fours() for row in rows], []
        for codes, grid in loaded:
            scale, zero = grid()
            values = [value for word in f.parts(codes) or [codes] for value in numbers(word, packing.element, zero)]
            fours = [f.vector(values[n : n + 4]) for n in range(0, width, 4)]
            found.append([_dot(f, each, fours) * scale for each in xs])
        return list(map(list, zip(*found, strict=True)))

    return chunks, dots


def _of_integers(f: Shader, site: Linear, packing: Packing) -> tuple[int, _Dots]:
    """Both sides are int8, and the weight has one scale for each row."""
    words = _words_in_chunk(packing, site.inputs)
    x, row_scales = f.buffer("x", "i32", words), f.buffer("row_scales", "f32")
    weight = PackedMatrix(f, packing, site.inputs, words)
    chunks = weight.words // words

    def dot(a: Value, b: Value) -> Value:
        return f.emit(f"spirv.SDot {a}, {b}, <PackedVectorFormat4x8Bit> : i32 -> i32", Type("i32"))

    def product(row: Value, line: Value, chunk: Value) -> Value:
        items = x.load(row * chunks + chunk), weight.codes.load(line * chunks + chunk)
        total = functools.reduce(Value.__add__, map(dot, *(f.parts(item) or [item] for item in items)))
        return total.cast("sitofp", "f32") * (weight.grid(line, chunk)()[0] * row_scales.load(row))

    def dots(rows: list[Value], lines: list[Value], chunk: Value) -> list[list[Value]]:
        return [[product(row, line, chunk) for line in lines] for row in rows]

    return chunks, dots
