"""The points at which each entry is tuned. A point gives a value to each of the entry's dynamic sizes."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from anychip.artifact import Artifact
from anychip.artifact.manifest import Entry
from anychip.core import paging, sizes
from anychip.core.program import Symbol
from anychip.errors import InputError
from anychip.runtime.device import Device

Point = Mapping[str, int]

_FACTORS = (2 / 3, 4 / 3, 1 / 2, 2, 1 / 4, 4, 1 / 8, 8, 1 / 16, 1 / 64)
_MANY_SEQUENCES = 32
_MAX_DECODED = 256  # a step of more tokens is taken for a prefill, which has logits for one


def by_entry(
    artifact: Artifact, entries: Sequence[Entry], at: Sequence[Point], device: Device
) -> dict[str, list[Point]]:
    """The points of each entry.

    An entry takes from each item of `at` the sizes that it has. If that gives it none, it gets its usual points.
    """
    given = [at] if isinstance(at, Mapping) else at
    if not isinstance(given, Sequence) or not all(isinstance(point, Mapping) for point in given):
        raise InputError(f'at= is a list of sizes by name, such as [{{"batch": 8}}], and not {at!r}.')
    symbols = [symbol for entry in entries for symbol in entry.signature.symbols]
    for name, value in (item for point in given for item in point.items()):
        if all(symbol.name != name for symbol in symbols):
            known = ", ".join(dict.fromkeys(symbol.name for symbol in symbols))
            raise InputError(f"{artifact} has no dynamic size {name!r}. It has: {known or 'none'}.")
        namesakes = [symbol for symbol in symbols if symbol.name == name]
        if not isinstance(value, int | np.integer) or not any(_allows(symbol, int(value)) for symbol in namesakes):
            raise InputError(f"{name} is in {namesakes[0].min_size}..{namesakes[0].max_size or ''}, so not {value!r}.")
    found = {}
    for entry in entries:
        own = [part for point in given if (part := _part_of(point, entry.signature.symbols))]
        found[entry.name] = _of_step(own, device) if entry.kind == "step" else _of_method(own, entry)
    return found


def _allows(symbol: Symbol, value: int) -> bool:
    return symbol.min_size <= value <= (symbol.max_size or value)


def _part_of(point: Point, symbols: Sequence[Symbol]) -> Point:
    """The sizes that these symbols have. There are none if one is outside its range, and so is for another entry."""
    named = [symbol for symbol in symbols if symbol.name in point]
    fits = all(_allows(symbol, point[symbol.name]) for symbol in named)
    return {symbol.name: int(point[symbol.name]) for symbol in named if fits}


def _of_method(given: Sequence[Point], entry: Entry) -> list[Point]:
    """The usual points are those of the reference's calls. The first fills in what a given one leaves out."""
    cases, declared = [case for case in entry.cases if not case.work and not case.continues], entry.signature.inputs
    known: list[Point] = [
        sizes.solve([(spec.shape, tuple(map(int, x.shape))) for spec, x in zip(declared, case.inputs, strict=True)])
        for case in cases
    ] or [{}]
    return [{**known[0], **point} for point in given] or known


def _of_step(given: Sequence[Point], device: Device) -> list[Point]:
    """The usual points are a decode of one sequence, a decode of many, and the longest prefill."""
    points: list[Point] = []
    for point in given or [{"tokens": count} for count in (1, _MANY_SEQUENCES, device.max_batched_tokens)]:
        tokens = point.get("tokens", point.get("rows", 1))
        rows = point.get("rows", tokens if tokens <= _MAX_DECODED else 1)
        points.append(
            {"tokens": tokens, "rows": rows, "spans": max(rows, sizes.ceil_div(tokens, paging.SPAN)), **point}
        )
    return points


def around(points: Sequence[Point], symbols: Sequence[Symbol]) -> list[Point]:
    """The points with one size scaled, within its range."""
    return [
        {**point, symbol.name: max(min(value, symbol.max_size or value), symbol.min_size, 1)}
        for factor in _FACTORS
        for point in points
        for symbol in symbols
        if symbol.name in point
        for value in [(math.ceil if factor < 1 else math.floor)(point[symbol.name] * factor)]
    ]
