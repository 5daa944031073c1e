"""Write a `Graph` as an ONNX model."""

from collections.abc import Sequence
from typing import Any

from onnx import helper, numpy_helper

from anychip_hexagon.graph import Graph, Node

_OPSET, _IR_VERSION = 23, 11


def serialize(graph: Graph, nodes: Sequence[Node], outputs: Sequence[str]) -> bytes:
    """A model of those of `nodes` that lead to `outputs`. Whatever else they read is a constant or an input."""
    needed, kept = dict.fromkeys(outputs), []
    for node in reversed(nodes):
        if node.output in needed:
            del needed[node.output]
            needed |= dict.fromkeys(node.inputs)
            kept.append(helper.make_node(node.op, node.inputs, [node.output], node.output, **node.attributes))

    def described(name: str) -> Any:
        dtype, shape = graph.types[name]
        return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)

    inputs = [described(name) for name in needed if name not in graph.constants]
    constants = [numpy_helper.from_array(graph.constants[name], name) for name in needed if name in graph.constants]
    body = helper.make_graph(kept[::-1], "main", inputs, list(map(described, outputs)), constants)
    model = helper.make_model(body, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    return bytes(model.SerializeToString())
