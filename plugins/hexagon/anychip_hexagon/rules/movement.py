"""Ops that move elements to places that are known at compile time. Each merges axes, so any rank will do."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anychip_hexagon.graph import MAX_RANK, Graph, Tensor, constant
from anychip_hexagon.listing import Shape, Type
from anychip_hexagon.rules.conversion import cast
from anychip_hexagon.rules.registry import rule


def around(x: Tensor, axis: int) -> Tensor:
    """A view with three axes, of which `axis` is the middle one."""
    shape = x.shape or (1,)
    axis %= len(shape)
    return x.view(math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :]))


def resized(shape: Shape, axis: int, size: int) -> Shape:
    return tuple(size if number == axis % len(shape) else old for number, old in enumerate(shape))


def permute(g: Graph, x: Tensor, order: Sequence[int]) -> Tensor:
    order = [axis % x.rank for axis in order]
    shape = tuple(x.shape[axis] for axis in order)
    if x.value is not None:
        return constant(x.value.transpose(order), x.dtype)
    moving = [axis for axis in range(x.rank) if x.shape[axis] > 1]
    runs: list[list[int]] = []  # of axes that stay neighbours, in the result's order
    for place in (moving.index(axis) for axis in order if axis in moving):
        runs[-1].append(place) if runs and runs[-1][-1] == place - 1 else runs.append([place])
    if len(runs) <= 1:
        return x.view(*shape)
    before = sorted(runs)
    sizes = [math.prod(x.shape[moving[place]] for place in run) for run in before]
    x, steps = x.view(*sizes), [before.index(run) for run in runs]
    if len(runs) <= MAX_RANK:
        return g.node("Transpose", [x], x.dtype, tuple(sizes[step] for step in steps), perm=steps).view(*shape)
    for done, axis in enumerate(steps):  # each axis in turn goes last
        place = axis - sum(earlier < axis for earlier in steps[:done])
        x = permute(g, x, [*range(place), *range(place + 1, x.rank), place])
    return x.view(*shape)


def take(g: Graph, x: Tensor, axis: int, places: range) -> Tensor:
    shape = resized(x.shape, axis, len(places))
    if x.value is not None:
        return constant(x.value.take(places, axis), x.dtype)
    if places == range(x.shape[axis]):
        return x
    x = around(x, axis)
    if places.step < 0:
        return g.node("Gather", [x, constant(places, "i32")], x.dtype, resized(x.shape, 1, len(places)), axis=1).view(
            *shape
        )
    settings = [np.array([number]) for number in (places[0], places[-1] + 1, 1, places.step)]
    return g.node("Slice", [x, *settings], x.dtype, resized(x.shape, 1, len(places))).view(*shape)


def concatenate(g: Graph, parts: Sequence[Tensor], axis: int) -> Tensor:
    first, *others = parts = [part for part in parts if part.size]
    if not others:
        return first
    views, size = [around(part, axis) for part in parts], sum(part.shape[axis] for part in parts)
    joined = g.node("Concat", views, first.dtype, resized(views[0].shape, 1, size), axis=1)
    return joined.view(*resized(first.shape, axis, size))


def broadcast(g: Graph, x: Tensor, shape: Shape) -> Tensor:
    if x.value is not None:
        return constant(np.broadcast_to(x.value, shape), x.dtype)
    x = x.view(*(1,) * (len(shape) - x.rank), *x.shape)
    for axis, size in enumerate(shape):
        if x.shape[axis] != size:
            view = around(x, axis)
            tiled = g.node("Tile", [view, np.array([1, size, 1])], x.dtype, resized(view.shape, 1, size))
            x = tiled.view(*resized(x.shape, axis, size))
    return x


@rule("aten.view", "aten.unsqueeze", "aten.squeeze.dim", "aten.squeeze.dims")
def _view(g: Graph, kind: Type, x: Tensor, *_: Any) -> Tensor:
    return x


@rule("aten.permute")
def _permute(g: Graph, kind: Type, x: Tensor, order: list[int]) -> Tensor:
    return permute(g, x, order)


@rule("aten.transpose.int")
def _transpose(g: Graph, kind: Type, x: Tensor, first: int, second: int) -> Tensor:
    order = list(range(x.rank))
    order[first], order[second] = order[second], order[first]
    return permute(g, x, order)


@rule("aten.expand")
def _expand(g: Graph, kind: Type, x: Tensor, *_: Any) -> Tensor:
    return broadcast(g, x, kind.shape)


@rule("aten.slice.Tensor")
def _slice(g: Graph, kind: Type, x: Tensor, axis: int, start: int | None, end: int | None, step: int) -> Tensor:
    return take(g, x, axis, range(x.shape[axis])[start:end:step])


@rule("aten.select.int")
def _select(g: Graph, kind: Type, x: Tensor, axis: int, index: int) -> Tensor:
    return take(g, x, axis, range(x.shape[axis])[index:][:1])


@rule("aten.flip")
def _flip(g: Graph, kind: Type, x: Tensor, axes: list[int]) -> Tensor:
    for axis in axes:
        x = take(g, x, axis, range(x.shape[axis])[::-1])
    return x


@rule("aten.cat")
def _cat(g: Graph, kind: Type, parts: list[Tensor], axis: int) -> Tensor:
    return concatenate(g, [cast(g, part, kind.dtype) for part in parts], axis)


@rule("aten.constant_pad_nd")
def _pad(g: Graph, kind: Type, x: Tensor, margins: list[int], value: float) -> Tensor:
    for axis, before, after in zip(itertools.count(-1, -1), margins[::2], margins[1::2]):
        x = take(g, x, axis, range(max(-before, 0), x.shape[axis] + min(after, 0)))
        first, last = (constant(np.full(resized(x.shape, axis, max(n, 0)), value), x.dtype) for n in (before, after))
        x = concatenate(g, [first, x, last], axis)
    return x


@rule("aten.slice_scatter")
def _overwrite(
    g: Graph, kind: Type, x: Tensor, part: Tensor, axis: int, start: int | None, end: int | None, step: int
) -> Tensor:
    places = np.arange(size := x.shape[axis])
    places[start:end:step] = size + np.arange(part.shape[axis])
    both = around(concatenate(g, [x, cast(g, part, x.dtype)], axis), axis)
    return g.node("Gather", [both, constant(places, "i32")], x.dtype, resized(both.shape, 1, size), axis=1)
