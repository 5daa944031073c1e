"""Prepare a quantized graph for its translation."""

from pathlib import Path
from typing import Any

from anychip.models.onnx import narrow_types, packed_weights, qdq_form, reading
from anychip.models.onnx.packed_weights import Weight


def prepare(graph: Any, folder: Path, opset: int) -> dict[str, Weight]:
    """Bring the graph to QDQ form, in types that PyTorch has. Returns the weights that were taken out of it."""
    _rewrite(graph, {})
    narrow_types.carry(graph, {})
    return packed_weights.extract(graph, folder, opset)


def _rewrite(graph: Any, outer: dict[str, Any]) -> None:
    constants = outer | reading.constants(graph)
    for node in graph.node:
        for each in node.attribute:
            if each.HasField("g"):
                _rewrite(each.g, constants)
    qdq_form.rewrite(graph, constants)
