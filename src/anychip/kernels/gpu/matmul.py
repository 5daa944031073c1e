"""Plans for linear layers, quantized ones too."""

import math
from collections.abc import Callable
from typing import Any

from anychip.kernels.gpu import tilings
from anychip.kernels.gpu.plan import Constant, Plan, check_extents, is_hopper, precision
from anychip.kernels.gpu.tilings import Product, Tiling
from anychip.kernels.launch import Declined, Sizes
from anychip.kernels.sites import Band, Convolution, Linear
from anychip.targets.target import TritonChip


def plans(site: Linear, chip: TritonChip) -> list[Plan] | Declined:
    if declined := check_extents(rows=site.sizes["rows"].value, inputs=site.inputs, outputs=site.outputs):
        return declined
    if site.packing and site.packing.rounds and site.packing.element == "fp8" and not is_hopper(chip):
        return Declined("the kernel for fp8 products needs sm_90")
    product = _product(site, chip)
    plan = _unpacking if site.packing and not site.packing.rounds else _direct
    return [plan(site, product, tiling, chip) for tiling in tilings.ranked(product, chip)]


def bands(site: Linear, chip: TritonChip) -> list[Band]:
    product = _product(site, chip)
    return [] if site.sizes["rows"].value else tilings.bands(product.sums, product.kind, chip)


def kind(site: Linear | Convolution, chip: TritonChip) -> str:
    if site.packing and site.packing.rounds:
        return "8 bits"
    if site.dtype == "f32":
        return "tf32" if precision(site.tf32, chip) == "tf32" and not site.packing else "f32"
    return "unpacked" if site.packing else "16 bits"


def _product(site: Linear, chip: TritonChip) -> Product:
    rows = site.sizes["rows"].value or tilings.typical(site.band, 1)
    step = 32 if kind(site, chip) == "unpacked" else 16 if site.packing else 8
    aligned = site.inputs % step == 0 and not (site.transposed and site.outputs % step)
    irregular = site.gated and site.transposed
    return Product(rows, site.inputs, site.outputs * (1 + site.gated), kind(site, chip), aligned, irregular)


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
        "programs": programs,
        "cluster": tiling.split,
        "second_result": (lambda sizes: programs(sizes) * (4 * tiling.m * tiling.n)) if tiling.split > 1 else None,
    }


def _shared(site: Linear, product: Product, tiling: Tiling, chip: TritonChip, **constants: Constant) -> dict[str, Any]:
    return tiled(
        tiling,
        lambda sizes: product.programs(tiling, sizes["rows"]),
        INPUTS=site.inputs,
        OUTPUTS=site.outputs,
        ACTIVATION=site.activation,
        ORDER="gated" if site.gated else None,
        ELEMENT=site.packing.element if site.packing else None,
        PRECISION=precision(product.kind == "tf32", chip),
        **constants,
    )


def _direct(site: Linear, product: Product, tiling: Tiling, chip: TritonChip) -> Plan:
    element = {"int8": "i8", "fp8": "fp8"}[site.packing.element] if site.packing else site.dtype
    scales = "f32" if site.packing else None
    return Plan(
        kernel="matmul",
        config=f"{site.packing.element} products, {tiling}" if site.packing else str(tiling),
        buffers={"x": element, "row_scales": scales, "weight": element, "scales": scales}
        | epilogue_buffers(site, tiling.split),
        sizes={"rows": site.sizes["rows"]},
        **_shared(site, product, tiling, chip, TRANSPOSED=site.transposed, RESIDENT=tiling.resident),
    )


def _unpacking(site: Linear, product: Product, tiling: Tiling, chip: TritonChip) -> Plan:
    packing = site.packing
    assert packing is not None
    run = math.gcd(packing.group, tiling.k)
    pairs = packing.element == "int4" and site.dtype != "f32" and is_hopper(chip)
    parts = {"weight": "i8", "scales": packing.scales, "zeros": "i8" if packing.zeros else None}
    return Plan(
        kernel="packed_matmul",
        config=f"{packing.element} weights, {tiling}",
        buffers={"x": site.dtype, **parts, **epilogue_buffers(site, tiling.split)},
        sizes={"rows": site.sizes["rows"]},
        **_shared(site, product, tiling, chip, GROUP=packing.group, RUN=run, PAIRS=pairs, STAGES=tiling.stages),
    )
