"""Codes of the types that only quantized graphs have, such as int4 and fp8.

A constant of such a type stays as its bytes, and an `anychip.Unpack` node gives its numbers in a wider type, the
carrier. Arithmetic in the carrier would not wrap or round alike, so only the ops that leave numbers alone may read it.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np
from onnx import TensorProto, helper

from anychip.models.onnx import editing, reading

_T = TensorProto
_CARRIERS: dict[int, Any] = {
    **dict.fromkeys((_T.INT4, _T.INT2), np.int8),
    **dict.fromkeys((_T.UINT4, _T.UINT2), np.uint8),
    **dict.fromkeys((_T.FLOAT8E4M3FN, _T.FLOAT8E4M3FNUZ, _T.FLOAT8E5M2, _T.FLOAT8E5M2FNUZ, _T.FLOAT4E2M1), np.float32),
    _T.UINT16: np.int32,
}
CODE_TYPES = frozenset({*_CARRIERS, _T.INT8, _T.UINT8, _T.INT16})
_MOVES = ("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Gather", "Slice", "Split", "Concat")
_READERS = ("DequantizeLinear", "QuantizeLinear", "Cast", "Shape", *_MOVES)


def carrier(code: int) -> np.dtype[Any]:
    dtype: np.dtype[Any] = np.dtype(_CARRIERS.get(code) or helper.tensor_dtype_to_np_dtype(code))
    return dtype


def limits(code: int) -> Any:
    """The `finfo` or the `iinfo` of a type of codes."""
    info: Any = ml_dtypes.finfo if carrier(code).kind == "f" else ml_dtypes.iinfo
    return info(helper.tensor_dtype_to_np_dtype(code))


def carry(graph: Any, outer: dict[str, int]) -> None:
    """Put the graph's narrow values into carriers. `outer` has the types of those that it can see outside itself."""
    types, nodes = dict(outer), []
    for tensor in graph.initializer:
        if tensor.data_type in _CARRIERS:
            types[tensor.name] = tensor.data_type
            nodes.append(_as_bytes(tensor, tensor.name))
    for position in reversed(range(len(graph.input))):  # an old file also lists its constants as inputs
        if graph.input[position].name in types.keys() - outer.keys():
            del graph.input[position]
    for node in graph.node:
        nodes.append(node)
        for each in node.attribute:
            if each.HasField("g"):
                carry(each.g, types)
            elif node.op_type == "Constant" and each.t.data_type in _CARRIERS:
                types[node.output[0]] = each.t.data_type
                nodes.append(_as_bytes(each.t, node.output[0]))
                node.output[0] = each.t.name
        _follow(node, types)
    for value in graph.output:
        if value.name in types:
            reading.check_type(types[value.name], value.name)
    if len(nodes) > len(graph.node):
        editing.set_nodes(graph, nodes)


def _follow(node: Any, types: dict[str, int]) -> None:
    kind, narrow = reading.kind(node), [name for name in node.input if name in types]
    if narrow and kind not in _READERS:
        reading.check_type(types[narrow[0]], narrow[0])
    if narrow and kind in _MOVES:
        types.update(dict.fromkeys(node.output, types[narrow[0]]))
    if kind == "QuantizeLinear":
        stated = next((each for each in node.attribute if each.name == "output_dtype"), None)
        code = types[narrow[-1]] if narrow else stated.i if stated else 0
        if code in _CARRIERS:
            types[node.output[0]] = code
            (stated or node.attribute.add()).CopyFrom(helper.make_attribute("output_dtype", code))


def _as_bytes(tensor: Any, name: str) -> Any:
    """Read a tensor's data as a type that anychip has, under another name. Returns the node that makes `name` of it."""
    element, shape = tensor.data_type, list(tensor.dims)
    tensor.name = f"{name}:codes"
    if element == _T.UINT16:
        tensor.data_type = _T.INT16
    else:
        tensor.data_type = _T.UINT8
        tensor.dims[:] = [(math.prod(shape) * limits(element).bits + 7) // 8]
    node = helper.make_node("Unpack", [tensor.name], [name], domain="anychip", element=element)
    node.attribute.append(helper.make_attribute("shape", shape, attr_type=helper.AttributeProto.INTS))
    return node
