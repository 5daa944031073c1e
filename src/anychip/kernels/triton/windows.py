"""The sliding windows of convolution and pooling, and the plan for a window on each channel alone."""

import math
from typing import Any

from msgspec.structs import astuple

from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.kernels.launch import Declined, Sizes, decline_long_window
from anychip.kernels.sites import Convolution, Pooling, Slide
from anychip.kernels.triton import matmul
from anychip.kernels.triton.plan import PROCESSORS, Constant, KernelPlan, check_extents
from anychip.weights.layouts import Layout

PIXELS = ("batch", "out_height", "out_width")
_TYPICAL = 56  # pixels along a dynamic axis
_MAX_UNROLLED = 32
_THREADS = 384 * PROCESSORS  # that keep a card busy


def decline_window(site: Convolution | Pooling, channels: int) -> Declined | None:
    """Decline a window that is too large. `channels` of each pixel go into one result."""
    counts = {name: size.value for name, size in site.sizes.items()}
    declined = check_extents(**counts, pixels=min_pixels(site), channels=site.channels)
    return declined or decline_long_window(site.down.taps * site.across.taps * channels)


def min_pixels(site: Convolution | Pooling) -> int:
    return math.prod(site.sizes[name].value or 1 for name in PIXELS)


def count_pixels(sizes: Sizes) -> Any:
    return sizes["batch"] * sizes["out_height"] * sizes["out_width"]


def window_constants(site: Convolution | Pooling) -> dict[str, Constant]:
    slides: dict[str, Constant] = {"DOWN": astuple(site.down), "ACROSS": astuple(site.across)}
    if isinstance(site, Pooling):
        return slides | {"ACTIVATION": None, "ORDER": None}
    return slides | {"ACTIVATION": site.activation, "ORDER": "residual first" if site.residual_first else None}


def window_plan(site: Convolution | Pooling) -> KernelPlan:
    buffers: dict[str, str | None] = {"x": site.dtype, "weight": None, "bias": None, "residual": None}
    if isinstance(site, Convolution):
        buffers |= {"weight": site.dtype, **matmul.epilogue_buffers(site)}
        del buffers["parts"]
    upright = site.sizes["height"].value == site.sizes["out_height"].value == 1 and site.down == Slide(1)
    down, across = ("out_width", "out_height") if upright else ("out_height", "out_width")
    turned = replace(site, down=site.across, across=site.down) if upright else site
    kind, vector = site.kind if isinstance(site, Pooling) else "depthwise", 4 if site.dtype == "f32" else 8
    length = (site.sizes[across].value or _TYPICAL) * site.channels
    block = min((warps * 32 * vector for warps in (4, 2, 1)), key=lambda n: max(ceil_div(length, n) * n / length, 1.07))
    unrolled = turned.down.taps if turned.down.taps <= _MAX_UNROLLED else 1
    threads = (site.sizes["batch"].value or 8) * length // vector
    lines = _lines(turned.down, site.sizes[down].value or _TYPICAL, threads) if unrolled > 1 else 1
    constants: dict[str, Constant] = {
        "KIND": kind,
        "UPRIGHT": upright,
        "LINES": lines,
        "UNROLLED": unrolled,
        "N": block,
    }
    return KernelPlan(
        kernel="windows",
        config=f"{kind}, {lines}x{block}",
        buffers=buffers | {"out": site.dtype},
        sizes=site.sizes,
        constants={**window_constants(turned), "CHANNELS": site.channels, **constants},
        warps=block // (32 * vector),
        stages=1,
        programs=lambda n: n["batch"] * ceil_div(n[down], lines) * ceil_div(n[across] * site.channels, block),
        layouts={"weight": Layout(panel=site.channels)} if buffers["weight"] else {},
    )


def _lines(slide: Slide, height: int, threads: int) -> int:
    """The count that takes the fewest loads and products, among those that leave `threads` for each enough to do."""

    def cost(lines: int) -> int:
        return ceil_div(height, lines) * (2 * ((lines - 1) * slide.stride + 2 * slide.taps) + lines * slide.taps)

    most = 1 if slide.dilation > 1 or slide.stride >= slide.taps else 7 if slide.taps > 3 else 4
    return min((n for n in range(1, most + 1) if n == 1 or ceil_div(height, n) * threads >= _THREADS), key=cost)
