"""Plans for the GEMMs of linear layers, quantized ones too."""

import math
from collections.abc import Callable
from typing import Any

from anychip.core.records import replace
from anychip.core.target import TritonChip
from anychip.kernels.features import FLOATS, PACKINGS
from anychip.kernels.launch import Declined, Sizes, decline_overflow, is_long
from anychip.kernels.sites import MANY_ROWS, Band, Convolution, Linear, Site, Size
from anychip.kernels.triton import tilings
from anychip.kernels.triton.plan import PROCESSORS, Constant, KernelPlan, check_extents, is_hopper, precision
from anychip.kernels.triton.planner import in_bands, register_plans
from anychip.kernels.triton.tilings import GemmShape, Tiling
from anychip.weights.packing import Packing

ACTIVATIONS = "activation=relu|relu6|hardswish|gelu|gelu_tanh|quick_gelu|silu|tanh"
EPILOGUES = ("bias", ACTIVATIONS, "residual")
_PREFETCH = 8 << 20  # bytes. More is slower on an H100, and so is any for weights that are unpacked.
_FEATURES = (FLOATS, *EPILOGUES, *PACKINGS, "packing.rounds", "transposed", "gated", "wide_result", "unpacked")


def _bands(site: Linear, chip: TritonChip) -> list[Site]:
    product, rows = _product(site, chip), site.sizes["rows"]
    if rows.value:
        return []
    bands = tilings.bands(product.sums, product.kind, chip, rows.multiple, product.nibbles)
    if not site.unpacked:
        return in_bands(site, bands)
    few = filter(None, (band.shared_with(Band(0, MANY_ROWS)) for band in bands))
    return [*in_bands(replace(site, unpacked=False), few), replace(site, band=Band(MANY_ROWS))]


@register_plans(Linear, supports=_FEATURES, split=_bands, tunable=True)
def plans(site: Linear, chip: TritonChip) -> list[KernelPlan] | Declined:
    if declined := check_extents(rows=site.sizes["rows"].value, inputs=site.inputs, outputs=site.outputs):
        return declined
    if declined := decline_overflow(site.packing, site.inputs):
        return declined
    if site.unpacked:
        return _on_unpacked(site, chip)
    if site.gated and site.transposed:
        return Declined("a gate's matrix must have a row for each output")
    if site.packing and site.packing.rounds and site.packing.element == "fp8" and not is_hopper(chip):
        return Declined("the kernel for fp8 products needs sm_90")
    product = _product(site, chip)
    plan = _unpacking if site.packing and not site.packing.rounds else _direct
    ranked = tilings.ranked(product, chip)
    if site.packing and (site.dtype == "f32" or site.transposed):
        ranked = [tiling for tiling in ranked if not tiling.groups]
    if plan is _direct and _carries(site):
        ranked = [tiling for tiling in ranked if not tiling.resident and not tiling.groups and tiling.n <= 128]
    return [plan(site, product, tiling, chip) for tiling in ranked]


def _on_unpacked(site: Linear, chip: TritonChip) -> list[KernelPlan] | Declined:
    """The specialised kernel for floats. A tuner has no unpacked weight to race others on."""
    floats = plans(replace(site, packing=None, unpacked=False), chip)
    best = None if isinstance(floats, Declined) else next((plan for plan in floats if plan.in_gluon), None)
    if best is None:
        return Declined("no kernel for floats is quick enough to repay unpacking")
    return [replace(best, config=f"unpacked weights, {best.config}", reads={"weight": "unpacked"})]


def _carries(site: Linear, pieces: bool = False) -> bool:
    """Whether the sums need Kahan's summation.

    Sums of integers are exact, and TF32 is as coarse as f16. Split products are added a whole step at a time.
    """
    integers = site.packing and site.packing.element == "int8"
    return not integers and is_long(site.inputs, "f16" if site.tf32 or pieces else site.dtype)


def segment(step: int, dtype: str) -> int:
    """Steps of that many inputs between two carries of a long sum."""
    return max((256 if dtype == "f32" else 4096) // step, 1)


def depth(site: Linear | Convolution) -> int:
    """The products in one sum."""
    return site.inputs if isinstance(site, Linear) else site.channels // site.groups * site.down.taps * site.across.taps


def arithmetic(site: Linear | Convolution, chip: TritonChip, pieces: bool = True) -> str:
    return "ieee" if site.packing or not (pieces or site.tf32) else precision(site.dtype, site.tf32, depth(site), chip)


def kind(site: Linear | Convolution, chip: TritonChip) -> str:
    if site.packing and site.packing.rounds:
        return site.packing.element
    if site.dtype == "f32":
        return {"ieee": "f32", "tf32": "tf32"}.get(arithmetic(site, chip), "split")
    return "unpacked" if site.packing else "16 bits"


def _product(site: Linear, chip: TritonChip) -> GemmShape:
    rows = site.sizes["rows"].value or tilings.typical(site.band, site.sizes["rows"].multiple)
    step = 32 if kind(site, chip) == "unpacked" else 16 if site.packing else 4 if site.dtype == "f32" else 8
    aligned = site.inputs % step == 0 and not (site.transposed and site.outputs % step)
    sums, plain_result = site.outputs * (1 + site.gated), site.outputs % 8 == 0 and not site.wide_result
    nibbles = bool(site.packing and site.packing.per_word == 8)
    return GemmShape(rows, site.inputs, sums, kind(site, chip), aligned, False, site.gated, plain_result, nibbles)


def epilogue_buffers(site: Linear | Convolution, split: int = 1) -> dict[str, str | None]:
    """The last of a product's buffers."""
    return {
        "bias": site.dtype if site.bias else None,
        "residual": site.dtype if site.residual else None,
        "out": "f32" if isinstance(site, Linear) and site.wide_result else site.dtype,
        "parts": "f32" if split > 1 else None,
    }


def tiled(tiling: Tiling, programs: Callable[[Sizes], Any], **constants: Constant) -> dict[str, Any]:
    """The fields of a plan that follow from its tiling."""
    return {
        "constants": {**constants, "M": tiling.m, "N": tiling.n, "K": tiling.k, "SPLIT": tiling.split},
        "warps": tiling.warps,
        "stages": tiling.stages,
        "registers": tiling.registers,
        "programs": programs,
        "cluster": tiling.split,
        "second_result": (lambda sizes: programs(sizes) * (4 * tiling.m * tiling.n)) if tiling.split > 1 else None,
    }


def _shared(
    site: Linear, product: GemmShape, tiling: Tiling, chip: TritonChip, **constants: Constant
) -> dict[str, Any]:
    return tiled(
        tiling,
        lambda sizes: product.programs(tiling, sizes["rows"]),
        INPUTS=site.inputs,
        OUTPUTS=site.outputs,
        ACTIVATION=site.activation,
        ORDER="gated" if site.gated else None,
        ELEMENT=site.packing.element if site.packing else None,
        PRECISION=arithmetic(site, chip, tiling.pieces),
        **constants,
    )


def _steps_ahead(site: Linear, product: GemmShape, tiling: Tiling, chip: TritonChip) -> int:
    """How many of its steps' weights a program prefetches while the previous kernel ends.

    Few rows wait for their weights, and memory is idle while small kernels run.
    """
    rows = site.sizes["rows"].value or (site.band and site.band.max_work) or math.inf
    if not is_hopper(chip) or rows > tiling.m or site.transposed or tiling.resident or not product.aligned:
        return 0
    size = 1 if site.packing else 4 if site.dtype == "f32" else 2
    return max(_PREFETCH // (size * product.sums * tiling.split * tiling.k), 1)


def specialised(
    site: Linear | Convolution, tiling: Tiling, inputs: int, order: Constant, transposed: bool
) -> KernelPlan:
    element, scales = ("fp8", "f32") if site.packing else (site.dtype, None)
    buffers = {"x": element, "row_scales": scales, "weight": element, "scales": scales, **epilogue_buffers(site)}
    return KernelPlan(
        kernel="hopper_matmul",
        config=f"fp8 products, {tiling}" if site.packing else str(tiling),
        buffers={name: dtype for name, dtype in buffers.items() if name != "parts"},
        sizes={name: site.sizes.get(name, Size(1)) for name in ("rows", "batch", "out_height", "out_width")},
        constants={
            "INPUTS": inputs,
            "OUTPUTS": site.outputs,
            "ACTIVATION": site.activation,
            "ORDER": order,
            "TRANSPOSED": transposed,
            "M": tiling.m // tiling.groups,
            "N": tiling.n,
            "SHARING": tiling.groups,
            "STAGES": tiling.stages,
        },
        warps=tiling.warps,
        stages=1,
        programs=lambda _: PROCESSORS,
    )


def _direct(site: Linear, product: GemmShape, tiling: Tiling, chip: TritonChip) -> KernelPlan:
    if tiling.groups:
        return specialised(site, tiling, site.inputs, "gated" if site.gated else None, site.transposed)
    element = {"int8": "i8", "fp8": "fp8"}[site.packing.element] if site.packing else site.dtype
    scales = "f32" if site.packing else None
    steps = segment(tiling.k, site.dtype) if _carries(site, tiling.pieces) else 0
    ahead = _steps_ahead(site, product, tiling, chip)
    loading = {"TRANSPOSED": site.transposed, "RESIDENT": tiling.resident, "AHEAD": ahead}
    return KernelPlan(
        kernel="matmul",
        config=f"{site.packing.element} products, {tiling}" if site.packing else str(tiling),
        buffers={"x": element, "row_scales": scales, "weight": element, "scales": scales}
        | epilogue_buffers(site, tiling.split),
        sizes={"rows": site.sizes["rows"]},
        **_shared(site, product, tiling, chip, **loading, SEGMENT=steps),
    )


def codes_together(packing: Packing, dtype: str, tiling: Tiling, chip: TritonChip) -> int:
    """How many codes of 4 bits are unpacked at once, if several. Their scales must need no rounding."""
    paired_types = ("f16", "bf16") if is_hopper(chip) else ("f16",) * (not chip.is_amd)
    if packing.per_word != 8 or not packing.group or dtype not in paired_types or packing.scales not in ("bf16", dtype):
        return 0
    if packing.element == "fp4" and dtype == "f16":  # whose range is too small for MXFP4's scales
        return 0
    return 2 if is_hopper(chip) and tiling.wgmma else 8  # for wgmma a thread's bytes lie apart


def _unpacking(site: Linear, product: GemmShape, tiling: Tiling, chip: TritonChip) -> KernelPlan:
    packing = site.packing
    assert packing is not None
    run = math.gcd(packing.group, tiling.k)
    parts = {"weight": "i8", "scales": packing.scales, "zeros": "i8" if packing.zeros else None}
    return KernelPlan(
        kernel="packed_matmul",
        config=f"{packing.element} weights, {tiling}",
        buffers={"x": site.dtype, **parts, **epilogue_buffers(site, tiling.split)},
        sizes={"rows": site.sizes["rows"]},
        by_warp=tiling.by_warp,
        keeps_card=product.nibbles and tiling.m <= tilings.FEW_ROWS,
        **_shared(
            site,
            product,
            tiling,
            chip,
            GROUP=packing.group,
            RUN=run,
            TOGETHER=codes_together(packing, site.dtype, tiling, chip),
            STAGES=tiling.stages,
            TMA=tiling.tma,
        ),
    )
