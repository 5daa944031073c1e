"""Linear layers, with float or quantized weights."""

import math

from anychip.core.records import replace
from anychip.core.target import Spirv
from anychip.kernels.dsl.shader import Shader
from anychip.kernels.dsl.values import Value
from anychip.kernels.features import FLOATS, PACKINGS
from anychip.kernels.launch import MAX_CHAIN, Declined, Launch
from anychip.kernels.registry import register
from anychip.kernels.sites import Linear
from anychip.kernels.spirv.codes import PackedMatrix, rounded_inputs
from anychip.kernels.spirv.gemm import bands, gemm, row_limit
from anychip.kernels.spirv.gemv import gemv
from anychip.kernels.spirv.products import EPILOGUES, Epilogue, Finish, Product, Side, dense, turned

_SMALL, _SHORT, _LARGE = 128 * 128, 256, 1 << 22  # weights, inputs and weights
_FEATURES = (FLOATS, *EPILOGUES, *PACKINGS, "packing.rounds", "transposed", "wide_result")


def _decline(site: Linear, family: Spirv) -> Declined | None:
    if (packing := site.packing) is None:
        return (
            Declined("the matrix is too small")
            if site.inputs * site.outputs < _SMALL and site.inputs < _SHORT
            else None
        )
    if packing.rounds and (packing.element != "int8" or packing.group or packing.zeros or not family.integer_dot):
        return Declined("only int8 codes with a scale for each row are multiplied as integers")
    return Declined("its quantized matrix is transposed") if site.transposed else None


def _gemv_limits(site: Linear) -> list[int]:
    """The most rows for a team that takes one, and for one that takes four. Those gain only on a large weight."""
    if site.transposed or site.inputs > 4 * MAX_CHAIN:
        return []
    return [2, 32] if site.inputs * site.outputs >= _LARGE else [4]


def _bands(site: Linear, family: Spirv) -> list[Linear]:
    if site.sizes["rows"].value or _decline(site, family):
        return []
    limits = sorted({*_gemv_limits(site), row_limit(_product(site), family)})
    return [replace(site, band=band) for band in bands(limits, site.sizes["rows"].multiple)]


@register(Linear, "spirv", supports=_FEATURES, split=_bands, version=2)
def matmul(site: Linear, family: Spirv) -> Launch | Declined:
    if declined := _decline(site, family):
        return declined
    rows = site.sizes["rows"].value or (site.band and site.band.max_work) or math.inf
    for height, limit in zip((1, 4), _gemv_limits(site), strict=False):
        if rows <= limit:
            return gemv(site, family, height)
    return gemm(_product(site), family, site.band)


def _product(site: Linear) -> Product:
    def bind(f: Shader, width: int) -> tuple[Side, Side, Finish]:
        rows, inputs, outputs = f.size("rows"), site.inputs, site.outputs
        if site.packing and site.packing.rounds:
            left, row_scales = (
                rounded_inputs(f, f.buffer("x", "i32"), rows, inputs, width),
                f.buffer("row_scales", "f32"),
            )
        else:
            x, row_scales = f.buffer("x", site.dtype, math.gcd(inputs, width)), None
            left = dense(x, lambda _: 0, inputs, rows, inputs, width)
        if packed := site.packing and PackedMatrix(f, site.packing, inputs):
            right = packed.side(outputs, width, site.dtype)
        else:
            stride, order = (outputs, turned) if site.transposed else (inputs, dense)
            weight = f.buffer("weight", site.dtype, math.gcd(stride, width))
            right = order(weight, lambda _: 0, stride, outputs, inputs, width)
        epilogue = Epilogue(f, site, math.gcd(outputs, width))

        def finish(_: Value, row: Value, column: Value, sums: list[Value]) -> None:
            sums = [four * row_scales.load(row) for four in sums] if row_scales else sums
            epilogue.put(row, 0, column, outputs, packed.scaled(0, column, outputs, sums) if packed else sums)

        return left, right, finish

    return Product(
        "matmul",
        site.dtype,
        site.sizes,
        lambda _: 1,
        lambda n: n["rows"],
        lambda _: site.outputs,
        site.inputs,
        bind,
        bool(site.packing),
    )
