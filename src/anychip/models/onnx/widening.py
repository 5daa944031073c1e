"""An ONNX model that computes in f64, and so has next to no rounding noise."""

from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from anychip.models.onnx import reading

_NARROW = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)


def widened(path: Path) -> Any:
    model = reading.read(path)
    _widen_graph(model.graph, path.parent, reading.sizing_names(model.graph))
    return model


def _widen_graph(graph: Any, folder: Path, kept: set[str]) -> None:
    """Make a graph f64. The tensors in `kept` stay as they are, since their ops take f32 alone."""
    graph.ClearField("value_info")
    for value in (*graph.input, *graph.output):
        if value.type.tensor_type.elem_type in _NARROW and value.name not in kept:
            value.type.tensor_type.elem_type = TensorProto.DOUBLE
    for tensor in graph.initializer:
        _load(tensor, folder, widen=tensor.name not in kept)
    for node in graph.node:
        if node.op_type == "ConstantOfShape" and not node.attribute:
            node.attribute.append(helper.make_attribute("value", numpy_helper.from_array(np.zeros(1))))
        for attribute in node.attribute:
            if attribute.HasField("g"):
                _widen_graph(attribute.g, folder, kept)
            elif attribute.HasField("t"):
                _load(attribute.t, folder, widen=node.output[0] not in kept)
            elif attribute.name in ("value_float", "value_floats") and node.output[0] not in kept:
                value = numpy_helper.from_array(np.array(helper.get_attribute_value(attribute)))
                attribute.CopyFrom(helper.make_attribute("value", value))
            elif attribute.name == "to" and attribute.i in _NARROW and node.output[0] not in kept:
                attribute.i = TensorProto.DOUBLE


def _load(tensor: Any, folder: Path, widen: bool) -> None:
    value = reading.array(tensor, folder)
    if widen and tensor.data_type in _NARROW:
        value = value.astype(np.float64)
    tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
