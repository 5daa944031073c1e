"""The sliding windows of convolution and pooling, and the plan for a window on each channel alone."""

import math
from typing import Any

from msgspec.structs import astuple

from anychip.core.sizes import ceil_div
from anychip.kernels.launch import Declined, Sizes, decline_long_window
from anychip.kernels.sites import Convolution, Pooling
from anychip.kernels.triton import matmul
from anychip.kernels.triton.plan import Constant, KernelPlan, check_extents, power_of_two
from anychip.weights.layouts import Layout

PIXELS = ("batch", "out_height", "out_width")
_BLOCK = 2048  # elements that a program of `windows` has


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
    channels = min(power_of_two(site.channels), 64)
    buffers: dict[str, str | None] = {"x": site.dtype, "weight": None, "bias": None, "residual": None}
    if isinstance(site, Convolution):
        buffers |= {"weight": site.dtype, **matmul.epilogue_buffers(site)}
        del buffers["parts"]
    kind, pixels = site.kind if isinstance(site, Pooling) else "depthwise", _BLOCK // channels
    return KernelPlan(
        kernel="windows",
        config=f"{kind}, {pixels}x{channels}",
        buffers=buffers | {"out": site.dtype},
        sizes=site.sizes,
        constants={**window_constants(site), "CHANNELS": site.channels, "KIND": kind, "M": pixels, "N": channels},
        warps=4,
        stages=1,
        programs=lambda sizes: ceil_div(count_pixels(sizes), pixels) * ceil_div(site.channels, channels),
        layouts={"weight": Layout(panel=site.channels)} if buffers["weight"] else {},
    )
