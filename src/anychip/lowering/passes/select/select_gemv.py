"""What a linear layer asks of a kernel for one row, which also does the norm and the rounding of its input."""

from anychip.core.records import replace
from anychip.core.shapes import product
from anychip.kernels.gemv_site import Gemv
from anychip.lowering.ir.graph import Op, Value
from anychip.lowering.ir.matching import sole_producer
from anychip.ops.dequantize import QuantizedWeight
from anychip.ops.norm import NORM
from anychip.ops.round import ROUND


def gemv_request(op: Op) -> tuple[Gemv, dict[str, Value], Op | None] | None:
    """The site, its buffers and the norm that it does. There is none unless the rows vary and the weight is stored."""
    x, weight, bias, residual = op.args
    quantized = QuantizedWeight.of(weight)
    if isinstance(product(x.shape[:-1]), int) or not (quantized or weight.weight) or not _is_stored(bias):
        return None
    gated, packing = bool(op.attribute("gated")), quantized.packing if quantized else None
    inputs, outputs = weight.shape[1], weight.shape[0] // (1 + gated)
    epilogue = bias is not None, op.attribute("activation"), residual is not None, gated, op.result.dtype != x.dtype
    site = Gemv(x.dtype, {}, inputs, outputs, *epilogue, packing)
    buffers = {"weight": weight, "bias": bias, "residual": residual}
    if quantized:
        buffers |= {**quantized.parts, "weight": quantized.parts["codes"]}
    is_shared = len(x.users) > 1
    if packing and (rounding := x.made_by(ROUND.name)):
        x, buffers["multipliers"] = rounding.args
        if not _is_stored(buffers["multipliers"]):
            return None
        site = replace(site, packing=replace(packing, rounds=True), multipliers=buffers["multipliers"] is not None)
    if norm := None if is_shared else _own_norm(x):
        x, gain, _ = norm.args
        wide = {"wide_input": x.dtype != site.dtype, "wide_gain": gain is not None and gain.dtype != site.dtype}
        site, buffers["gain"] = replace(site, epsilon=norm.attribute("epsilon"), gain=gain is not None, **wide), gain
    return site, {"x": x, **{name: value for name, value in buffers.items() if value is not None}}, norm


def _own_norm(x: Value) -> Op | None:
    """An RMS norm that has no other reader, and no addition to do for others."""
    norm = sole_producer(x, NORM.name)
    if norm is None or norm.attribute("centered") or norm.args[2] is not None or NORM.absorbs(norm):
        return None
    types = {each.dtype for each in norm.args[:2] if each is not None}
    return norm if types <= {x.dtype, "f32"} and _is_stored(norm.args[1]) else None


def _is_stored(value: Value | None) -> bool:
    """The kernel reads such operands before the previous one has ended."""
    return value is None or bool(value.weight)
