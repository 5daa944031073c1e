"""Plans for convolution, as an implicit GEMM (im2col while loading) or depthwise."""

from anychip.core.records import replace
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS, SLIDES
from anychip.kernels.launch import Declined, decline_overflow
from anychip.kernels.sites import Convolution, Site, Size, Slide
from anychip.kernels.triton import boxes, matmul, tilings
from anychip.kernels.triton.plan import KernelPlan, check_extents
from anychip.kernels.triton.planner import in_bands, register_plans
from anychip.kernels.triton.tilings import GemmShape, Tiling
from anychip.kernels.triton.windows import (
    PIXELS,
    count_pixels,
    decline_window,
    min_pixels,
    window_constants,
    window_plan,
)
from anychip.weights.layouts import Layout

_BY_TAP = {"weight": Layout(panel=1)}  # [outputs, height, width, channels]
_JOINED_CHANNELS = 32
_PACKINGS = ("packing", "packing.element=int8", "packing.rounds")
_FEATURES = (FLOATS, *SLIDES, *matmul.EPILOGUES, "groups", "residual_first", "unpadded", *_PACKINGS)


def _bands(site: Convolution, chip: TritonChip) -> list[Site]:
    if _is_static(site) or _is_depthwise(site):
        return []
    found = tilings.bands(site.outputs, _kind(site, chip), chip, max(min_pixels(site), tilings.FEW_ROWS + 1))
    return in_bands(site, found) if len(found) > 1 else []


@register_plans(Convolution, supports=_FEATURES, split=_bands, tunable=True)
def plans(site: Convolution, chip: TritonChip) -> list[KernelPlan] | Declined:
    if declined := check_extents(outputs=site.outputs) or decline_window(site, site.channels // site.groups):
        return declined
    if site.packing and site.groups > 1:
        return Declined("a quantized convolution must have one group")
    if declined := decline_overflow(site.packing, matmul.depth(site)):
        return declined
    if _is_depthwise(site):
        return [window_plan(site)]
    product = _product(site := _in_patches(site), chip)
    ranked = tilings.ranked(product, chip)
    if _joined(site) > 1:  # a step that spans two taps is gathered slowly
        ranked.sort(key=lambda tiling: tiling.k > _JOINED_CHANNELS)
    found = [_convolution(site, product, tiling, chip) for tiling in ranked]
    gathering = tilings.microseconds(ranked[0], product)
    for time, plan in sorted(boxes.ranked(site, product, chip), key=lambda pair: -pair[0]):
        found.insert(0 if time < gathering else len(found) - 1, replace(plan, layouts=_BY_TAP))
    return found


def _joined(site: Convolution) -> int:
    """How many small groups are multiplied as one, by a block-diagonal matrix, so that they fill a tile."""
    most = _JOINED_CHANNELS * site.groups // max(site.channels, site.outputs)
    return max(n for n in range(1, max(most, 1) + 1) if site.groups % n == 0)


def _is_depthwise(site: Convolution) -> bool:
    return site.channels == site.outputs == site.groups


def _in_patches(site: Convolution) -> Convolution:
    """Where windows lie side by side, each line of one is read as a single pixel with more channels."""
    taps, width = site.across.taps, site.sizes["width"].value
    if (
        site.groups > 1
        or site.packing
        or site.across != Slide(taps, taps)
        or not site.unpadded
        or not width
        or width % taps
    ):
        return site
    sizes = {**site.sizes, "width": Size(width // taps)}
    return replace(site, sizes=sizes, channels=site.channels * taps, across=Slide(1))


def _is_static(site: Convolution) -> bool:
    return all(site.sizes[name].value for name in PIXELS)


def _product(site: Convolution, chip: TritonChip) -> GemmShape:
    rows = min_pixels(site) if _is_static(site) else tilings.typical(site.band, max(min_pixels(site), 49))
    groups, taps = site.groups // _joined(site), site.down.taps * site.across.taps
    shape = rows * groups, taps * site.channels // groups, site.outputs // groups, _kind(site, chip)
    aligned = site.channels // groups % (16 if site.packing else 4 if site.dtype == "f32" else 8) == 0
    gathered = not site.pointwise or _widens(site)
    return GemmShape(*shape, aligned, gathered, plain_result=site.outputs % 8 == 0)


def _widens(site: Convolution) -> bool:
    """Whether its weights' codes are multiplied as floats."""
    return bool(site.packing and not site.packing.rounds)


def _kind(site: Convolution, chip: TritonChip) -> str:
    return ("f32" if site.dtype == "f32" else "16 bits") if _widens(site) else matmul.kind(site, chip)


def _convolution(site: Convolution, product: GemmShape, tiling: Tiling, chip: TritonChip) -> KernelPlan:
    if tiling.groups:
        return replace(
            matmul.specialised(site, tiling, site.channels, window_constants(site)["ORDER"], False), layouts=_BY_TAP
        )
    groups = site.groups // _joined(site)
    rounds = bool(site.packing and site.packing.rounds)
    buffers = {"x": "i8" if rounds else site.dtype, "row_scales": "f32" if rounds else None}
    buffers |= {"weight": "i8" if site.packing else site.dtype, "scales": "f32" if site.packing else None}
    return KernelPlan(
        kernel="convolution",
        config=f"int8 {'products' if rounds else 'weights'}, {tiling}" if site.packing else str(tiling),
        buffers=buffers | matmul.epilogue_buffers(site, tiling.split),
        sizes=site.sizes,
        layouts={} if site.packing else _BY_TAP,
        **matmul.tiled(
            tiling,
            lambda sizes: product.programs(tiling, count_pixels(sizes)) * groups,
            **window_constants(site),
            CHANNELS=site.channels // groups,
            OUTPUTS=product.sums,
            GROUPS=groups,
            JOINED=_joined(site),
            POINTWISE=not product.gathered,
            PRECISION=matmul.arithmetic(site, chip, tiling.pieces),
            RESIDENT=tiling.resident,
        ),
    )
