"""Sampling, with a task for each row."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext

from anychip.core.paging import CHOICE, PENALTIES, SETTINGS, mask_words
from anychip.core.target import VectorUnit
from anychip.kernels.dsl.elementary import LOG2_E, exp2_of_negative
from anychip.kernels.dsl.function import Function
from anychip.kernels.dsl.sampling import RowWorkers, is_allowed, sample_row
from anychip.kernels.dsl.tiles import copy_rows
from anychip.kernels.dsl.values import Index, Value, where
from anychip.kernels.features import FLOATS
from anychip.kernels.launch import (
    Launch,
)
from anychip.kernels.registry import register
from anychip.kernels.sites import Sampling


@register(Sampling, "vector", supports=[FLOATS, "penalties", "masks"])
def sampling(site: Sampling, unit: VectorUnit) -> Launch:
    f = Function(unit, site.sizes)
    with f.task() as (row, _):
        sample_row(_Lanes(f, site, row))
    return f.launch(
        "vector.sampling", "a task for each row", lambda n: (n["rows"], 1), lambda n: n["rows"] * (4 * site.vocabulary)
    )


class _Lanes(RowWorkers):
    def __init__(self, f: Function, site: Sampling, row: Value) -> None:
        self.f, self.lanes, self._count = f, 2 * f.lanes, site.vocabulary
        logits, self._settings = f.input("logits", site.dtype), f.input("settings", "i32") + row * SETTINGS
        self._edits, self._penalties = f.input("edits", "i32"), None
        if site.penalties:
            own = f.input("penalties", "i32") + row * PENALTIES
            self._penalties = [*(own[n] for n in range(PENALTIES)), f.input("latest", "i32")[row]]
        self._masks = [f.input(name, "i32") for name in ("masks", "mask_numbers") if site.masks]
        self._row, self._out = row, f.result("i32") + row * CHOICE
        self._rows = [buffer + row * site.vocabulary for buffer in (logits, f.scratch("f32"))]

    def sweep(self, edited: bool, carry: list[Value]) -> Iterator[tuple[Value, Value]]:
        for first, mask in self.f.vectors(self._count, self.lanes, carry):
            values = self._rows[edited].by(self.lanes).load(first, mask)
            yield values if mask is None else where(mask, values, -math.inf), self.f.positions(first, self.lanes)

    def fold(self, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        return value.fold(combine)

    def at(self, edited: bool, token: Value) -> Value:
        return self._rows[edited][token]

    def copy(self) -> None:
        copy_rows(self.f, self._rows[0], 0, self._rows[1], 0, 1, self._count)

    def edits(self, first: Value, count: Value) -> Iterator[tuple[Value, Value, Value]]:
        for number in self.f.range(first, first + count):
            yield self._edits[3 * number], self._edits[3 * number + 1], self._edits[3 * number + 2]

    def alone(self) -> AbstractContextManager[object]:
        return nullcontext()

    def store(self, token: Value, score: Value) -> None:
        self._rows[1].store(token, score)

    def penalties(self) -> list[Value] | None:
        return self._penalties

    def mask_number(self) -> Value | None:
        return self._masks[1][self._row] if self._masks else None

    def rule_out(self, mask: Value) -> None:
        f, lanes = self.f, min(self.lanes, 32)  # so that one word has all their bits
        words, scores = self._masks[0] + mask * mask_words(self._count), self._rows[1].by(lanes)
        for first, inside in f.vectors(self._count, lanes):
            allowed = is_allowed(words[first // 32], f.positions(first, lanes))
            scores.store(first, where(allowed, scores.load(first, inside), -math.inf), inside)

    def setting(self, column: int) -> Value:
        return self._settings[column]

    def put(self, column: Index, bits: Value) -> None:
        self._out.store(column, bits)

    def exp(self, x: Value) -> Value:
        return exp2_of_negative(x * LOG2_E)
