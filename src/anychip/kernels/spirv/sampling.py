"""Sampling, with a workgroup for each row."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

from anychip.core.paging import CHOICE, MAX_TOP_LOGPROBS, PENALTIES, SETTINGS, mask_words
from anychip.core.sizes import ceil_div, power_of_two
from anychip.core.target import Spirv
from anychip.kernels.dsl.native import exp
from anychip.kernels.dsl.sampling import MAX_DRAWS, RowWorkers, is_allowed, sample_row
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Index, Type, Value, at_most, where
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    Launch,
    TripCount,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Sampling

_UNROLLED = 8


@register(Sampling, "spirv", supports=[FLOATS, "penalties", "masks"])
def sampling(site: Sampling, family: Spirv) -> Launch:
    threads = min(max(power_of_two(site.vocabulary // _UNROLLED), 128), family.max_threads)
    f = Shader(site.sizes, threads, family.subgroup)
    with f.workgroup(f.size("rows")) as row:
        sample_row(_Threads(f, site, row))
    # Each branch and loop counts once more, with no lane active.
    passes = 14 + 2 * site.masks + 2 * (33 + 3 * MAX_DRAWS) + MAX_TOP_LOGPROBS
    steps = TripCount(passes * (ceil_div(site.vocabulary, threads * _UNROLLED) + 4))
    config = "a workgroup for each row"
    return f.finish("sampling", config, lambda n: n["rows"], steps, lambda n: n["rows"] * (4 * site.vocabulary))


class _Threads(RowWorkers):
    f: Shader
    lanes = 0

    def __init__(self, f: Shader, site: Sampling, row: Value) -> None:
        self.f, self._row, self._count = f, row, site.vocabulary
        logits = f.buffer("logits", site.dtype)
        self._settings, self._edits = (f.buffer(name, "i32") for name in ("settings", "edits"))
        self._penalties = [f.buffer(name, "i32") for name in ("penalties", "latest") if site.penalties]
        self._masks = [f.buffer(name, "i32") for name in ("masks", "mask_numbers") if site.masks]
        self._out = f.buffer("out", "i32")
        self._rows = logits, f.buffer("scores", "f32")

    def _tokens(self, carry: list[Value]) -> Iterator[Value]:
        for first in self.f.range(0, self._count, self.f.threads * _UNROLLED, carry):
            for step in range(0, min(self.f.threads * _UNROLLED, self._count), self.f.threads):
                yield first + self.f.thread + step

    def sweep(self, edited: bool, carry: list[Value]) -> Iterator[tuple[Value, Value]]:
        for token in self._tokens(carry):
            value = self.at(edited, at_most(token, self._count - 1))
            yield where(token < self._count, value, -math.inf), token.cast("index_cast", "i32")

    def fold(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return self.f.fold(value, combine, self.f.threads)

    def at(self, edited: bool, token: Value) -> Value:
        return self._rows[edited].load(self._row * self._count + token)

    def copy(self) -> None:
        for token in self._tokens([]):
            with self.f.when(token < self._count):
                self.store(token, self.at(False, token))
        self.f.barrier(buffers=True)

    def edits(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        f, edits = self.f, self._edits
        f.barrier(buffers=True)
        for number in f.range(first + f.thread, first + count, f.threads):
            yield edits.load(3 * number), edits.load(3 * number + 1), edits.load(3 * number + 2)
        f.barrier(buffers=True)

    def alone(self) -> AbstractContextManager[object]:
        return self.f.when(self.f.thread.equals(0))

    def store(self, token: Value, score: Value) -> None:
        self._rows[1].store(self._row * self._count + token, score)

    def penalties(self) -> list[Value] | None:
        if not self._penalties:
            return None
        amounts, latest = self._penalties
        return [*(amounts.load(self._row * PENALTIES + n) for n in range(PENALTIES)), latest.load(self._row)]

    def mask_number(self) -> Value | None:
        return self._masks[1].load(self._row) if self._masks else None

    def rule_out(self, mask: Value) -> None:
        f, first = self.f, mask * mask_words(self._count)
        for token in self._tokens([]):
            word = self._masks[0].load(first + at_most(token, self._count - 1) // 32)
            with f.when((token < self._count) & ~is_allowed(word, token.cast("index_cast", "i32"))):
                self.store(token, f.constant(-math.inf, Type("f32")))
        f.barrier(buffers=True)

    def setting(self, column: int) -> Value:
        return self._settings.load(self._row * SETTINGS + column)

    def put(self, column: Index, bits: Value) -> None:
        with self.alone():
            self._out.store(self._row * CHOICE + column, bits)

    def exp(self, x: Value) -> Value:
        return exp(x)
