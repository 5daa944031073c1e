"""A linear layer for very few rows, which is bound by reading its weight.

A team of threads computes four outputs of one row. Each thread takes 16 bytes of each output's weights at a time.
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

MAX_ROWS = 4
_THREADS, _OUTPUTS = 128, 4
_BUSY = 1 << 16  # threads that a large card needs
# Gives a chunk's products for each of the weight's rows, from the row of the inputs and the chunk's number.
_Dots = Callable[[Value, list[Value], Value], list[Value]]


def gemv(site: Linear, family: Spirv) -> Launch:
    f, packing, teams = Shader(site.sizes, _THREADS, family.subgroup), site.packing, ceil_div(site.outputs, _OUTPUTS)
    if packing is None:
        chunks, dots = _of_floats(f, site)
    else:
        chunks, dots = _of_integers(f, site, packing) if packing.rounds else _of_codes(f, site, packing)
    team = min(power_of_two(chunks), max(power_of_two(ceil_div(_BUSY, teams)), 32), _THREADS)
    epilogue, groups = Epilogue(f, site, math.gcd(site.outputs, _OUTPUTS)), ceil_div(teams, _THREADS // team)
    rows = f.size("rows")

    with f.workgroup(groups * rows) as group:
        row, lane = group % rows, f.thread % team
        column = (group // rows * (_THREADS // team) + f.thread // team) * _OUTPUTS
        lines, sums = [at_most(column + n, site.outputs - 1) for n in range(_OUTPUTS)], [f.splat(0.0)]
        for chunk in f.range(lane, chunks, team, sums):
            sums[0] += f.vector(dots(row, lines, chunk))
        total = f.fold(sums[0], Value.__add__, team)
        with f.when(lane.equals(0)):
            epilogue.put(row, 0, column, site.outputs, [total])

    return f.finish("gemv", f"{team} threads to four outputs", lambda n: n["rows"] * groups, chunks // team + 2)


def _dot(f: Shader, xs: list[Value], weights: list[Value]) -> Value:
    total = xs[0] * weights[0]
    for x, weight in zip(xs[1:], weights[1:], strict=True):
        total = fma(x, weight, total)
    return functools.reduce(Value.__add__, f.parts(total))


def _of_floats(f: Shader, site: Linear) -> tuple[int, _Dots]:
    inputs, width = site.inputs, 4 if site.dtype == "f32" else 8
    x, weight = (f.buffer(name, site.dtype, math.gcd(inputs, width)) for name in ("x", "weight"))
    count = None if inputs % width == 0 else inputs

    def dots(row: Value, lines: list[Value], chunk: Value) -> list[Value]:
        runs = [weight.run(line * inputs, chunk * width, count, width) for line in lines]
        xs = x.run(row * inputs, chunk * width, count, width).fours()
        return [_dot(f, xs, run.fours()) for run in runs]

    return ceil_div(inputs, width), dots


def _words_in_chunk(packing: Packing, inputs: int) -> int:
    """Four, unless a chunk would then cross the end of a row or of a group."""
    return 1 if math.gcd(inputs, packing.group) % (4 * packing.per_word) else 4


def _of_codes(f: Shader, site: Linear, packing: Packing) -> tuple[int, _Dots]:
    words = _words_in_chunk(packing, site.inputs)
    width, x = words * packing.per_word, f.buffer("x", site.dtype, math.gcd(site.inputs, words * packing.per_word))
    weight = PackedMatrix(f, packing, site.inputs, words)
    chunks, count = weight.words // words, None if site.inputs % width == 0 else site.inputs

    def dots(row: Value, lines: list[Value], chunk: Value) -> list[Value]:
        loaded = [(weight.codes.load(line * chunks + chunk), weight.grid(line, chunk * width)) for line in lines]
        xs, found = x.run(row * site.inputs, chunk * width, count, width).fours(), []
        for codes, grid in loaded:
            scale, zero = grid()
            values = [value for word in f.parts(codes) or [codes] for value in numbers(word, packing.element, zero)]
            found.append(_dot(f, xs, [f.vector(values[n : n + 4]) for n in range(0, width, 4)]) * scale)
        return found

    return chunks, dots


def _of_integers(f: Shader, site: Linear, packing: Packing) -> tuple[int, _Dots]:
    """Both sides are int8, and the weight has one scale for each row."""
    words = _words_in_chunk(packing, site.inputs)
    x, row_scales = f.buffer("x", "i32", words), f.buffer("row_scales", "f32")
    weight = PackedMatrix(f, packing, site.inputs, words)
    chunks = weight.words // words

    def dot(a: Value, b: Value) -> Value:
        return f.emit(f"spirv.SDot {a}, {b}, <PackedVectorFormat4x8Bit> : i32 -> i32", Type("i32"))

    def dots(row: Value, lines: list[Value], chunk: Value) -> list[Value]:
        loaded = [x.load(row * chunks + chunk), *(weight.codes.load(line * chunks + chunk) for line in lines)]
        xs, *others = (f.parts(item) or [item] for item in loaded)
        sums = (functools.reduce(Value.__add__, map(dot, xs, codes)).cast("sitofp", "f32") for codes in others)
        scales = (weight.grid(line, chunk)()[0] * row_scales.load(row) for line in lines)
        return list(map(Value.__mul__, sums, scales))

    return chunks, dots
