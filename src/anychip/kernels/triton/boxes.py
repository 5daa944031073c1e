"""Plans for a convolution on Hopper whose tiles are boxes of pixels, so that TMA can load them."""

import itertools
import math

from anychip.core.records import replace
from anychip.core.sizes import ceil_div
from anychip.core.target import TritonChip
from anychip.kernels.sites import Convolution
from anychip.kernels.triton import matmul
from anychip.kernels.triton.plan import PROCESSORS, KernelPlan, is_hopper
from anychip.kernels.triton.tilings import GemmShape, Tiling
from anychip.kernels.triton.windows import PIXELS, window_constants

_STEP = 64  # channels
_TYPICAL = (1, 100, 100)  # where those of `PIXELS` are dynamic
# Microseconds on an H200 for a step, and for an epilogue.
_PACES = {
    Tiling(m, n, _STEP, 4, stages, resident=1, groups=groups): pace
    for (m, n, groups, stages), pace in {
        (128, 256, 2, 3): (0.6, 1.6),
        (192, 128, 3, 4): (0.45, 1.2),
        (128, 128, 2, 6): (0.3, 0.9),
        (128, 128, 1, 5): (0.32, 0.3),
        (128, 64, 2, 8): (0.25, 0.4),
    }.items()
}
_START = 3.5


def ranked(site: Convolution, product: GemmShape, chip: TritonChip) -> list[tuple[float, KernelPlan]]:
    """Each plan with its estimated time."""
    if not _suits(site, product, chip):
        return []
    found, steps = [], site.down.taps * site.across.taps * ceil_div(site.channels, _STEP)
    for tiling, (step, epilogue) in _PACES.items():
        box = _box(site, tiling.m // tiling.groups)
        tiles = product.programs(replace(tiling, resident=0), round(product.rows * _waste(site, box)))
        time = _START + ceil_div(tiles, PROCESSORS) * (steps * step * _overhang(site, tiling) + epilogue)
        found += [(time, _plan(site, tiling, box))] * (tiling.n < 2 * max(site.outputs, 64))
    return found


def _overhang(site: Convolution, tiling: Tiling) -> float:
    """TMA is slow to fill in much of a block with zeros."""
    far = max(site.down.padding, site.across.padding) > 4
    return 1.4 if site.channels % _STEP or site.outputs < tiling.n or far else 1.0


def _suits(site: Convolution, product: GemmShape, chip: TritonChip) -> bool:
    """With a stride, what lies past an axis's end is a neighbour and not zero, so no step may reach there."""
    whole = site.sizes["height"].divisible_by(site.down.stride) and site.sizes["width"].divisible_by(site.across.stride)
    dense = (
        site.dtype != "f32" and not site.packing and site.groups == 1 and not site.pointwise and site.channels >= _STEP
    )
    fits = site.channels % (_STEP if site.across.stride > 1 else 8) == 0 and product.plain_result
    return is_hopper(chip) and dense and whole and fits


def _waste(site: Convolution, box: tuple[int, ...]) -> float:
    sizes = (site.sizes[name].value or typical for name, typical in zip(PIXELS, _TYPICAL, strict=True))
    return math.prod(ceil_div(size, side) * side / size for size, side in zip(sizes, box, strict=True))


def _box(site: Convolution, pixels: int) -> tuple[int, ...]:
    """The one that overhangs the images least, and then has the fewest images and the longest lines."""
    sides = [1 << n for n in range(pixels.bit_length())]
    boxes = (box for box in itertools.product(sides, repeat=3) if math.prod(box) == pixels)
    return min(boxes, key=lambda box: round(_waste(site, box), 3))


def _plan(site: Convolution, tiling: Tiling, box: tuple[int, ...]) -> KernelPlan:
    buffers = {"x": site.dtype, "weight": site.dtype, **matmul.epilogue_buffers(site)}
    shape = {"INPUTS": site.channels, "OUTPUTS": site.outputs, "N": tiling.n}
    return KernelPlan(
        kernel="hopper_convolution",
        config=str(tiling),
        buffers={name: dtype for name, dtype in buffers.items() if name != "parts"},
        sizes=site.sizes,
        constants={**window_constants(site), **shape, "BOX": box, "SHARING": tiling.groups, "STAGES": tiling.stages},
        warps=tiling.warps,
        stages=1,
        programs=lambda _: PROCESSORS,
    )
