"""Kernels for CPUs, written once in MLIR's vector dialect for every vector width."""

from functools import partial

from anychip.core.target import VectorUnit
from anychip.kernels.dsl.buffers import FLOATS
from anychip.kernels.dsl.function import StackError
from anychip.kernels.launch import EMPTY, Candidates, Declined, Launch, decline_attention, decline_long_window
from anychip.kernels.sites import (
    Attention,
    Batched,
    Convolution,
    Linear,
    Norm,
    PagedAttention,
    PageStore,
    Pooling,
    Rotary,
    Rounding,
    Sampling,
    Site,
)
from anychip.kernels.vector.attention import LARGEST_HEAD, flash_attention, paged_attention
from anychip.kernels.vector.batched import batched
from anychip.kernels.vector.convolution import convolution
from anychip.kernels.vector.matmul import matmul
from anychip.kernels.vector.norm import norm
from anychip.kernels.vector.pages import store_pages
from anychip.kernels.vector.panels import PANEL
from anychip.kernels.vector.product import Tiling
from anychip.kernels.vector.rotary import rotary
from anychip.kernels.vector.rounding import rounding
from anychip.kernels.vector.sampling import sampling
from anychip.kernels.vector.windows import depthwise, pooling
from anychip.kernels.vector.winograd import suits_winograd, winograd

_COUNTS = (
    "rows",
    "columns",
    "depth",
    "batch",
    "heads",
    "queries",
    "keys",
    "height",
    "width",
    "out_height",
    "out_width",
)
_TILINGS = {
    "direct": Tiling(),  # in place of Winograd's method
    **{f"blocks of {tiles} tiles": Tiling(tiles=tiles) for tiles in (44, 22, 8)},
    **{f"slabs of {depth}": Tiling(depth=depth) for depth in (128, 512)},
    "large tasks": Tiling(products=1 << 22),
    **{f"{vectors} vectors": Tiling(vectors=vectors) for vectors in (4, 3, 2)},
}


def offer(site: Site, unit: VectorUnit) -> Launch | Declined:
    if site.dtype not in FLOATS:
        return Declined(f"the CPU kernels take f32, f16 and bf16, not {site.dtype}")
    if any(site.sizes[name].value == 0 for name in _COUNTS if name in site.sizes):
        return EMPTY
    try:
        return _choose(site, unit)
    except StackError as error:
        return Declined(str(error))


def _choose(site: Site, unit: VectorUnit) -> Launch | Declined:
    match site:
        case Rounding() if site.element != "int8" or not unit.integer_dot:
            return Declined(f"this processor has no {site.element} dot products")
        case Rounding():
            return rounding(site, unit)
        case Linear() if site.gated and site.outputs % PANEL:
            return Declined(f"a gate needs a multiple of {PANEL} outputs")
        case Linear():
            return matmul(site, unit, Tiling()) if site.inputs and site.outputs else EMPTY
        case Batched():
            return _decline_batched(site) or batched(site, unit)
        case Norm():
            return norm(site, unit) if site.width else EMPTY
        case Attention():
            return decline_attention(site, LARGEST_HEAD, LARGEST_HEAD) or flash_attention(site, unit)
        case PagedAttention():
            return decline_attention(site.unpaged(), LARGEST_HEAD, LARGEST_HEAD) or paged_attention(site, unit)
        case PageStore():
            return store_pages(site, unit)
        case Sampling():
            return sampling(site, unit)
        case Rotary():
            return rotary(site, unit) if site.heads and site.width else EMPTY
        case Pooling():
            return pooling(site, unit) if site.channels else EMPTY
        case Convolution() if not site.channels or not site.outputs:
            return EMPTY
        case Convolution() if site.packing:
            return convolution(site, unit, Tiling())
        case Convolution() if site.channels == site.outputs == site.groups:
            return decline_long_window(site.down.taps * site.across.taps) or depthwise(site, unit)
        case Convolution():
            return winograd(site, unit) if suits_winograd(site) else convolution(site, unit, Tiling())


def candidates(site: Site, unit: VectorUnit) -> Candidates:
    usual = offer(site, unit)
    if isinstance(usual, Declined) or usual.kernel not in ("vector.matmul", "vector.convolution", "vector.winograd"):
        return {}
    kernel = matmul if isinstance(site, Linear) else convolution

    def tiled(tiling: Tiling) -> Launch | None:
        try:
            return kernel(site, unit, tiling)  # type: ignore[arg-type]
        except StackError:
            return None

    return {name: partial(tiled, tiling) for name, tiling in _TILINGS.items()}


def _decline_batched(site: Batched) -> Declined | None:
    rows, columns, depth = (site.sizes[name].value or 64 for name in ("rows", "columns", "depth"))
    return Declined("the matrices are too small") if min(columns, depth) < 8 or rows * columns * depth < 4096 else None
