"""A copy of a graph that ONNX Runtime runs as it is meant on any CPU, and that shows the values that it rounds."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from onnx import TensorProto, ValueInfoProto, helper

from anychip.models.onnx import editing, noise, reading
from anychip.models.onnx.editing import Expansion

_ORT = "com.microsoft."
# Where a product of codes has its weight, that one's zero point, and the other operand's zero point.
_PRODUCTS = {
    "MatMulInteger": (1, 3, 2),
    **dict.fromkeys(("QLinearMatMul", "QLinearConv", f"{_ORT}QGemm"), (3, 5, 2)),
    f"{_ORT}QAttention": (1, 7, 6),
    f"{_ORT}MatMulIntegerToFloat": (1, 5, 4),
    f"{_ORT}DynamicQuantizeMatMul": (1, 3, None),
}


def checkable(path: Path, watched: Collection[str], exact_sigmoids: bool = False) -> bytes | None:
    """The changed model, which also returns those of `watched` that it has. `None` if the file will do.

    ONNX Runtime's own sigmoid is off by 1e-7, which is much of a small probability.
    """
    model = reading.read(path)
    graph, opset = model.graph, max((each.version for each in model.opset_import if not each.domain), default=0)
    constants = {name: tensor for each in editing.graphs(graph) for name, tensor in reading.constants(each).items()}
    plain = (node for node in graph.node if node.op_type not in ("QuantizeLinear", "DynamicQuantizeLinear"))
    shown = {name for node in plain for name in node.output if name in watched} - {x.name for x in graph.output}
    graph.output.extend(ValueInfoProto(name=name) for name in sorted(shown))
    changed = bool(shown)
    for each in editing.graphs(graph):
        if any(new := [_replacement(node, constants, opset, exact_sigmoids) for node in each.node]):
            editing.set_nodes(each, [x for node, its in zip(each.node, new, strict=True) for x in its or [node]])
            changed = True
    return model.SerializeToString() if changed else None


def _replacement(node: Any, constants: dict[str, Any], opset: int, exact_sigmoids: bool) -> list[Any] | None:
    e, kind = Expansion(node), reading.kind(node)
    if kind == f"{_ORT}MatMulNBits":  # at a higher level, ONNX Runtime may round the inputs
        e.add(kind, *node.input, **editing.attributes(node) | {"accuracy_level": 1})
    elif kind == "Sigmoid" and exact_sigmoids:
        e.add("Exp", e.add("Neg", e.add("Softplus", e.add("Neg", *node.input))))
    elif kind in noise.KINDS:
        _fixed_noise(e, node)
    elif kind in _PRODUCTS:
        _unsigned(e, node, constants)
    elif kind.removeprefix(_ORT) in _GPU_ONLY:
        _GPU_ONLY[node.op_type](e, opset, *node.input, **editing.attributes(node))
    for inner in e.nodes:
        inner.name = ""  # ONNX Runtime refuses two alike
    return e.finished() if e.nodes else None


def _unsigned(e: Expansion, node: Any, constants: dict[str, Any]) -> None:
    """Shift signed weights by 128. Without VNNI, ONNX Runtime 1.32 saturates their products with unsigned inputs."""
    (weight, zero, other), inputs = _PRODUCTS[reading.kind(node)], [*node.input, *[""] * 8]

    def is_signed(position: int | None) -> bool:
        tensor = constants.get(inputs[position]) if position else None
        return tensor is not None and tensor.data_type == TensorProto.INT8

    if is_signed(weight) and not is_signed(other) and (other is None or inputs[other]):
        shift = e.add("Constant", value=helper.make_tensor("", TensorProto.INT32, [], [128]))
        for n in (weight, zero):
            shifted = e.add("Add", e.add("Cast", inputs[n], to=TensorProto.INT32), shift) if inputs[n] else shift
            inputs[n] = e.add("Cast", shifted, to=TensorProto.UINT8)
        e.add(reading.kind(node), *inputs[: max(len(node.input), zero + 1)], **editing.attributes(node))


def _integers(e: Expansion, *values: int) -> str:
    return e.add("Constant", value=helper.make_tensor("", TensorProto.INT64, [len(values)], values))


def _fixed_noise(e: Expansion, node: Any) -> None:
    """The same op, with no spread to speak of. ONNX Runtime aborts at a scale of 0."""
    value = noise.fixed_value(attributes := editing.attributes(node))
    narrowed = {"mean": value, "scale": 1e-30} if "Normal" in node.op_type else {"low": value, "high": value}
    e.add(node.op_type, *node.input, **attributes | narrowed)


def _group_norm(
    e: Expansion, opset: int, x: str, gamma: str, beta: str, *,
    activation: int, groups: int, channels_last: int = 1, epsilon: float = 1e-5,
) -> None:  # fmt: skip
    y = e.add("Cast", e.add("Transpose", x, perm=[0, 3, 1, 2]) if channels_last else x, to=TensorProto.FLOAT)
    one, zero = (
        e.add("Constant", value=helper.make_tensor("", TensorProto.FLOAT, [groups], [n] * groups)) for n in (1, 0)
    )
    normal = e.add(
        "InstanceNormalization", e.add("Reshape", y, _integers(e, 0, groups, -1)), one, zero, epsilon=epsilon
    )
    y = e.add("Transpose", e.add("Reshape", normal, e.add("Shape", y)), perm=[0, 2, 3, 1])
    y = e.add(
        "Add", e.add("Mul", y, e.add("Cast", gamma, to=TensorProto.FLOAT)), e.add("Cast", beta, to=TensorProto.FLOAT)
    )
    y = e.add("Mul", y, e.add("Sigmoid", y)) if activation else y
    y = y if channels_last else e.add("Transpose", y, perm=[0, 3, 1, 2])
    if opset >= 15:
        e.add("CastLike", y, x)


def _channels_last(e: Expansion, opset: int, x: str, weight: str, *bias: str, **geometry: Any) -> None:
    x, weight = (e.add("Transpose", each, perm=[0, 3, 1, 2]) for each in (x, weight))
    e.add("Transpose", e.add("Conv", x, weight, *bias, **geometry), perm=[0, 2, 3, 1])


def _gated_gelu(e: Expansion, opset: int, x: str, bias: str) -> None:
    halves = e.add("Reshape", e.add("Add", x, bias), _integers(e, 0, 0, 2, -1))
    values, gates = (e.add("Gather", halves, e.add("Constant", value_int=n), axis=2) for n in (0, 1))
    e.add("Mul", values, e.add(f"{_ORT}Gelu", gates))


# ONNX Runtime has these for GPUs alone, so the check runs them as standard ops.
_GPU_ONLY: dict[str, Callable[..., Any]] = {
    "GroupNorm": _group_norm,
    "NhwcConv": _channels_last,
    "BiasSplitGelu": _gated_gelu,
    "BiasAdd": lambda e, opset, *terms: e.add("Sum", *terms),
    "GemmFastGelu": lambda e, opset, x, weight, *bias: e.add(f"{_ORT}FastGelu", e.add("MatMul", x, weight), *bias),
}
