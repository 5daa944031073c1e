"""Rewrite every quantized op as a float op between `DequantizeLinear` and `QuantizeLinear`, the QDQ form.

So there is one place that rounds, and one that finds the weights whose codes our kernels can read. A rule takes a
node's inputs, by name, and then its attributes.
"""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any

from onnx import TensorProto, helper

from anychip.core.sizes import ceil_div
from anychip.models.onnx import editing, reading
from anychip.models.onnx.editing import Expansion

_ORT = "com.microsoft."
_UNSIGNED = {2: TensorProto.UINT2, 4: TensorProto.UINT4, 8: TensorProto.UINT8}


def rewrite(graph: Any, types: dict[str, Any]) -> None:
    """`types` has the tensor behind each constant's name."""
    if any(node.op_type in ("MatMulInteger", "ConvInteger") for node in graph.node):
        _join_scales(graph, types)
    if not any(reading.kind(node) in RULES for node in graph.node):
        return
    nodes = []
    for node in graph.node:
        if (rule := RULES.get(reading.kind(node))) is None:
            nodes.append(node)
            continue
        e, given, parameters = Expansion(node), editing.attributes(node), inspect.signature(rule).parameters
        for name in given:
            e.require(name in parameters or "others" in parameters, f"the attribute {name}")
        rule(e, *node.input, **given, **{"constants": types} if "constants" in parameters else {})
        nodes += e.finished()
    editing.set_nodes(graph, nodes)


def _join_scales(graph: Any, constants: dict[str, Any]) -> None:
    """`Cast(integer product) * (input's scale * weight's scale)` becomes a float product of dequantized operands."""
    makers, nodes = {name: node for node in graph.node for name in node.output}, []

    def made_by(name: str, *kinds: str) -> Any:
        return maker if (maker := makers.get(name)) and reading.kind(maker) in kinds else None

    for node in graph.node:
        nodes.append(node)
        for left, right in (node.input, node.input[::-1]) if reading.kind(node) == "Mul" else ():
            cast, scales = made_by(left, "Cast"), made_by(right, "Mul")
            product = cast and made_by(cast.input[0], "MatMulInteger", "ConvInteger")
            if not product or not scales or editing.attributes(cast)["to"] != TensorProto.FLOAT:
                continue
            x, weight, x_zero, weight_zero = [*product.input, "", ""][:4]
            dynamic = made_by(x, "DynamicQuantizeLinear")
            others = [name for name in scales.input if dynamic and name != dynamic.output[1]]
            if len(others) != 1 or others[0] not in constants or weight not in constants:
                continue
            is_matmul, shape = product.op_type == "MatMulInteger", list(constants[others[0]].dims)
            if shape in ([], [1]) or (is_matmul and shape == constants[weight].dims[-1:]):
                e = Expansion(helper.make_node("Mul", [], node.output, product.name))
                operands = (
                    _floats(e, x, dynamic.output[1], x_zero),
                    _floats(e, weight, others[0], weight_zero, -is_matmul),
                )
                e.add("MatMul" if is_matmul else "Conv", *operands, **editing.attributes(product))
                nodes[-1:] = e.finished()
    editing.set_nodes(graph, nodes)
    editing.drop_unread(graph, ("Mul", "Cast", "MatMulInteger", "ConvInteger"))


def _floats(e: Expansion, codes: str, scale: str, zero: str, axis: int = 0) -> str:
    return e.add("DequantizeLinear", codes, scale, zero, axis=axis, output_dtype=TensorProto.FLOAT)


def _matmul(e: Expansion, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, *result: str) -> None:
    product = e.add("MatMul", _floats(e, a, a_scale, a_zero, -2), _floats(e, b, b_scale, b_zero, -1))
    e.add("QuantizeLinear", product, *result, axis=-2)


def _convolution(
    e: Expansion, x: str, x_scale: str, x_zero: str, w: str, w_scale: str, w_zero: str, y_scale: str, y_zero: str,
    bias: str = "", *, channels_last: int = 0, **others: Any,
) -> None:  # fmt: skip
    e.require(not channels_last, "channels_last")
    bias = bias and _floats(e, bias, e.add("Mul", x_scale, w_scale), "")
    y = e.add("Conv", _floats(e, x, x_scale, x_zero), _floats(e, w, w_scale, w_zero), bias, **others)
    e.add("QuantizeLinear", y, y_scale, y_zero)


def _gemm(
    e: Expansion, a: str, a_scale: str, a_zero: str, b: str, b_scale: str, b_zero: str, c: str = "", y_scale: str = "",
    y_zero: str = "", *, alpha: float = 1.0, transA: int = 0, transB: int = 0,
) -> None:  # fmt: skip
    c = c and _floats(e, c, e.add("Mul", a_scale, b_scale), "", -1)
    operands = _floats(e, a, a_scale, a_zero), _floats(e, b, b_scale, b_zero, 0 if transB else 1), c
    y = e.add("Gemm", *operands, alpha=alpha, beta=alpha, transA=transA, transB=transB)
    if y_scale:
        e.add("QuantizeLinear", y, y_scale, y_zero)


def _to_float(
    e: Expansion, a: str, b: str, a_scale: str, b_scale: str, a_zero: str = "", b_zero: str = "", bias: str = ""
) -> None:
    a, b = (
        e.add("DequantizeLinear", a, a_scale, a_zero, axis=-1),
        e.add("DequantizeLinear", b, b_scale, b_zero, axis=-1),
    )
    product = e.add("MatMul", a, b)
    if bias:
        e.add("Add", product, bias)


def _dynamic_matmul(e: Expansion, a: str, b: str, b_scale: str, b_zero: str = "", bias: str = "") -> None:
    codes = e.add("DynamicQuantizeLinear", a)
    e.nodes[-1].output.extend([f"{codes}:scale", f"{codes}:zero"])
    _to_float(e, codes, b, f"{codes}:scale", b_scale, f"{codes}:zero", b_zero, bias)


def _attention(
    e: Expansion, x: str, weight: str, bias: str, x_scale: str, weight_scale: str, mask: str = "", x_zero: str = "",
    weight_zero: str = "", past: str = "", **others: Any,
) -> None:  # fmt: skip
    _to_float(e, x, weight, x_scale, weight_scale, x_zero, weight_zero, bias)
    e.add("anychip.ProjectedAttention", e.nodes[-1].output[0], mask, past, **others)


def _embed(e: Expansion, ids: str, segment_ids: str, *inputs: str, **others: Any) -> None:
    """Three tables, gamma and beta, and the mask. Then come the scales of those five, and their zero points."""
    codes, mask, scales, zeros = inputs[:5], inputs[5], inputs[6:11], inputs[11:]
    parts = [each[0] and _floats(e, *each) for each in zip(codes, scales, zeros, strict=True)]
    e.add(f"{_ORT}EmbedLayerNormalization", ids, segment_ids, *parts, mask, **others)


def _plain(kind: str, e: Expansion, *inputs: str, channels_last: int = 0, **others: Any) -> None:
    """An op whose operands each come with a scale and a zero point, as its result then does."""
    e.require(not channels_last, "channels_last")
    first, count = int(kind == "Where"), 2 if kind in ("Add", "Mul", "Where") else 1
    rest = [*inputs[first:], ""]
    operands = [_floats(e, *rest[3 * n : 3 * n + 3]) for n in range(count)]  # type: ignore[arg-type]
    _like(e, e.add(kind, *inputs[:first], *operands, **others), *rest[3 * count : 3 * count + 2])


def _like(e: Expansion, y: str, scale: str, zero: str) -> None:
    e.require(zero, "leaving out the output's zero point")
    e.add("QuantizeLinear", y, scale, zero)


def _softmax(
    e: Expansion, x: str, scale: str, zero: str, y_scale: str, y_zero: str, *, axis: int = -1, opset: int
) -> None:
    _like(e, e.add("anychip.Softmax", _floats(e, x, scale, zero), axis=axis, opset=opset), y_scale, y_zero)


def _concat(e: Expansion, scale: str, zero: str, *inputs: str, axis: int) -> None:
    parts = [_floats(e, inputs[n], inputs[n + 1], inputs[n + 2]) for n in range(0, len(inputs), 3)]
    _like(e, e.add("Concat", *parts, axis=axis), scale, zero)


def _blocks(
    e: Expansion, octets: str, scales: str, zeros: str, bits: int, block: int, shape: list[int], row: int
) -> str:
    """A matrix of unsigned codes with a scale for each `block` of a row. `zeros` are packed, or else in the middle."""
    grid, per_byte = [shape[0], ceil_div(shape[1], block)], 8 // bits
    codes = e.add("anychip.Unpack", octets, element=_UNSIGNED[bits], shape=shape, row=row)
    if zeros:
        zeros = e.add(
            "anychip.Unpack", zeros, element=_UNSIGNED[bits], shape=grid, row=ceil_div(grid[1], per_byte) * per_byte
        )
    else:
        zeros = e.add("Constant", value=helper.make_tensor("", TensorProto.UINT8, [], [1 << (bits - 1)]))
    scales = e.add("Reshape", scales, e.add("Constant", value_ints=grid))
    return e.add("DequantizeLinear", codes, scales, zeros, axis=1, block_size=block)


def _n_bits(
    e: Expansion, a: str, b: str, scales: str, zeros: str = "", g_idx: str = "", bias: str = "", *, constants: Any,
    K: int, N: int, block_size: int, bits: int = 4, accuracy_level: int = 0, weight_prepacked: int = 0,
) -> None:  # fmt: skip
    """`accuracy_level` is the least that the inputs may be rounded to. They are not rounded at all."""
    e.require(not g_idx, "the input g_idx")
    e.require(not weight_prepacked, "weight_prepacked")
    e.require(bits in _UNSIGNED, f"bits={bits}")
    e.require(not zeros or zeros in constants, "a zero_points input that is not constant")
    is_real, groups = zeros and constants[zeros].data_type != TensorProto.UINT8, ceil_div(K, block_size)
    weight = _blocks(e, b, scales, "" if is_real else zeros, bits, block_size, [N, K], groups * block_size)
    if is_real:
        codes, scales, _ = e.nodes.pop().input
        zeros = e.add("Reshape", zeros, e.add("Constant", value_ints=[N, groups]))
        weight = e.add("DequantizeLinear", codes, scales, zeros, axis=1, block_size=block_size)
    e.add("Gemm", a, weight, bias, transB=1)


def _gather_blocks(
    e: Expansion, data: str, indices: str, scales: str, zeros: str = "", *, constants: Any,
    bits: int = 4, block_size: int = 128, gather_axis: int = 0, quantize_axis: int = 1,
) -> None:  # fmt: skip
    e.require(data in constants, "a data input that is not constant")
    e.require(block_size, "block_size=0")
    if constants[data].data_type == TensorProto.UINT8:
        e.require(bits in _UNSIGNED, f"bits={bits}")
        e.require(len(constants[data].dims) == 2 and quantize_axis in (1, -1), "uint8 data other than a matrix of rows")
        rows, width = constants[data].dims[0], constants[data].dims[1] * 8 // bits
        table = _blocks(e, data, scales, zeros, bits, block_size, [rows, width], width)
    else:
        table = e.add("DequantizeLinear", data, scales, zeros, axis=quantize_axis, block_size=block_size)
    e.add("Gather", table, indices, axis=gather_axis)


def _standard(kind: str, e: Expansion, *inputs: str, **others: Any) -> None:
    e.add(kind, *inputs, **others)


_PLAIN = ("Add", "Mul", "Where", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
RULES: dict[str, Callable[..., None]] = {
    "QLinearMatMul": _matmul,
    "QLinearConv": _convolution,
    f"{_ORT}QLinearConv": _convolution,
    f"{_ORT}QGemm": _gemm,
    f"{_ORT}QAttention": _attention,
    f"{_ORT}QEmbedLayerNormalization": _embed,
    f"{_ORT}QLinearSoftmax": _softmax,
    f"{_ORT}QLinearConcat": _concat,
    f"{_ORT}MatMulIntegerToFloat": _to_float,
    f"{_ORT}DynamicQuantizeMatMul": _dynamic_matmul,
    f"{_ORT}MatMulNBits": _n_bits,
    f"{_ORT}GatherBlockQuantized": _gather_blocks,
    **{f"{_ORT}QLinear{kind}": partial(_plain, kind) for kind in _PLAIN},
    **{f"{_ORT}{kind}": partial(_standard, kind) for kind in ("QuantizeLinear", "DequantizeLinear")},
}
