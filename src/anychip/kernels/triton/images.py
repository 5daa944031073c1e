"""Plans for convolution and pooling."""

import math
from dataclasses import astuple
from typing import Any

from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.core.target import TritonChip
from anychip.kernels.launch import Declined, Sizes, decline_long_window
from anychip.kernels.sites import Band, Convolution, Pooling, Size, Slide
from anychip.kernels.triton import matmul, tilings
from anychip.kernels.triton.plan import Constant, Plan, check_extents, power_of_two, precision
from anychip.kernels.triton.tilings import Product, Tiling
from anychip.weights.layouts import Layout

_PIXELS = ("batch", "out_height", "out_width")
_BY_TAP = {"weight": Layout(panel=1)}  # [outputs, height, width, channels]
_BLOCK = 2048  # elements that a program of `windows` has


def plans(site: Convolution | Pooling, chip: TritonChip) -> list[Plan] | Declined:
    outputs = site.outputs if isinstance(site, Convolution) else None
    counts = {name: size.value for name, size in site.sizes.items()}
    if declined := check_extents(**counts, pixels=_least(site), channels=site.channels, outputs=outputs):
        return declined
    if isinstance(site, Convolution) and site.packing:
        return Declined("there is no Triton kernel for quantized convolution")
    terms = site.down.taps * site.across.taps * (site.channels // site.groups if isinstance(site, Convolution) else 1)
    if declined := decline_long_window(terms):
        return declined
    if isinstance(site, Pooling) or _is_depthwise(site):
        return [_windows(site)]
    product = _product(site := _in_patches(site), chip)
    return [_convolution(site, product, tiling, chip) for tiling in tilings.ranked(product, chip)]


def bands(site: Convolution, chip: TritonChip) -> list[Band]:
    if _is_static(site) or _is_depthwise(site):
        return []
    found = tilings.bands(site.outputs, matmul.kind(site, chip), chip, max(_least(site), tilings.FEW_ROWS + 1))
    return found if len(found) > 1 else []


def _is_depthwise(site: Convolution) -> bool:
    return site.channels == site.outputs == site.groups


def _in_patches(site: Convolution) -> Convolution:
    """Where windows lie side by side, each line of one is read as a single pixel with more channels."""
    taps, width = site.across.taps, site.sizes["width"].value
    if site.groups > 1 or site.across != Slide(taps, taps) or not site.unpadded or not width or width % taps:
        return site
    sizes = {**site.sizes, "width": Size(width // taps)}
    return replace(site, sizes=sizes, channels=site.channels * taps, across=Slide(1))


def _is_static(site: Convolution) -> bool:
    return all(site.sizes[name].value for name in _PIXELS)


def _least(site: Convolution | Pooling) -> int:
    return math.prod(site.sizes[name].value or 1 for name in _PIXELS)


def _pixels(sizes: Sizes) -> Any:
    return sizes["batch"] * sizes["out_height"] * sizes["out_width"]


def _product(site: Convolution, chip: TritonChip) -> Product:
    rows = _least(site) if _is_static(site) else tilings.typical(site.band, max(_least(site), 49))
    channels, taps = site.channels // site.groups, site.down.taps * site.across.taps
    shape = rows, taps * channels, site.outputs // site.groups, matmul.kind(site, chip)
    return Product(*shape, channels % 8 == 0, not site.pointwise, plain_result=site.outputs % 8 == 0)


def _constants(site: Convolution | Pooling) -> dict[str, Constant]:
    slides: dict[str, Constant] = {"DOWN": astuple(site.down), "ACROSS": astuple(site.across)}
    if isinstance(site, Pooling):
        return slides | {"ACTIVATION": None, "ORDER": None}
    return slides | {"ACTIVATION": site.activation, "ORDER": "residual first" if site.residual_first else None}


def _convolution(site: Convolution, product: Product, tiling: Tiling, chip: TritonChip) -> Plan:
    if tiling.groups:
        return replace(
            matmul.specialised(site, tiling, site.channels, _constants(site)["ORDER"], False), layouts=_BY_TAP
        )
    return Plan(
        kernel="convolution",
        config=str(tiling),
        buffers={"x": site.dtype, "weight": site.dtype, **matmul.epilogue_buffers(site, tiling.split)},
        sizes=site.sizes,
        layouts=_BY_TAP,
        **matmul.tiled(
            tiling,
            lambda sizes: product.programs(tiling, _pixels(sizes)) * site.groups,
            **_constants(site),
            CHANNELS=site.channels // site.groups,
            OUTPUTS=product.sums,
            GROUPS=site.groups,
            POINTWISE=site.pointwise,
            PRECISION=precision(site.tf32, chip),
            RESIDENT=tiling.resident,
        ),
    )


def _windows(site: Convolution | Pooling) -> Plan:
    channels = min(power_of_two(site.channels), 64)
    buffers: dict[str, str | None] = {"x": site.dtype, "weight": None, "bias": None, "residual": None}
    if isinstance(site, Convolution):
        buffers |= {"weight": site.dtype, **matmul.epilogue_buffers(site)}
        del buffers["parts"]
    kind, pixels = site.kind if isinstance(site, Pooling) else "depthwise", _BLOCK // channels
    return Plan(
        kernel="windows",
        config=f"{kind}, {pixels}x{channels}",
        buffers=buffers | {"out": site.dtype},
        sizes=site.sizes,
        constants={**_constants(site), "CHANNELS": site.channels, "KIND": kind, "M": pixels, "N": channels},
        warps=4,
        stages=1,
        programs=lambda sizes: ceil_div(_pixels(sizes), pixels) * ceil_div(site.channels, channels),
        layouts={"weight": Layout(panel=site.channels)} if buffers["weight"] else {},
    )
