"""A paged KV cache in fp8, as shaders read and write it. `core.fp8_cache` has its layout."""

import functools

from anychip.core import fp8_cache
from anychip.core.paging import PAGE
from anychip.core.sizes import ceil_div, power_of_two
from anychip.kernels.dsl import e4m3
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.shader_memory import Run
from anychip.kernels.dsl.values import Index, Value, at_least, where
from anychip.kernels.spirv.codes import minifloat


class Fp8Pages:
    """Binds the cache as words. Its rows have the numbers that they would have in floats, and `pitch` elements."""

    def __init__(self, f: Shader, heads: int, width: int) -> None:
        self._f, self._words, self._half = f, f.buffer("cache", "i32"), heads * PAGE
        self.pitch = fp8_cache.pitch(width)
        self._code_words = fp8_cache.code_bytes(heads, width) // 4

    def first_word(self, row: Value) -> Value:
        """Of a row's codes. The scales of earlier pages lie before that too."""
        return row * (self.pitch // 4) + row // (2 * self._half) * self._half

    def _scale_word(self, row: Value) -> Value:
        return row // (2 * self._half) * (self._code_words + self._half) + row % self._half + self._code_words

    def scales(self, row: Value) -> tuple[Value, Value]:
        """Those of the key and of the value that this row is one of."""
        word = self._words.load(self._scale_word(row))
        return (word << 16).cast("bitcast", "f32"), (word & -0x10000).cast("bitcast", "f32")

    def codes(self, first_word: Value, first: Value, count: Index) -> Value:
        """Four codes of a row from number `first` on, without their scale. Those past `count` are zeros."""
        return self._numbers(self._word(first_word, first, count))

    def _word(self, first_word: Value, first: Value, count: Index) -> Value:
        inside = first < count
        return where(inside, self._words.load(where(inside, first_word + first // 4, 0)), 0)

    def _numbers(self, word: Value) -> Value:
        return minifloat(self._f.vector([word << 24, word << 16, word << 8, word]), "fp8")

    def four(self, start: Value, first: Value, count: Index) -> Value:
        return self.run(start, first, count, 4).fours()[0]

    def run(self, start: Value, first: Value, count: Index, width: int, valid: Value | None = None) -> Run:
        """As for a `Memory` of floats."""
        row = start // self.pitch
        first_word, scales = self.first_word(row) + start % self.pitch // 4, self.scales(row)
        scale = where((row // self._half % 2).equals(0), *scales)
        scale = scale if valid is None else where(valid, scale, 0.0)
        words = [self._word(first_word, first + n, count) for n in range(0, width, 4)]
        return Run(lambda: [self._numbers(word) * scale for word in words])

    def store(self, rows: list[Value], fours: list[list[Value]], exists: Value) -> None:
        """Quantize a key and its value, of which each thread of a `team` has every so-manieth four.

        Every thread of the workgroup must come here.
        """
        f, words, scales = self._f, self.pitch // 4, []
        threads = team(self.pitch, f.threads)
        for row, own, choices in zip(rows, fours, fp8_cache.PEAK_CODES, strict=True):
            scales.append(scale := _scale(f, own, choices, threads))
            for n, four in enumerate(own):
                a, b, c, d = (e4m3.nearest_codes(value / scale) for value in f.parts(four))
                with f.when(exists & ((word := f.thread % threads + n * threads) < words)):
                    self._words.store(self.first_word(row) + word, a | b << 8 | c << 16 | d << 24)
        low, high = (scale.cast("bitcast", "i32") for scale in scales)
        with f.when(exists & (f.thread % threads).equals(0)):
            self._words.store(self._scale_word(rows[0]), low >> 16 | high)


def team(width: int, threads: int) -> int:
    """How many of a workgroup's threads share a row that is stored."""
    return min(power_of_two(ceil_div(width, 4)), threads)


def _scale(f: Shader, fours: list[Value], choices: tuple[int, ...], threads: int) -> Value:
    values = [value for four in fours for value in f.parts(four)]
    peak = f.fold(functools.reduce(at_least, map(e4m3.size_bits, values)), at_least, threads)
    scales = [e4m3.scale_for(peak, code) for code in choices]
    if len(choices) == 1:
        return scales[0]
    errors = [
        functools.reduce(Value.__add__, (e4m3.squared_errors(value * inverse, code) for value in values))
        for inverse, code in zip([1 / scale for scale in scales], choices, strict=True)
    ]
    sums = (f.fold(f.vector(errors[n : n + 4]), Value.__add__, threads) for n in range(0, len(errors), 4))
    return e4m3.best_scale(scales, [total for four in sums for total in f.parts(four)])
