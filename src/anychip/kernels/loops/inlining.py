"""A loop nest inside a heavy op's kernel: an epilogue that takes its result, or a prologue that makes an input."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from anychip.core.records import replace
from anychip.core.shapes import Dim, product
from anychip.kernels.launch import Launch
from anychip.kernels.loops.indices import ONE, Index, Loop, flatten, is_dense
from anychip.kernels.loops.nest import Load, LoopNest, Span, Store, size_arguments, substituted
from anychip.kernels.sites import Attention, Convolution, Linear, Pooling, Site

OUT = "out"


@dataclass(frozen=True)
class Inlined:
    """A nest whose rows are the axes of the kernel's `buffer`."""

    buffer: str
    nest: LoopNest
    place: Index  # in that buffer
    given: Load | None = None  # how an epilogue read it
    shared: bool = False  # other kernels compute this prologue too

    @property
    def inputs(self) -> dict[str, int]:
        """The kernel's name for each input that it gains."""
        numbers = (n for n in range(len(self.nest.inputs)) if not self.given or n != self.given.buffer)
        return {f"{self.buffer}_in{n}": n for n in numbers}

    @property
    def sizes(self) -> dict[str, str]:
        """The kernel's argument for each dynamic size."""
        return {name: f"{self.buffer}_{argument}" for name, argument in size_arguments(self.nest).items()}

    @cached_property
    def wide_loads(self) -> list[Load]:
        """The other loads that vary along both of the last two axes."""
        return [x for x in self.nest.loads if x is not self.given and {*self.nest.rows.loops[-2:]} <= x.loops]

    @property
    def streams(self) -> list[Load]:
        """The wide loads that reach about as many elements as the buffer has."""
        count, estimate = self.nest.visits(self.nest.rows.loops), self.nest.estimate
        return [load for load in self.wide_loads if 4 * load.index.bound(1).typical(estimate) > count]


@dataclass(frozen=True)
class Host:
    """A kernel family's way to inline nests. Both functions get the target's `KernelFamily` last."""

    gains: Callable[[Site, Launch, Sequence[Inlined], Any], bool]  # whether that is quicker than separate kernels
    inline: Callable[[Site, Launch, Sequence[Inlined], Any], Launch]


def epilogue(site: Site, sizes: Mapping[str, Dim], nest: LoopNest, buffer: int, keep: bool) -> Inlined | None:
    """`nest`, if it reads each element of the site's result once, as its input `buffer`, and in the same order.

    With `keep`, that result is stored too, as the last.
    """
    loads = [load for load in nest.loads if load.buffer == buffer]
    if isinstance(site, Attention) or nest.reductions or nest.crossing or len(loads) != 1 or loads[0].guards:
        return None
    (load,), axes = loads, _matrix(sizes, site.channels if isinstance(site, Pooling) else site.outputs)  # type: ignore[attr-defined]
    if load.loops != {*nest.rows.loops} or not is_dense(load.index, Span(axes).count):
        return None
    if nest.rows.loops and load.index.stride(nest.rows.loops[-1]) != ONE:
        return None
    nest = replace(nest, stores=(*nest.stores, Store(load.dtype, load.index, load))) if keep else nest
    nest = _along(nest, load.index, axes, place := _row_major(axes))
    return Inlined(OUT, nest, place, next(load for load in nest.loads if load.buffer == buffer))


def prologue(site: Site, sizes: Mapping[str, Dim], nest: LoopNest, buffer: str, shared: bool) -> Inlined | None:
    """`nest`, if the site's kernel reads each element of its one result once for a block of its own results."""
    if nest.reductions or len(nest.stores) > 1:
        return None
    if isinstance(site, Attention) and buffer == "mask":
        extents = {"batch": sizes["batch"], "head": site.heads, "row": sizes["queries"], "column": sizes["keys"]}
        axes = tuple(Loop((name,), extent) for name, extent in extents.items())
        place = sum((Index.of(x) * sizes[f"mask_{x.name[0]}"] for x in axes), Index.of(sizes["mask_offset"]))
    elif buffer == "x" and (isinstance(site, Linear) or (isinstance(site, Convolution) and site.pointwise)):
        place = _row_major(axes := _matrix(sizes, site.inputs if isinstance(site, Linear) else site.channels))
    else:
        return None
    if not is_dense(place, nest.rows.count) or Span(axes).count != nest.rows.count:
        return None
    return Inlined(buffer, _along(nest, nest.stores[0].index, axes, place), place, shared=shared)


def _matrix(sizes: Mapping[str, Dim], width: int) -> tuple[Loop, ...]:
    rows = sizes["rows"] if "rows" in sizes else product(sizes[name] for name in ("batch", "out_height", "out_width"))
    return Loop(("row",), rows), Loop(("column",), width)


def _row_major(axes: Sequence[Loop]) -> Index:
    return flatten([Index.of(axis) for axis in axes], [axis.extent for axis in axes])


def _along(nest: LoopNest, dense: Index, axes: tuple[Loop, ...], place: Index) -> LoopNest:
    """The nest with other loops, for which the index `dense` is `place`."""
    loops = {}
    for loop in nest.rows.loops:
        stride = dense.coefficient(loop).dim
        assert stride is not None
        is_outermost = stride * loop.extent == nest.rows.count
        loops[loop] = place // stride if is_outermost else place // stride % loop.extent
    return replace(substituted(nest, loops, lambda span: span), rows=Span(axes))
